PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2
# The slow tests come first. Handing out a few at a time lets the workers finish together.
PYTEST := -m pytest --numprocesses $(WORKERS) --maxschedchunk 4 --durations 25

.PHONY: train test test-slow test-both test-long test-device test-windows test-ipex lint reference

train: .venv/installed-for-training
	$(BIN)/python -m harness train $(ARGS)

test: .venv/installed
	$(BIN)/python $(PYTEST) -m "not slow and not long"

# torchrun, the sweep plugins, real images, random kills and installing from a wheel
test-slow: .venv/installed .venv-minio .venv-mlflow
	$(BIN)/python $(PYTEST) -m "slow and not long"

# The two sets above in one session, so that no core idles between them
test-both: .venv/installed .venv-minio .venv-mlflow
	$(BIN)/python $(PYTEST) -m "not long"

# Those that take minutes each, which CI has no time for
test-long: .venv/installed .venv-minio .venv-mlflow
	$(BIN)/python $(PYTEST) -m long

# On the simulated devices, and on each GPU that is present
test-device: .venv/installed
	$(BIN)/python $(PYTEST) -m device

# Windows's Python and torch under Wine
test-windows: .venv-windows/installed
	.venv-windows/python -m pytest --durations 5 -p no:cacheprovider --confcutdir tests/windows tests/windows

# The resume tests again, on torch 2.8 with Intel's extension
test-ipex: .venv/installed .venv-ipex/installed
	HARNESS_OTHER_PYTHON="$(CURDIR)/$(BIN)/python" .venv-ipex/bin/python $(PYTEST) -m "not slow" \
		tests/training/test_ipex.py tests/training/test_resume.py tests/checkpoint/test_state.py \
		tests/checkpoint/test_tree.py tests/test_compatibility.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Write the tables of docs/reference.md from the code
reference: .venv/installed
	$(BIN)/python tests/reference.py

.venv/installed-for-training: pyproject.toml
	$(PYTHON) install.py --venv .venv
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) install.py --venv .venv --extras dev,sweeps,ecosystem,mirror,mlflow,onnx,wandb
	touch $@ .venv/installed-for-training

# uv unpacks torch's gigabytes faster than pip. The tests find the harness itself in this folder.
.venv-ipex/installed: pyproject.toml
	$(PYTHON) -m venv .venv-ipex
	.venv-ipex/bin/python -m pip install uv
	.venv-ipex/bin/uv pip install --quiet --system-certs --python .venv-ipex/bin/python \
		--requirements pyproject.toml --extra dev --extra ipex --extra mirror
	touch $@

.venv-windows/installed: pyproject.toml .ci/windows-python
	.ci/windows-python .venv-windows
	touch $@

.venv-python:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --channel conda-forge python=3.11

.venv-minio:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --channel conda-forge minio-server

.venv-mlflow: | .venv/installed
	$(BIN)/python -m pip install --no-deps --target $@ "sqlalchemy>=2"
