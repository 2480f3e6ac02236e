PYTHON ?= python3
RUN := .venv-run/bin
TEST := .venv-test/bin
OLDEST_TRITON := .venv-test/triton-3.6

# Modules are byte-compiled on first import. pip would take minutes to compile all of PyTorch.
unexport PYTHONDONTWRITEBYTECODE

# uv installs in a fraction of pip's time. It is told of any local wheels that pip knows.
INSTALL := $(TEST)/uv pip install --quiet --python $(TEST)/python \
	$(addprefix --find-links=,$(PIP_FIND_LINKS))
PYTEST := $(TEST)/pytest -q

# The main suite runs beside the other checks, so that no core waits for a suite to start or end.
MAKEFLAGS += --jobs=2 --output-sync

.PHONY: run test sweep fuzz suite lint interpreter oldest-triton wheel

run: .venv-run/installed
	$(RUN)/steelkit bench --quick

test: suite lint interpreter wheel

sweep: PYTEST += --sweep
sweep: test oldest-triton

# Calls for each fuzzer and back end. With a GPU: make fuzz BACKENDS=cuda CALLS=2000
BACKENDS ?= numpy torch mlx sse2
CALLS ?= 5000
SEED ?= 0
fuzz: .venv-test/installed
	$(PYTEST) tests/fuzz -n auto --sweep --calls $(CALLS) --seed $(SEED) \
		$(addprefix --backend=,$(BACKENDS))

suite: .venv-test/installed
	$(PYTEST) -n auto --dist worksteal

lint: .venv-test/installed
	$(TEST)/ruff check .
	$(TEST)/ruff format --check .
	$(TEST)/mypy
	$(TEST)/lint-imports

interpreter: .venv-test/installed
	$(PYTEST) --backend=interpreter

oldest-triton: .venv-test/installed
	PYTHONPATH=$(OLDEST_TRITON) $(PYTEST) tests/backends/cuda/test_compile.py -k "not A100 and not sm_8"

wheel: .venv-test/installed
	STEELKIT_NUM_THREADS=1 tests/package/check_wheel.sh $(TEST)/uv $(PYTHON)

.venv-run/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(RUN)/pip install --quiet --no-compile --editable .
	touch $@

# Triton comes last, over any that PyTorch pins: older interpreters fail on run-time loop bounds.
.venv-test/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(TEST)/pip install --quiet uv
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps "triton~=3.9.0"
	$(INSTALL) --no-deps --target $(OLDEST_TRITON) "triton~=3.6.0"
	touch $@
