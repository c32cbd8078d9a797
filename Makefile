# Each target builds the environment it needs, in .venv-<extra>, from that extra of pyproject.toml.
# PYTHON picks the interpreter, and ARGS goes to the program: make demo ARGS="--optimizer lion"
PYTHON ?= python3
ARGS ?=
# Without bytecode, each of the tests' many processes would parse the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-cuda test-install lint docs bench bench-cuda

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits.py $(ARGS)

test: .venv-test/installed
	.venv-test/bin/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder $(ARGS)

QUICK = config editing errors grad imports layouts mathematics reference rules schedules trees
test-quick: .venv-test/installed
	.venv-test/bin/python -m pytest -m "not slow" $(foreach name,$(QUICK),$(wildcard tests/*/test_$(name).py tests/*/*/test_$(name).py)) $(ARGS)

# With CuPy, for a machine that has a GPU. Without one, `make test` has the same tests.
test-cuda: .venv-test-cuda/installed
	.venv-test-cuda/bin/python -m pytest tests/backends/cuda $(ARGS)

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy --strict

test-install:
	PYTHON=python3.14 .ci/check-install wheel oldest torch keras onnx optax
	PYTHON=python3.15 .ci/check-install git latest

docs: .venv-docs/installed
	.venv-docs/bin/mkdocs build

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

bench-cuda: .venv-bench-cuda/installed
	.venv-bench-cuda/bin/python -m benchmarks cuda $(ARGS)

# The stamp is written last, so an interrupted installation starts again.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
