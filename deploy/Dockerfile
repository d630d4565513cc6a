# README.md, beside this file, says how to build the two images: `daemon`, the default, and `trainer`.
ARG BASE=debian:12-slim
ARG DEVICE=cpu

FROM ${BASE} AS toolkit-cpu

# Only the compiler is taken from here. CUDA's runtime is linked statically, and the container
# engine mounts the driver.
FROM nvidia/cuda:13.0.2-devel-ubuntu22.04 AS nvidia

FROM toolkit-cpu AS toolkit-cuda
COPY --from=nvidia /usr/local/cuda-13.0 /usr/local/cuda
# The build would otherwise go on without GPU support.
RUN /usr/local/cuda/bin/nvcc --version

FROM toolkit-${DEVICE} AS programs
WORKDIR /source
COPY scripts/install-packages.sh scripts/
RUN scripts/install-packages.sh programs
COPY . .
RUN cmake -S . -B build -G Ninja -DPARAMD_PYTHON=OFF -DPARAMD_TESTS=OFF -DPARAMD_NOTICES=ON \
    && cmake --build build --target paramd paramctl \
    && cmake --install build --component programs --prefix /installed \
    && deploy/runtime-packages.sh /installed/bin/* > /daemon.packages

# Most objects come from the last stage's ccache.
FROM programs AS environment
RUN scripts/install-packages.sh build
# The two secrets are optional, and lead pip to a mirror.
RUN --mount=type=secret,id=pip,target=/etc/pip.conf \
    --mount=type=secret,id=authorities,target=/etc/ssl/certs/ca-certificates.crt \
    export PIP_CERT=/etc/ssl/certs/ca-certificates.crt UV_NO_CACHE=1 \
    && python3 -m venv /tools && python3 -m venv /opt/paramd/.venv \
    && /tools/bin/pip install --quiet --constraint scripts/constraints/main.txt uv \
    && CXX=c++ CMAKE_ARGS=-DPARAMD_NOTICES=ON /tools/bin/python scripts/uv_pip.py install \
       --python /opt/paramd/.venv/bin/python . --group trainer \
    && cd /opt/paramd/.venv \
    && /source/deploy/runtime-packages.sh bin/paramd bin/paramctl lib/*/site-packages/paramd/*.so \
       > /trainer.packages

FROM ${BASE} AS runtime
# torch looks its user up by name. A new named volume takes the owner of its mount point.
RUN groupadd --gid 65532 paramd \
    && useradd --uid 65532 --gid 65532 --home-dir /tmp --no-log-init paramd \
    && install -d -o paramd -g paramd -m 700 /data /snapshots /credentials
# GKE mounts the driver there, and runs no ldconfig.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM runtime AS trainer
COPY --from=environment /trainer.packages /tmp/
RUN apt-get update \
    && xargs apt-get install --yes --no-install-recommends ca-certificates python3 \
       < /tmp/trainer.packages \
    && apt-get clean && rm -r /var/lib/apt/lists/* /tmp/trainer.packages
WORKDIR /opt/paramd
COPY --from=environment /opt/paramd/.venv .venv
COPY --from=programs /source/examples examples
ENV PATH=/opt/paramd/.venv/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1
# A large model's scratch files would go to /var/tmp, which is read-only in a pod.
ENV TMPDIR=/tmp
USER 65532:65532
CMD ["python", "examples/minimal.py"]

FROM runtime AS daemon-cpu
COPY --from=programs /daemon.packages /tmp/
RUN apt-get update \
    && xargs apt-get install --yes --no-install-recommends ca-certificates < /tmp/daemon.packages \
    && apt-get clean && rm -r /var/lib/apt/lists/* /tmp/daemon.packages
COPY --from=programs /installed /usr/local

# The nccl transport needs the version that the trainers' torch has.
FROM daemon-cpu AS daemon-cuda
ARG PACKAGES=/opt/paramd/.venv/lib/python3.11/site-packages
COPY --from=environment ${PACKAGES}/nvidia/nccl/lib/libnccl.so.2 /usr/local/lib/
COPY --from=environment ${PACKAGES}/nvidia_nccl_*.dist-info/licenses/ \
     /usr/local/share/doc/paramd/notices/nccl/
RUN ldconfig

FROM daemon-${DEVICE} AS daemon
ENV PARAMD_DATA_DIR=/data
USER 65532:65532
ENTRYPOINT ["paramd"]
