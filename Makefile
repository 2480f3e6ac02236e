PYTHON ?= python3
RUN := .venv-run/bin
TEST := .venv-test/bin

.PHONY: run test

run: .venv-run/installed
	$(RUN)/steelkit bench --quick

test: .venv-test/installed
	$(TEST)/ruff check .
	$(TEST)/ruff format --check .
	$(TEST)/mypy
	$(TEST)/lint-imports
	$(TEST)/pytest -q -n auto
	$(TEST)/pytest -q -n auto --backend=interpreter

.venv-run/installed: EXTRA := bench
.venv-test/installed: EXTRA := dev
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[$(EXTRA)]"
	touch $@
