# Set-up and short names; CMake does the building. docs/contributing.md describes the targets.

PYTHON ?= /usr/bin/python3
BIN := .venv/bin
UV_PIP := $(BIN)/python scripts/uv_pip.py
PINS := scripts/constraints
CTEST_FLAGS := --output-on-failure --no-tests=error --parallel 2
# A file's tests stay in one process, since many share a module's fixtures.
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

# These reach the demo through the environment, so that neither make nor the shell interprets them.
override MODEL := $(value MODEL)
override TEXT := $(value TEXT)
export MODEL TEXT

.PHONY: build demo test test-slow test-release soak bench gpu-bundle test-gpu-bundle sanitize fuzz
.PHONY: test-examples test-architectures test-nodes images test-images lint format pins clean
.PHONY: test-vllm wheel test-packages configure packages lint-packages cluster-tools lint-build sanitize-build
.PRECIOUS: .venv/%.installed

build: configure
	cmake --build build --target paramd paramctl _native _kernels
	@ln -sf ../../build/bin/paramd ../../build/bin/paramctl $(BIN)/

demo: build
	$(BIN)/python examples/demo.py $${MODEL:+"--model=$$MODEL"} $${TEXT:+"--text=$$TEXT"}

test: build .venv/peer/deepspeed
	cmake --build build
	ctest --test-dir build $(CTEST_FLAGS) --exclude-regex emulated
	$(PYTEST) tests/python -m 'not slow'

test-slow: build .venv/peer/deepspeed .venv/llamafactory/installed
	cmake --build build
	ctest --test-dir build $(CTEST_FLAGS) --tests-regex emulated --no-tests=ignore
	$(PYTEST) tests/python -m 'slow and not example and not nodes'
	$(BIN)/python -m pytest tests/cluster -m 'not nodes'

# What takes too long for CI, and seldom finds what CI does not.
test-release: test-examples test-architectures test-nodes test-packages test-images fuzz soak test-gpu-bundle
test-release: test-vllm

test-examples: build .venv/peer/deepspeed .venv/llamafactory/installed
	$(PYTEST) tests/python -m example

test-architectures: build
	$(BIN)/python -m pytest tests/architectures

test-vllm: build .venv/vllm/installed
	.venv/vllm/bin/python -m pytest tests/vllm

test-nodes: build cluster-tools
	@scripts/install-packages.sh slurm
	$(BIN)/python -m pytest tests/python/run -m nodes
	$(BIN)/python -m pytest tests/cluster -m nodes

# Kubernetes and Prometheus. Without them, the tests that need them are skipped.
cluster-tools: packages
	@scripts/install-packages.sh cluster
	@scripts/install-cluster-tools.sh

soak: build
	cmake --build build --target faulty_disk
	SOAK_FAULTS=$${SOAK_FAULTS:-1000} $(BIN)/python -m pytest -s tests/python/end_to_end/test_soak.py

bench: build .venv/bench.installed
	cmake --build build --target optimizer_bench gather_bench light_trainer
	$(BIN)/python -m bench $(BENCH_FLAGS)

# With the same compiler and flags as `build`, a package's objects come from ccache.
LIKE_BUILD = CXX=$${CXX:-c++} CMAKE_ARGS='$(CMAKE_FLAGS)'

