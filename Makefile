# `make run` and `make test` work from nothing. TORCH and PYTHON choose what .venv is made with,
# and TORCH_INDEX where torch comes from, such as PyTorch's index of CPU builds.
TORCH ?= torch==2.13.0
TORCH_INDEX ?=
PYTHON ?= python3
ARGS ?= --lr 3e-6 --kl-coeff 0.01

.PHONY: run test lint

run: .venv/.run
	.venv/bin/python ppo.py $(ARGS)

test: .venv/.test
	.venv/bin/python -m pytest -q -n 2 --dist loadfile

lint: .venv/.test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/.run: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet "$(TORCH)" $(if $(TORCH_INDEX),--index-url "$(TORCH_INDEX)")
	.venv/bin/python -m pip install --quiet -e .
	touch $@

# s3fs holds botocore back, and pip would try every newer boto3 before the one that matches it.
# The tests import little of these large packages, so they are not compiled ahead.
.venv/.test: .venv/.run
	.venv/bin/python -m pip install --quiet s3fs
	.venv/bin/python -m pip install --quiet --no-compile -e ".[test]" \
		"boto3<=$$(.venv/bin/python -c 'import botocore; print(botocore.__version__)')"
	touch $@
