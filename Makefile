PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Trainers whose pins clash with ours or with each other's; see tests/environments/.
ENVIRONMENTS := fms readers torchtune

.PHONY: demo test test-slow lint

demo: $(VENV)/core.installed
	$(BIN)/prebake prepare examples/recipe.yaml -o out/demo
	@echo
	$(BIN)/prebake info out/demo --global-batch-size 2
	@echo
	$(BIN)/prebake show out/demo -n 4

test: lint
	$(BIN)/pytest -q -n auto -m "not slow"

test-slow: $(VENV)/test.installed $(ENVIRONMENTS:%=.venv-%/installed)
	$(BIN)/pytest -q -m slow

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/core.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "pip>=25.1"
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/test.installed: $(VENV)/core.installed
	$(BIN)/pip install -q --group test -e ".[hf,s3,gcs,http,ray]"
	touch $@

.venv-%/installed: tests/environments/%.txt tests/environments/%.no-deps.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e . -r tests/environments/$*.txt
	$(@D)/bin/pip install -q --no-deps -r tests/environments/$*.no-deps.txt
	touch $@
