# Each target does all of its own set-up, on Debian or Ubuntu.
PYTHON ?= python3
TORCH ?= torch
GPU_PYTHON ?= 3.12
BIN := .venv/bin
ARCH := $(shell uname -m)
JOBS := $(shell nproc)

BUILD_PACKAGES := g++ cmake ninja-build libibverbs-dev ibverbs-providers libxxhash-dev
CLANG_FORMAT := clang-format-22
CLANG_TIDY := clang-tidy-22
TEST_PACKAGES := $(CLANG_FORMAT) $(CLANG_TIDY) googletest iproute2 nftables procps spin \
	busybox-static cpio kmod xz-utils python3-pyverbs
ifeq ($(ARCH),aarch64)
TEST_PACKAGES += qemu-system-arm
else
CROSS_PACKAGES := qemu-user g++-aarch64-linux-gnu
TEST_PACKAGES += qemu-system-x86 $(CROSS_PACKAGES)
CROSS := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc
endif

BENCHMARKS := PYTHONPATH=$(CURDIR):$(CURDIR)/tests $(BIN)/python -m benchmarks
CPP_FILES = $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.[ch]' -o -name '*.cu')
NATIVE_asan := -DALLRAIL_SANITIZE=address,undefined -DCMAKE_CXX_FLAGS='-O1 -g1 -D_GLIBCXX_ASSERTIONS'
NATIVE_tsan := -DALLRAIL_SANITIZE=thread -DCMAKE_CXX_FLAGS='-O1 -g1'
NATIVE_arm := $(CROSS) -DCMAKE_CXX_FLAGS=-O2

QUICK_TESTS := $(addprefix tests/,protocol simulation blocks collectives/test_arguments.py \
	collectives/test_point_to_point.py collectives/test_rms_norm.py collectives/test_uneven.py \
	gpu/test_gpu_capture.py gpu/test_gpu_direct.py gpu/test_shared_proxy.py \
	lifecycle/test_failures.py startup/test_config.py startup/test_plan.py startup/test_tcp_startup.py \
	torch_backend/test_torch_waits.py weights/test_pull_contents.py weights/test_pull_safety.py)

.PHONY: demo test test-slow test-quick test-native test-gpu gpu-bundle test-engines test-wheel arm-wheel test-arm-wheel bench lint style tidy format install native test-packages

demo: install
	$(BIN)/python examples/generate.py $(if $(MODEL),--model "$$MODEL")
	$(BIN)/python examples/reshard.py $(if $(MODEL),--model "$$MODEL")

# Many tests mostly wait, so two run at a time.
test: style
	$(BIN)/pytest -n 2 --dist loadgroup --ignore tests/native -m 'not slow' $(PYTEST_FLAGS)

test-slow: install test-packages
	$(BIN)/pytest -n 2 --dist loadgroup --ignore tests/native -m slow $(PYTEST_FLAGS)

test-quick: install
	$(BIN)/pytest -q -n 2 --dist loadgroup -m 'not lab and not gpu' $(QUICK_TESTS) $(PYTEST_FLAGS)

test-native: install native
	$(BIN)/pytest tests/native $(PYTEST_FLAGS)

test-gpu: install
	PYTHON=$(BIN)/python scripts/test-gpu $(PYTEST_FLAGS)

# For a GPU host with no network. GPU_PYTHON is that host's version.
gpu-bundle:
	scripts/apt-install $(BUILD_PACKAGES)
	scripts/bundle-gpu $(GPU_PYTHON) '$(GPU_ARCHITECTURES)'

# For DGX Sparks and other Arm hosts, whose Python version is GPU_PYTHON.
arm-wheel:
	scripts/apt-install $(BUILD_PACKAGES) $(CROSS_PACKAGES)
	scripts/build-arm-wheel $(GPU_PYTHON) '$(GPU_ARCHITECTURES)'

test-arm-wheel: install
	$(BIN)/pytest tests/package/test_arm_wheel.py $(PYTEST_FLAGS)

test-engines: install
	scripts/test-engines $(PYTEST_FLAGS)

test-wheel: install
	$(BIN)/pytest tests/package $(PYTEST_FLAGS)

bench: install test-packages
	scripts/apt-install perftest rsync valgrind
	$(BIN)/pip install -q matplotlib
	$(BENCHMARKS) $(BENCH_FLAGS)

lint: style
	$(MAKE) -s tidy

style: install test-packages
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml \
		--allowlist tests/protocol/stubtest_allowlist.txt allrail._core
	$(BIN)/lint-imports
	$(CLANG_FORMAT) --dry-run --Werror $(CPP_FILES)

# CMake joins the sources into a few files, which leaves none out.
tidy: native
	{ find build/python -name 'unity_*.cxx' -printf '-p build/python %p\n'; \
		find build/asan/tests/native/CMakeFiles -name 'unity_*.cxx' -printf '-p build/asan %p\n'; } | \
		xargs -P $(JOBS) -L 1 $(CLANG_TIDY) --quiet --config-file=.clang-tidy
	$(CLANG_TIDY) --quiet --checks=-misc-use-internal-linkage,-misc-include-cleaner benchmarks/lower_bound.c --

format: install test-packages
	$(BIN)/ruff format
	$(CLANG_FORMAT) -i $(CPP_FILES)

# Without build isolation, so that a second build compiles only what has changed.
install: .venv/ready
	$(BIN)/pip install -q --no-build-isolation -e '.[demo,test]' \
		--config-settings=build-dir=build/python --config-settings=cmake.define.ALLRAIL_EMULATOR=ON \
		--config-settings=cmake.define.ALLRAIL_GPU_TESTS=ON \
		--config-settings=cmake.define.ALLRAIL_WERROR=$(if $(CI),ON,OFF)

.venv/ready: pyproject.toml
	scripts/apt-install $(BUILD_PACKAGES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(TORCH)'
	scripts/install-build-tools .venv
	touch $@

native: native-asan native-tsan native-arm

native-%: test-packages .venv/ready
	cmake -S . -B build/$* -G Ninja --log-level=WARNING -DALLRAIL_PYTHON=OFF -DALLRAIL_TESTS=ON \
		-DALLRAIL_WERROR=ON -DPython_EXECUTABLE=$(abspath $(BIN)/python) $(NATIVE_$*)
	cmake --build build/$* -j $(JOBS)

test-packages:
	scripts/apt-install $(BUILD_PACKAGES) $(TEST_PACKAGES)