# The extensions must share torch's OpenMP, or there would be two pools of threads.
wheel: .venv/dev.installed .venv/wheel.installed
	@scripts/install-packages.sh wheel
	rm -rf out/wheel
	$(LIKE_BUILD) $(BIN)/uv build --wheel --no-build-isolation --python $(BIN)/python \
	  --config-setting cmake.define.PARAMD_NOTICES=ON --out-dir out/wheel/bare
	$(BIN)/auditwheel repair --exclude libgomp.so.1 --wheel-dir out/wheel out/wheel/bare/*.whl
	rm -r out/wheel/bare

test-packages: build wheel
	$(LIKE_BUILD) $(BIN)/python -m pytest tests/packages

images:
	@scripts/install-packages.sh images
	deploy/build-images.sh $(BUILDAH_FLAGS)

test-images: build cluster-tools images
	$(BIN)/python -m pytest tests/cluster --images

gpu-bundle: build
	$(BIN)/python scripts/gpu_bundle/build.py out/gpu-bundle

# The rehearsal gets only what a GPU host must have, so that it finds what the bundle lacks.
test-gpu-bundle: gpu-bundle
	$(BIN)/uv venv --quiet --allow-existing --python "$$($(BIN)/python scripts/gpu_bundle/host_python.py)" .venv/gpu-host
	$(UV_PIP) install --python .venv/gpu-host/bin/python --group gpu-host --constraints $(PINS)/gpu-host.txt
	.venv/gpu-host/bin/python out/gpu-bundle/run.py --cpu --report out/rehearsal.md || { cat out/rehearsal.md; false; }

# Sanitizers do not see the GPU's code, so that is left as PTX, which compiles soonest.
SANITIZED = -G Ninja -DPARAMD_PYTHON=OFF -DCMAKE_CUDA_ARCHITECTURES=80-virtual $(CMAKE_FLAGS)
# UBSan's checks of pointers take 40% of the time to compile. ASan finds most of what they would.
CHECKS := address,bool,bounds,builtin,enum,integer-divide-by-zero,return,shift
CHECKS := $(CHECKS),signed-integer-overflow,unreachable

sanitize-build: packages
	cmake -S . -B build/sanitize -DPARAMD_SANITIZE=$(CHECKS) $(SANITIZED)
	cmake --build build/sanitize --target test_programs
	cmake -S . -B build/threads -DPARAMD_SANITIZE=thread $(SANITIZED)
	cmake --build build/threads --target kernel_tests

# ThreadSanitizer is for the emulated kernels. GCC 12's needs addresses that are not randomised.
sanitize: sanitize-build
	ctest --test-dir build/sanitize $(CTEST_FLAGS)
	setarch -R ctest --test-dir build/threads $(CTEST_FLAGS) \
	  -R '^(kernels|kernels-emulated|emulation)$$'

# A short seeded run of each fuzzer, or with FUZZ_SECONDS=600, a long random one.
fuzz: packages
	@scripts/install-packages.sh fuzz
	cmake -S . -B build/fuzz -G Ninja -DCMAKE_CXX_COMPILER=clang++-19 -DPARAMD_CUDA=OFF \
	  -DPARAMD_SANITIZE=fuzzer-no-link,address,undefined -DPARAMD_PYTHON=OFF \
	  -DPARAMD_FUZZ_OPTIMIZE=$(if $(FUZZ_SECONDS),ON,OFF) $(CMAKE_FLAGS)
	cmake --build build/fuzz --target fuzzers
	tests/cc/fuzz/run.sh build/fuzz $(FUZZ_SECONDS)

CXX_FILES := git ls-files -z --cached --others --exclude-standard '*.cc' '*.h' '*.cu' '*.cuh'

# clang-tidy needs the generated headers.
lint-build: lint-packages build
	cmake --build build --target tests/cc/fuzz/inputs.pb.h

lint: lint-build
	$(CXX_FILES) | xargs -0 clang-format-19 --dry-run --Werror
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python scripts/tidy.py

format: .venv/dev.installed lint-packages
	$(CXX_FILES) | xargs -0 clang-format-19 -i
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# Pins every Python package at its newest release.
COMPILE = $(UV_PIP) compile --quiet --upgrade --no-header --no-annotate pyproject.toml
pins: $(BIN)/uv
	$(COMPILE) $(addprefix --group ,dev bench peer bundle wheel) --output-file $(PINS)/main.txt
	$(COMPILE) --group llamafactory --output-file $(PINS)/llamafactory.txt
	$(COMPILE) --group vllm --output-file $(PINS)/vllm.txt
	$(COMPILE) --group gpu-host --python-version 3.12 --output-file $(PINS)/gpu-host.txt

clean:
	rm -rf build build-* python/paramd/*.so

configure: .venv/dev.installed
	cmake -S . -B build -G Ninja -DPython_EXECUTABLE="$$PWD/$(BIN)/python" $(CMAKE_FLAGS)

packages:
	@scripts/install-packages.sh build

lint-packages: packages
	@scripts/install-packages.sh lint

$(BIN)/uv: | packages
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint $(PINS)/main.txt uv

.venv/%.installed: pyproject.toml $(PINS)/main.txt | $(BIN)/uv
	$(UV_PIP) install --editable . --group $*
	@touch $@

.venv/peer/deepspeed: $(PINS)/main.txt | .venv/peer.installed
	$(UV_PIP) install --no-deps --target $(@D) deepspeed
	@touch $@

# LLaMA-Factory and vLLM pin older releases of other libraries, so each gets an environment.
.venv/llamafactory/installed .venv/vllm/installed: \
.venv/%/installed: pyproject.toml $(PINS)/%.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(UV_PIP) install --python $(@D)/bin/python --editable . --group $* --constraints $(PINS)/$*.txt
	@ln -sf ../../../build/bin/paramd ../../../build/bin/paramctl $(@D)/bin/
	@touch $@
