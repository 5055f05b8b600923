# `make demo` and `make test` set up all that they need in $(VENV). A torch or Triton that
# $(PYTHON) can already import is used as it is. `make test-vllm` has $(SERVING_VENV) to itself.

PYTHON ?= python3
VENV ?= .venv
SERVING_VENV ?= build/vllm
JOBS ?= 2
ARGS ?=
# What the newest torch requires: 2.16.0 has triton~=3.9.0.
NEWEST_TRITON ?= 3.9.0

RUN := $(VENV)/bin/python
INSTALL_INPUTS := pyproject.toml setup.py .ci/bootstrap.py \
	$(wildcard hip_csrc/*.cpp hip_csrc/*.hpp hip_csrc/host/*.hpp) \
	$(wildcard sparge_rocm/emulator/_timing/*.[ch]pp)
CXX_FILES := $(shell find hip_csrc sparge_rocm tests -name '*.[ch]pp' -o -name '*.hip')
PYTEST := OMP_NUM_THREADS=1 $(RUN) -m pytest -n $(JOBS) --dist worksteal
TRITON_DIR := build/triton-$(NEWEST_TRITON)
CHECKS := check-gfx942 check-gfx950
FULL := test-all test-gfx950 test-triton-all $(CHECKS)
SERVING_PYTEST := $(SERVING_VENV)/bin/python -m pytest --confcutdir tests/serving $(ARGS)
CLANG_FORMAT := $(RUN) -c 'from clang_format import clang_format; clang_format()'

.PHONY: demo test test-triton test-full $(FULL) test-vllm toolchain lint format clean

demo: $(VENV)/.demo
	$(RUN) -m sparge_rocm demo $(ARGS)

test: $(VENV)/.dev
	@$(MAKE) --no-print-directory -j 2 --output-sync lint toolchain
	$(PYTEST) -m "not full and not twin_of_ck" $(ARGS)

test-triton: toolchain $(TRITON_DIR)/.ready
	PYTHONPATH=$(abspath $(TRITON_DIR)) $(PYTEST) -m "triton and not full" $(ARGS)

test-full:
	@$(MAKE) --no-print-directory -j 1 --keep-going lint $(FULL)

test-all: toolchain
	$(PYTEST) $(ARGS)

test-gfx950: toolchain
	TEST_ARCH=gfx950 $(PYTEST) -m either_chip $(ARGS)

test-triton-all: toolchain $(TRITON_DIR)/.ready
	PYTHONPATH=$(abspath $(TRITON_DIR)) $(PYTEST) -m triton $(ARGS)

$(CHECKS): check-%: toolchain
	@mkdir -p build
	$(RUN) -m sparge_rocm doctor --check --emulate $* --jobs $(JOBS) --report build/$@.txt

toolchain: $(VENV)/.dev
	$(RUN) -m sparge_rocm codegen toolchain

# The last run puts the Python of vLLM's official wheel in place of the CPU build's.
test-vllm: export VLLM_HOST_IP = 127.0.0.1
test-vllm: export GLOO_SOCKET_IFNAME = lo
test-vllm: export VLLM_NO_USAGE_STATS = 1
test-vllm: export VLLM_CPU_OMP_THREADS_BIND = nobind
test-vllm: export OMP_NUM_THREADS ?= $(JOBS)
test-vllm: export VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS = 3600
test-vllm: $(SERVING_VENV)/.ready
	$(SERVING_PYTEST) tests/serving/check_engine.py
	$(SERVING_PYTEST) tests/serving/check_rocm.py
	PYTHONPATH=$(abspath $(SERVING_VENV))/official $(SERVING_PYTEST) tests/serving/check_rocm.py

lint: $(VENV)/.dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	@$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	$(RUN) -m mypy

format: $(VENV)/.dev
	$(RUN) -m ruff check --fix-only .
	$(RUN) -m ruff format .
	@$(CLANG_FORMAT) -i $(CXX_FILES)

clean:
	rm -rf build dist *.egg-info $(VENV)/.demo $(VENV)/.dev
	find sparge_rocm -name '*.so' -delete

$(VENV)/.demo: $(INSTALL_INPUTS)
	$(PYTHON) .ci/bootstrap.py $(VENV) demo
	@touch $@

$(VENV)/.dev: $(INSTALL_INPUTS)
	$(PYTHON) .ci/bootstrap.py $(VENV) demo doctor dev
	@touch $@ $(VENV)/.demo

$(TRITON_DIR)/.ready: | $(VENV)/.dev
	$(RUN) -m pip install -qq --no-deps --upgrade --target $(@D) triton==$(NEWEST_TRITON)
	@touch $@

$(SERVING_VENV)/.ready: pyproject.toml .ci/bootstrap.py .ci/bootstrap_vllm.py
	$(PYTHON) .ci/bootstrap_vllm.py $(SERVING_VENV)
	@touch $@
