# From the repository's root:
#   docker build -f deploy/Dockerfile -t paramd:0.1.0 .
#   docker build -f deploy/Dockerfile -t paramd-trainer:0.1.0 --target trainer .
# Add --build-arg DEVICE=cuda for GPUs.
ARG DEVICE=cpu

FROM debian:12-slim AS toolkit-cpu

# Only the compiler is taken from here. CUDA's runtime is linked statically, and the container
# engine mounts the driver.
FROM nvidia/cuda:13.0.2-devel-ubuntu22.04 AS nvidia

FROM toolkit-cpu AS toolkit-cuda
COPY --from=nvidia /usr/local/cuda-13.0 /usr/local/cuda
# The build would otherwise go on without GPU support.
RUN /usr/local/cuda/bin/nvcc --version

FROM toolkit-${DEVICE} AS build
WORKDIR /opt/paramd
COPY scripts/install-packages.sh scripts/
RUN scripts/install-packages.sh build && apt-get install --yes --no-install-recommends make
COPY . .
RUN make build CMAKE_FLAGS=-DPARAMD_TESTS=OFF
RUN deploy/runtime-packages.sh build/bin/paramd build/bin/paramctl > daemon.packages
RUN deploy/runtime-packages.sh python/paramd/*.so > trainer.packages

FROM debian:12-slim AS runtime
COPY --from=build /opt/paramd/daemon.packages /tmp/
RUN apt-get update \
    && xargs apt-get install --yes --no-install-recommends < /tmp/daemon.packages \
    && rm -r /var/lib/apt/lists/* /tmp/daemon.packages
# torch looks its user up by name. A new named volume takes the owner of its mount point.
RUN groupadd --gid 65532 paramd \
    && useradd --uid 65532 --gid 65532 --home-dir /tmp --no-log-init paramd \
    && install -d -o paramd -g paramd -m 700 /data /snapshots /credentials
COPY --from=build /opt/paramd/build/bin/paramd /opt/paramd/build/bin/paramctl /usr/local/bin/
# GKE mounts the driver there, and runs no ldconfig.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM runtime AS trainer
COPY --from=build /opt/paramd/trainer.packages /tmp/
RUN apt-get update \
    && xargs apt-get install --yes --no-install-recommends ca-certificates python3 \
       < /tmp/trainer.packages \
    && rm -r /var/lib/apt/lists/* /tmp/trainer.packages
# The environment names these folders by the paths that they had in the build.
WORKDIR /opt/paramd
COPY --from=build /opt/paramd/.venv .venv
COPY --from=build /opt/paramd/python/paramd python/paramd
COPY --from=build /opt/paramd/examples examples
RUN ln -sf /usr/local/bin/paramd /usr/local/bin/paramctl .venv/bin/
ENV PATH=/opt/paramd/.venv/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
CMD ["python", "examples/minimal.py"]

FROM runtime AS daemon-cpu

# The nccl transport needs the version that the trainers' torch has.
FROM runtime AS daemon-cuda
COPY --from=build /opt/paramd/.venv/lib/python3.11/site-packages/nvidia/nccl/lib/libnccl.so.2 \
     /usr/local/lib/
RUN ldconfig

FROM daemon-${DEVICE} AS daemon
USER 65532:65532
ENTRYPOINT ["paramd"]
