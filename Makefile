PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Libraries whose pins clash with ours or with each other's. Each tests/environments/NAME.txt gets a .venv-NAME, and
# what NAME.no-deps.txt lists, if there is one, is installed over it without dependencies.
LISTED := $(basename $(notdir $(filter-out %.no-deps.txt,$(wildcard tests/environments/*.txt))))
# These are large, and only `make test-more-trainers` installs them.
MORE_TRAINERS := axolotl llamafactory
ENVIRONMENTS := $(filter-out $(MORE_TRAINERS),$(LISTED))
# Compiling every installed module takes longer than installing it, so Python compiles and keeps those that are imported.
INSTALL := install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
# A file's tests stay together, so that its servers and fixtures start once. tests/conftest.py gives the order.
PYTEST := $(BIN)/pytest -q -n auto --dist loadfile --no-loadscope-reorder

.PHONY: demo docs test test-slow test-all test-gpu test-more-trainers environments lint

demo: $(VENV)/core.installed
	$(BIN)/prebake prepare examples/recipe.yaml -o out/demo
	@echo
	$(BIN)/prebake info out/demo --global-batch-size 2
	@echo
	$(BIN)/prebake show out/demo -n 4

# A link to a missing page, file or heading is a warning, and any warning fails the build.
docs: .venv-docs/installed
	.venv-docs/bin/sphinx-build --quiet --fresh-env --nitpicky --fail-on-warning docs build/docs

test: lint
	$(PYTEST) -m "not slow"

test-slow: environments
	$(PYTEST) -m slow

test-all: environments
	$(PYTEST) --durations 20

# It uses the Python that is active, since the project's own environment may hold a torch for CPUs.
test-gpu:
	PYTHONPATH=src $(PYTHON) -m pytest -q tests/torch/on_gpu.py

test-more-trainers: $(MORE_TRAINERS:%=.venv-%/installed)
	$(BIN)/pytest -q tests/export/more_trainers.py

environments: $(VENV)/test.installed $(ENVIRONMENTS:%=.venv-%/installed)

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/core.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip $(INSTALL) "pip>=25.1"
	$(BIN)/pip $(INSTALL) -e .
	touch $@

$(VENV)/test.installed: $(VENV)/core.installed
	$(BIN)/pip $(INSTALL) --group test -e ".[hf,vision,s3,gcs,http,ray]"
	touch $@

.venv-docs/installed: $(VENV)/core.installed
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/pip --python $(@D) $(INSTALL) --group docs
	touch $@

# An environment that lists `torch` without a version gets links to the main one's, which pip takes as installed.
.SECONDEXPANSION:
.venv-%/installed: tests/environments/%.txt $$(wildcard tests/environments/$$*.no-deps.txt) $(VENV)/test.installed
	$(PYTHON) -m venv --clear --without-pip $(@D)
	if grep -qx torch $<; then for part in torch 'torch-*' torchgen functorch; do \
	  ln -s "$(CURDIR)"/$(VENV)/lib/python*/site-packages/$$part $(@D)/lib/python*/site-packages; \
	done; fi
	$(BIN)/pip --python $(@D) $(INSTALL) -e . -r $<
	$(foreach list,$(filter %.no-deps.txt,$^),$(BIN)/pip --python $(@D) $(INSTALL) --no-deps -r $(list))
	touch $@
