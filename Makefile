# The torch that CI runs on. `make test-on TORCH=2.9.1 PYTHON=3.12` tries another.
TORCH ?= 2.13.0
PYTHON ?= python3

BIN := .venv/bin
OTHER := .venvs/torch$(TORCH)-$(notdir $(PYTHON))

.PHONY: demo test test-all lint test-on bench docs messages notebooks

# torch goes in first and pinned, or a dependency would pull the newest build.
.venv/.demo: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet numpy --editable .
	touch $@

.venv/.test: .venv/.demo
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@

.venv/.dev: .venv/.test
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/.demo
	$(BIN)/python examples/frozen_encoder.py
	@echo "The picture is in graph.svg"

# The quick tests, which run in one process, with no download, browser or compiler.
test: .venv/.test
	$(BIN)/python -m pytest -n auto --all-messages -m "not slow"

test-all: .venv/.dev
	$(BIN)/python -m pytest -n auto --all-messages

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-on: .venv/.dev
	$(BIN)/uv venv --quiet --allow-existing --seed --python $(PYTHON) $(OTHER)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(OTHER) torch==$(TORCH) --editable ".[test-all]"
	$(OTHER)/bin/python -m pytest -n 2

bench: .venv/.dev
	$(BIN)/python benchmarks/speed.py --values $(if $(BESIDE),--beside $(BESIDE))
	$(BIN)/python benchmarks/repeat.py
	$(BIN)/python benchmarks/ways_in.py
	$(BIN)/python benchmarks/device.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/page.py

docs: .venv/.demo
	for kind in $$($(BIN)/graphscope explain | cut -d " " -f 1); do \
		$(BIN)/graphscope explain $$kind > docs/kinds/$$kind.md; \
	done
	cd docs && ../$(BIN)/python ../examples/frozen_encoder.py
	cd docs && ../$(BIN)/python ../examples/three_faults.py && \
		chromium --headless --no-sandbox --hide-scrollbars --window-size=1280,720 \
			--screenshot=page.png page.html && rm page.html

messages: .venv/.test
	$(BIN)/python -m pytest -n auto --quiet --update-messages tests/checks tests/test_docs.py

# Keeps local paths (in tqdm's warning) and timestamps out of the committed outputs.
notebooks: .venv/.dev
	PYTHONWARNINGS=ignore:IProgress $(BIN)/jupyter execute --inplace notebooks/*.ipynb
	$(BIN)/nbstripout --keep-output --keep-count --keep-id notebooks/*.ipynb
