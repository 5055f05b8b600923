# `make demo` and `make test` set up all that they need in $(VENV). A torch or Triton that
# $(PYTHON) can already import is used as it is.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
ARGS ?=

RUN := $(VENV)/bin/python
INSTALL_INPUTS := pyproject.toml setup.py .ci/bootstrap.py \
	$(wildcard hip_csrc/*.cpp hip_csrc/*.hpp hip_csrc/host/*.hpp) \
	$(wildcard sparge_rocm/emulator/_timing/*.[ch]pp)
CXX_FILES := $(shell find hip_csrc sparge_rocm tests -name '*.[ch]pp' -o -name '*.hip')
CLANG_FORMAT := $(RUN) -c 'from clang_format import clang_format; clang_format()'

.PHONY: demo test lint format clean

demo: $(VENV)/.demo
	$(RUN) -m sparge_rocm demo $(ARGS)

test: lint
	$(RUN) -m sparge_rocm codegen toolchain
	OMP_NUM_THREADS=1 $(RUN) -m pytest -n $(JOBS) --dist worksteal $(ARGS)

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
