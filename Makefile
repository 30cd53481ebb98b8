# `make serve` and `make test` set up what they need: .venv for the product, .venv-dev with the test tools too.
PYTHON ?= python3
MODEL ?=
ARGS ?=
DEV := .venv-dev/bin
WHEELS := build/gpu-wheels
# Two processes: each test's engine has threads of its own, and a file's tests share their fixtures.
PYTEST := $(DEV)/pytest --numprocesses 2 --dist loadfile
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)
CPP := $(wildcard csrc/*.* csrc/*/*.* benchmarks/*.cpp tests/*/*.cpp)
# The tests start hundreds of processes, which would each compile their imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve chat test test-quick test-all lint format simulate bench chaos gpu gpu-wheels clean

serve: .venv/.installed
	.venv/bin/outlast serve $(MODEL) $(ARGS)

chat: .venv/.installed
	.venv/bin/outlast chat $(MODEL) $(ARGS)

test: .venv-dev/.installed
	$(PYTEST) -m "not exhaustive" $(ARGS)

test-quick: .venv-dev/.installed
	$(PYTEST) -m "not slow and not exhaustive" $(ARGS)

# Adds the longest checks, and those that install large outside tools: lm-eval, schemathesis and three quantizers.
# The Arm kernels also need Debian's g++-aarch64-linux-gnu and qemu-user, or their like. The page needs chromium and
# firefox-esr, the chart needs helm, the coding agents need npm, and the wheels need clang++ and bubblewrap.
test-all: .venv-dev/.installed build/quantizers/.ready
	$(DEV)/pip install --quiet "lm-eval[api]" accelerate schemathesis abi3audit auditwheel build ziglang
	$(PYTEST) $(ARGS)

lint: .venv-dev/.installed
	$(DEV)/ruff check
	$(DEV)/ruff format --check
	$(DEV)/clang-format --dry-run --Werror $(CPP)
	$(DEV)/mypy --platform linux
	$(DEV)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(DEV)/lint-imports --no-cache

format: .venv-dev/.installed
	$(DEV)/ruff format
	$(DEV)/clang-format -i $(CPP)

simulate: .venv-dev/.installed
	$(DEV)/python -m tests.simulator $(or $(ARGS),100000)

bench: .venv-dev/.installed
	$(DEV)/python -m benchmarks.throughput $(ARGS)

chaos: .venv-dev/.installed
	$(DEV)/python -m benchmarks.chaos $(ARGS)

# Every check and benchmark that needs a GPU. It runs on PYTHON as it is, since its PyTorch must match the driver, with
# the wheels and this tree's sources laid over it. Once `make gpu-wheels` has run, it needs no network and no build.
gpu: | $(WHEELS)
	rm -rf build/gpu
	for wheel in $(WHEELS)/*.whl; do $(PYTHON) -m zipfile --extract $$wheel build/gpu; done
	cp -R src/outlast build/gpu
	[ -e build/published ] || cp -R $(WHEELS)/published build
	PYTHONPATH="$(CURDIR)/build/gpu:$$PYTHONPATH" HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.gpu $(ARGS)

# What a stock image with PyTorch, transformers and peft lacks. PYTHON must be of the same version as on that image.
gpu-wheels $(WHEELS):
	rm -rf $(WHEELS) $(WHEELS).part
	$(PYTHON) -m pip wheel --quiet --wheel-dir $(WHEELS).part --no-deps . compressed-tensors gguf
	$(PYTHON) -m pip wheel --quiet --wheel-dir $(WHEELS).part cachetools fastapi hypothesis jsonschema-rs llguidance \
		loguru msgspec prometheus-client psutil pytest-timeout pytest-xdist python-calamine python-multipart unearth \
		uvicorn xxhash
	PYTHONPATH="$$(printf '%s:' $(WHEELS).part/*-none-any.whl)" $(PYTHON) -m benchmarks.gpu.carry $(WHEELS).part/published
	mv $(WHEELS).part $(WHEELS)

clean:
	rm -rf .venv .venv-dev build

build/quantizers/.ready:
	$(PYTHON) -m venv build/quantizers
	build/quantizers/bin/pip install --quiet torch==2.13.0 gptqmodel autoawq nvidia-modelopt==0.47.0
	touch $@

.venv/.installed: TARGET := --editable .
# Most of PyTorch is never imported, and compiling all of it takes minutes.
.venv-dev/.installed: TARGET := --no-compile --editable '.[dev]'
%/.installed: $(BUILD_INPUTS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Outlast needs Python 3.11 or later: try make PYTHON=python3.11")'
	@command -v $(firstword $(CXX)) >/dev/null || { echo "Outlast needs a C++20 compiler, and $(CXX) was not found. Install g++ or clang, or set CXX."; exit 1; }
	test -x $*/bin/pip || $(PYTHON) -m venv $*
	$*/bin/pip install $(TARGET)
	touch $@
