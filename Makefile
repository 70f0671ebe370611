# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMPILED := $(shell find optimized/cpu -name '*.pyx' -o -name '*.pxd' -o -name '*.cpp' -o -name '*.hpp' \
	-o -name '*.h' -o -name CMakeLists.txt)

.PHONY: install demo test test-all lint clean

install: $(VENV)/installed

demo: install
	$(BIN)/attnladder climb prefix_cache
	$(BIN)/attnladder climb prefill

test: install
	$(BIN)/pytest -m 'not slow'

test-all: install
	$(BIN)/pytest

lint: $(VENV)/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml CMakeLists.txt $(COMPILED) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@

$(VENV)/linters: pyproject.toml | $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable '.[lint]'
	touch $@
