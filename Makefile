PYTHON ?= python3
RUN := .venv-run/bin
TEST := .venv-test/bin
OLDEST_TRITON := .venv-test/triton-3.6

# Modules are byte-compiled on first import. pip would take minutes to compile all of PyTorch.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := install --quiet --no-compile

# So that lint runs while Triton is installed.
MAKEFLAGS += --jobs=2

.PHONY: run lint test

run: .venv-run/installed
	$(RUN)/steelkit bench --quick

lint: .venv-test/tools
	$(TEST)/ruff check .
	$(TEST)/ruff format --check .
	$(TEST)/mypy
	$(TEST)/lint-imports

test: lint .venv-test/installed
	$(TEST)/pytest -q -n auto
	$(TEST)/pytest -q -n auto --backend=interpreter
	PYTHONPATH=$(OLDEST_TRITON) $(TEST)/pytest -q -n auto tests/cuda/test_compile.py \
		--sweep -k "not A100 and not sm_8"

.venv-run/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(RUN)/pip $(INSTALL) --editable ".[bench]"
	touch $@

.venv-test/tools: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(TEST)/pip $(INSTALL) --editable ".[dev]"
	touch $@

# Triton comes last, over any that PyTorch pins: older interpreters fail on run-time loop bounds.
.venv-test/installed: .venv-test/tools
	$(TEST)/pip $(INSTALL) --no-deps "triton~=3.9.0"
	$(TEST)/pip $(INSTALL) --no-deps --upgrade --target $(OLDEST_TRITON) "triton~=3.6.0"
	touch $@
