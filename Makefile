# Each target first installs what it needs into $(VENV). CONTRIBUTING.md lists them.
PYTHON ?= python3
VENV ?= .venv
version = $(shell $(PYTHON) -c 'import tomllib; print(tomllib.load(open("versions.toml", "rb"))$(1))')
TORCH := $(call version,["development_torch"])
$(if $(TORCH),,$(error Shoal needs Python 3.11 or later. Name one, as in: make PYTHON=python3.11))
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
CXX_FILES := $(wildcard csrc/*/*.* csrc/platform/*/*.* tests/csrc/*.* $(addprefix tests/support/accelerator/*.,h cpp))
NATIVE := $(filter csrc/%,$(CXX_FILES)) CMakeLists.txt
CORE_TESTS := $(addprefix tests/,_utils engine/test_training.py sharding/test_stages.py \
	checkpoint/test_resuming.py comm/test_collectives.py comm/test_control.py optim/test_kernels.py)
ACCELERATOR_TESTS := $(addprefix tests/,engine generation optim/test_optimizers.py \
	parallel/test_parallel_training.py parallel/test_parallel_variants.py parallel/test_pipeline_training.py \
	compat/test_deepspeed_engine.py \
	$(patsubst %,checkpoint/test_%.py,export foreign loading replay resuming split_checkpoints) \
	$(patsubst %,sharding/test_%.py,buffers divergence edits full_weights initial_weights offload stage_3 stages))
POSIX_TESTS := $(addprefix tests/,system comm engine/test_training.py optim/test_kernels.py launch \
	$(addprefix sharding/test_,edits.py full_weights.py offload.py stages.py) \
	$(addprefix checkpoint/test_,interrupted_saves.py leases.py resuming.py) diagnostics/test_selftest.py)
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get --yes --quiet
ACTIONLINT := $(or $(shell command -v actionlint),$(abspath build/actionlint/bin/actionlint))

.PHONY: bytecode check test test-all docs pytest test-accelerator test-torch-range test-native stress test-arm chaos torch-suite deepspeed-suite optimizer-suite doctor-suite lint \
	test-posix cross-macos format generate check-generated dist check-packages demo benchmark clean

# Tests start hundreds of processes. Where Python may not cache bytecode, each would compile Shoal.
bytecode: $(VENV)/has-dev
	$(BIN)/python -m compileall -q src tests

check: lint bytecode
	$(BIN)/pytest --numprocesses 2 -m "not slow" $(CORE_TESTS)

test: lint bytecode
	$(BIN)/pytest --numprocesses 2 -m "not (medium or slow or exhaustive)"

test-all:
	$(MAKE) --jobs 2 lint check-generated docs test-native bytecode
	$(BIN)/pytest --numprocesses 2 -m "not exhaustive" $(PYTEST_ARGS)

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build

pytest: bytecode
	$(BIN)/pytest --numprocesses 2 $(PYTEST_ARGS)

# The engine's suites, on the simulated accelerator and then on one that is like MPS.
test-accelerator: $(VENV)/has-dev
	$(BIN)/pytest --numprocesses 2 --timeout 900 --simulated full -m "not slow" $(ACCELERATOR_TESTS)
	$(BIN)/pytest --numprocesses 2 --timeout 900 --simulated basic -m "not slow" $(ACCELERATOR_TESTS)
	$(BIN)/python -m tests.gpu_checks --device sim

test-torch-range: test-torch-$(call version,["torch"][0]["version"]) \
	test-torch-$(call version,["torch"][-1]["version"])

test-torch-%:
	$(MAKE) pytest VENV=build/torch-$* TORCH=$*

# Builds tests/csrc in build/$(1) with the CMake options $(2), and runs those tests.
define native_tests
	PATH="$(abspath $(BIN)):$$PATH" cmake -S . -B build/$(1) -G Ninja --log-level=WARNING $(2)
	$(BIN)/cmake --build build/$(1)
	$(BIN)/ctest --test-dir build/$(1) --output-on-failure --timeout 900
endef

test-native: $(VENV)/torch-$(TORCH)
	$(call native_tests,$@,-DCMAKE_BUILD_TYPE=Release)

# The native tests under each sanitizer.
stress: stress-thread stress-address

SANITIZERS_thread := thread
SANITIZERS_address := address,undefined
stress-%: $(VENV)/torch-$(TORCH)
	$(call native_tests,$@,-DCMAKE_CXX_FLAGS="-O1 -g -fsanitize=$(SANITIZERS_$*) -fno-sanitize-recover=all")

# The native tests for Arm, emulated.
test-arm: $(VENV)/torch-$(TORCH)
	(command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64) >/dev/null || \
		{ $(APT) update && $(APT) install --no-install-recommends g++-aarch64-linux-gnu qemu-user; }
	$(call native_tests,$@,-DCMAKE_BUILD_TYPE=Release --toolchain $(abspath tools/cross/aarch64-linux.cmake))

# What macOS runs, on this host: the native tests, and the core of the others.
test-posix: build/posix/ready
	$(call native_tests,$@,-DCMAKE_BUILD_TYPE=Release -DSHOAL_PLATFORM=posix)
	build/posix/bin/python -c 'from shoal.system import platform; assert platform.NAME == "posix"'
	build/posix/bin/python -m pytest --numprocesses 2 -m "not slow" $(POSIX_TESTS) $(PYTEST_ARGS)

# Compiles and links the native module for Apple silicon, and checks Python's calls against macOS.
cross-macos: $(VENV)/has-dev build/zig/ready
	PATH="$(abspath $(BIN)):$$PATH" cmake -S . -B build/$@ -G Ninja --log-level=WARNING -DSKBUILD=ON \
		-DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(abspath $(BIN))/python \
		-DZIG_PYTHON=$(abspath build/zig/bin/python) --toolchain $(abspath tools/cross/arm64-macos.cmake)
	$(BIN)/cmake --build build/$@
	$(BIN)/mypy --platform darwin --cache-dir build/$@/mypy

# 200 kills under --survive. The second half needs root.
chaos: $(VENV)/has-dev
	$(BIN)/python -m tests.support.chaos --kills 100
	$(BIN)/python -m tests.support.chaos --kills 100 --hosts 3

torch-suite: $(VENV)/has-dev
	$(BIN)/python -m tests.suites.torch_suite 2
	$(BIN)/python -m tests.suites.torch_suite 3

# One script under the real DeepSpeed and under Shoal.
deepspeed-suite: $(VENV)/has-benchmark
	$(BIN)/python -m tests.suites.deepspeed_suite

# Other packages' optimizers. They stay out of $(VENV), where Transformers would import them.
optimizer-suite: $(VENV)/has-dev
	$(PIP) --no-deps --upgrade --target build/optimizers bitsandbytes schedulefree timm torchao
	PYTHONPATH=build/optimizers $(BIN)/pytest --numprocesses 2 tests/suites/optimizer_suite.py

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
	$(BIN)/python benchmarks/train.py --only shoal ordinary stage3 ordinary3 --lengths 128 --rounds 1
	$(BIN)/shoal run -n 2 benchmarks/ordinary_loop.py
	$(BIN)/python benchmarks/arithmetic.py
	$(BIN)/python benchmarks/decode.py
	$(BIN)/python benchmarks/finetune.py
	$(BIN)/python benchmarks/large_data.py
	$(BIN)/python benchmarks/train.py --ranks 4 --hosts 2 --delay 1 --lengths 128
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/checkpoint.py --rounds 7
	SHOAL_KERNELS=torch $(BIN)/python benchmarks/trainer.py
	SHOAL_KERNELS=torch $(BIN)/python benchmarks/parallel.py
	$(BIN)/shoal run -n 2 benchmarks/pipeline.py
	$(BIN)/python benchmarks/memory.py qlora
	$(BIN)/python benchmarks/memory.py disk
	$(BIN)/python benchmarks/memory.py long
	$(BIN)/shoal run -n 1 --threads 1 benchmarks/overlap.py
	$(BIN)/python benchmarks/slow_links.py
	$(BIN)/shoal run -n 2 benchmarks/lossy.py --plot docs/lossy.png
	$(BIN)/python benchmarks/survival.py
	$(BIN)/python benchmarks/planner.py memory
	$(BIN)/python benchmarks/planner.py time
	$(BIN)/python benchmarks/planner.py published
	SHOAL_KERNELS=torch $(BIN)/shoal run -n 2 benchmarks/profiling.py

clean:
	rm -rf .venv build dist

$(abspath build/actionlint/bin/actionlint):
	@command -v micromamba >/dev/null || { echo "Install actionlint, or micromamba to fetch it."; exit 1; }
	micromamba create --yes --quiet --prefix $(abspath build/actionlint) --channel conda-forge actionlint shellcheck

build/zig/ready:
	$(PYTHON) -m venv build/zig
	build/zig/bin/pip install --quiet --disable-pip-version-check ziglang==0.17.1
	touch $@

# An environment that has its own build of Shoal, and takes all other packages from $(VENV).
site_packages = $$($(1)/python -c 'import site; print(site.getsitepackages()[0])')
build/posix/ready: $(VENV)/has-dev
	$(BIN)/python -m venv build/posix
	echo "$(call site_packages,$(BIN))" > "$(call site_packages,build/posix/bin)/development.pth"
	PATH="$(abspath $(BIN)):$$PATH" build/posix/bin/pip install --quiet --disable-pip-version-check \
		--no-deps --no-build-isolation --config-settings=build-dir=build/posix/build \
		--config-settings=cmake.define.SHOAL_PLATFORM=posix --editable .
	touch $@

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
