PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo docs test test-cpu test-gpu test-slow lint install

demo: $(INSTALLED)
	$(BIN)/advjury run

docs: $(INSTALLED)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo 'Open site/index.html. Search needs a server: $(BIN)/python -m http.server -b 127.0.0.1 -d site'

test: lint test-cpu test-gpu

test-cpu: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow and not gpu'

# On the card if there is one, and otherwise on a simulated one.
test-gpu: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist worksteal --simulated-gpu

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -m 'slow and not gpu'
	$(BIN)/pytest -q -m slow --simulated-gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[dev]'
	touch $@
