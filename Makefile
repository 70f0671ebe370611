# Every target sets up what it needs in a local virtual environment, except gpu-check, which uses
# the machine's own Python and no network.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test
RESULTS ?= build/gpu-check.json
STAND_IN ?= build/stand-in
BIN := $(VENV)/bin
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal
COMPILED := $(shell find optimized/cpu -name '*.pyx' -o -name '*.pxd' -o -name '*.cpp' -o -name '*.hpp' \
	-o -name '*.h' -o -name CMakeLists.txt) optimized/format_codes.h

.PHONY: install demo lab test test-all gpu-check stand-in lint images book clean

install: $(VENV)/installed

demo: install
	$(BIN)/attnladder climb prefix_cache
	$(BIN)/attnladder climb prefill

# A copy of the course, so that outputs never land in tutorials/.
lab: $(VENV)/course
	$(BIN)/attnladder course course
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter lab course/start_here.ipynb

test: install
	$(PYTEST) -m 'not slow'

test-all: install
	$(PYTEST)

gpu-check:
	$(PYTHON) tests/gpu_check.py $(RESULTS)

# It has an environment of its own, so that the other targets never see CuPy.
stand-in: OVER := OPENBLAS_NUM_THREADS=1 PYTHONPATH=tests $(STAND_IN)/bin/python -m
stand-in:
	$(MAKE) install VENV=$(STAND_IN) EXTRAS=test,ptx
	$(STAND_IN)/bin/python -m pip install --quiet 'cupy-cuda13x>=14' 'nvidia-cuda-nvrtc==13.*'
	$(OVER) pytest -p support.gpu.stand_in tests/optimized/gpu/test_on_device.py -k 'small or of_cupy'
	$(OVER) support.gpu.stand_in tests/support/gpu/compare_instructions.py >$(STAND_IN)/instructions.json
	$(OVER) support.gpu.stand_in.host_time

lint: $(VENV)/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The last line times the rungs, so it wants a quiet machine.
images: $(VENV)/course
	$(BIN)/python -m attnladder.tutorials.images plots/images
	$(BIN)/attnladder layout vmfma_f32_16x16x32 --lane 17 --plot plots/images/lanes-operands.png
	$(BIN)/attnladder layout mfma_f32_16x16x32 --chain --plot plots/images/lanes-chain.png
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(BIN)/attnladder bench --plots plots/images --rounds 9

book: install
	$(BIN)/python -m pip install --quiet --editable '.[book]'
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python docs/book.py build/book

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml CMakeLists.txt $(COMPILED) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

$(VENV)/linters: pyproject.toml | $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable '.[lint]'
	touch $@

$(VENV)/course: pyproject.toml | $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable '.[course]'
	touch $@
