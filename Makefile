# Each target first installs what it needs into $(VENV). CONTRIBUTING.md lists them.
PYTHON ?= python3
VENV ?= .venv
version = $(shell $(PYTHON) -c 'import tomllib; print(tomllib.load(open("versions.toml", "rb"))$(1))')
TORCH := $(call version,["development_torch"])
$(if $(TORCH),,$(error Shoal needs Python 3.11 or later. Name one, as in: make PYTHON=python3.11))
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
CXX_FILES := $(wildcard csrc/*/*.* tests/csrc/*.cpp $(addprefix tests/support/accelerator/*.,h cpp))
NATIVE := $(filter csrc/%,$(CXX_FILES)) CMakeLists.txt
CORE_TESTS := $(addprefix tests/,_utils engine/test_training.py sharding/test_stages.py \
	checkpoint/test_resuming.py comm/test_collectives.py comm/test_control.py optim/test_kernels.py)
ACCELERATOR_TESTS := $(addprefix tests/,engine generation checkpoint/test_resuming.py optim/test_optimizers.py \
	parallel/test_parallel_training.py $(patsubst %,sharding/test_%.py,buffers divergence edits full_weights \
	initial_weights offload stage_3 stages))
ACTIONLINT := $(or $(shell command -v actionlint),$(abspath build/actionlint/bin/actionlint))

.PHONY: check test test-all docs pytest test-accelerator test-torch-range stress test-arm torch-suite deepspeed-suite doctor-suite lint \
	format generate check-generated dist check-packages demo benchmark clean

check: lint
	$(BIN)/pytest --numprocesses 2 -m "not slow" $(CORE_TESTS)

test: lint
	$(BIN)/pytest --numprocesses 2 -m "not slow"

test-all: lint check-generated docs pytest

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build

pytest: $(VENV)/has-dev
	$(BIN)/pytest --numprocesses 2 $(PYTEST_ARGS)

# The engine's suites, on the simulated accelerator and then on one that is like MPS.
test-accelerator: $(VENV)/has-dev
	$(BIN)/pytest --numprocesses 2 --simulated full $(ACCELERATOR_TESTS)
	$(BIN)/pytest --numprocesses 2 --simulated basic -m "not slow" $(ACCELERATOR_TESTS)
	$(BIN)/python -m tests.gpu_checks --device sim

test-torch-range: test-torch-$(call version,["torch"][0]["version"]) \
	test-torch-$(call version,["torch"][-1]["version"])

test-torch-%:
	$(MAKE) pytest VENV=build/torch-$* TORCH=$*

# The protocol of the collectives, and the layers' kernels, on threads, under each sanitizer.
stress: stress-thread stress-address

SANITIZERS_thread := thread
SANITIZERS_address := address,undefined
stress-%: $(VENV)/torch-$(TORCH)
	PATH="$(abspath $(BIN)):$$PATH" cmake -S . -B build/$@ -G Ninja \
		--log-level=WARNING -DCMAKE_CXX_FLAGS="-O1 -g -fsanitize=$(SANITIZERS_$*) -fno-sanitize-recover=all"
	$(BIN)/cmake --build build/$@
	build/$@/stress
	build/$@/layers

# The kernels for Arm, emulated. Debian's g++-aarch64-linux-gnu and qemu-user have the tools.
test-arm: $(VENV)/torch-$(TORCH)
	PATH="$(abspath $(BIN)):$$PATH" cmake -S . -B build/$@ -G Ninja --log-level=WARNING \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(BIN)/cmake --build build/$@ --target layers
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/$@/layers

torch-suite: $(VENV)/has-dev
	$(BIN)/python -m tests.suites.torch_suite 2
	$(BIN)/python -m tests.suites.torch_suite 3

# One script under the real DeepSpeed and under Shoal.
deepspeed-suite: $(VENV)/has-benchmark
	$(BIN)/python -m tests.suites.deepspeed_suite

doctor-suite: $(VENV)/has-dev
	$(PYTHON) -m venv build/cuda
	build/cuda/bin/pip install --quiet torch==$(call version,["torch"][-1]["version"])
	$(BIN)/python -m tests.suites.doctor_suite build/cuda

# Installs those of Debian's packages that are missing. The suites use no system service.
debian = dpkg-query --show --showformat='$${db:Status-Status}\n' $(1) 2>&1 | grep -qvx installed \
	|| exit 0; apt-get update && apt-get install --yes --no-install-recommends $(1)

.PHONY: slurm-suite nfs-suite
slurm-suite: $(VENV)/has-dev
	$(call debian,slurm-wlm munge openmpi-bin iproute2)
	$(BIN)/pytest tests/suites/slurm_suite.py $(PYTEST_ARGS)

nfs-suite: $(VENV)/has-dev
	$(call debian,user-mode-linux nfs-kernel-server kmod e2fsprogs iproute2)
	$(BIN)/python -m tests.support.nfs tests/suites/nfs_suite.py $(PYTEST_ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(PYTHON) -m tools.generate --check

format: $(VENV)/has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

generate:
	$(PYTHON) -m tools.generate

check-generated: build/tools/ready $(ACTIONLINT)
	$(PYTHON) -m tools.generate --check
	build/tools/bin/python -m tools.check_easyconfig
	PATH="$(dir $(ACTIONLINT)):$$PATH" actionlint .github/workflows/*.yml

# The wheel is built from the sdist, which so is known to be whole.
dist: build/tools/ready
	rm -rf dist
	build/tools/bin/python -m build

check-packages: dist
	$(PYTHON) -m tools.check_packages $(TORCH)

demo: $(VENV)/has-train
	$(BIN)/shoal train --model HuggingFaceTB/SmolLM2-135M -n 2 --output runs/demo \
		--steps 24 --batch-size 4 --micro-batch-size 2 --seq-len 128 --lr 2e-4 --eval-samples 16

benchmark: $(VENV)/has-benchmark
	$(BIN)/python benchmarks/collectives.py --plot docs/all-reduce.png
	SHOAL_KERNELS=torch $(BIN)/python benchmarks/train.py --plot docs/training.png
	$(BIN)/python benchmarks/arithmetic.py
	$(BIN)/python benchmarks/decode.py
	$(BIN)/python benchmarks/checkpoint.py --rounds 7
	SHOAL_KERNELS=torch $(BIN)/python benchmarks/trainer.py
	SHOAL_KERNELS=torch $(BIN)/python benchmarks/parallel.py
	SHOAL_KERNELS=torch $(BIN)/shoal run -n 2 benchmarks/profiling.py

clean:
	rm -rf .venv build dist

$(abspath build/actionlint/bin/actionlint):
	@command -v micromamba >/dev/null || { echo "Install actionlint, or micromamba to fetch it."; exit 1; }
	micromamba create --yes --quiet --prefix $(abspath build/actionlint) --channel conda-forge actionlint shellcheck

build/tools/ready: tools/requirements.txt
	$(PYTHON) -m venv build/tools
	build/tools/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

$(VENV)/torch-$(TORCH):
	rm -f $(VENV)/torch-*
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==$(TORCH) scikit-build-core nanobind cmake ninja
	touch $@

# The stem names one of the package's extras. Without isolation, a rebuild is incremental.
$(VENV)/has-%: $(VENV)/torch-$(TORCH) pyproject.toml $(NATIVE)
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) torch==$(TORCH) --no-build-isolation \
		--config-settings=build-dir=$(VENV)/build --editable '.[$*]'
	$(BIN)/python -m nanobind.stubgen --quiet -m shoal._native -o src/shoal/_native.pyi
	touch $@
