PYTHON ?= python3
BIN := .venv/bin
# Without bytecode, each of the many processes that the tests start takes 13 seconds longer to import TensorFlow.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup pretrain test test-slow test-environments lint reference peers lock

setup: .venv/.installed

.venv/.installed: requirements.lock setup.py
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kzoo needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps -r requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps -e .
	touch $@

pretrain: setup
	$(BIN)/python -m recipes.bert_pretrain $(ARGS)

test: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(ARGS)

# Tests that need other versions than the lock file's skip without these.
test-environments: .venv-keras-hub .venv-older

.venv-keras-hub:
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --target $@.partial keras==3.15.1 keras-hub==0.32.0 tokenizers==0.23.3
	mv $@.partial $@

# A stand-in for a server that is some releases behind.
.venv-older:
	$(PYTHON) -m venv $@.partial
	$@.partial/bin/python -m pip install --quiet --no-compile tensorflow==2.19.1 tensorflow-text==2.19.0
	mv $@.partial $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: setup
	$(BIN)/python -m tools.write_reference

# The peers need other versions of Keras and tokenizers, so they have an environment of their own.
peers:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet -r tools/peers.txt

# Needs uv.
lock:
	uv pip compile setup.py --extra dev --universal --python-version 3.11 --no-header --no-annotate -o requirements.lock
