PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
MARKS ?= not slow
MARKS_ON_4 ?= not slow and not engines and not hub
BIN := .venv/bin
# The models are tiny, so processes gain more than threads.
# Memory that is given back to a virtual machine is slow to get again.
PYTEST := OMP_NUM_THREADS=1 MALLOC_TRIM_THRESHOLD_=1000000000 MALLOC_MMAP_THRESHOLD_=33554432 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# Only the modules that are used get compiled, and once.
unexport PYTHONDONTWRITEBYTECODE

# DeepSpeed is used on the CPU only, with none of its compiled operators.
export DS_ACCELERATOR := cpu
export DS_BUILD_OPS := 0

.PHONY: demo test test-scripts test-all test-transformers4 lint gpu-check bench chart fuzz wheel-check test-oldest

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: .venv/ready
	$(PYTEST) -m '$(MARKS)$(if $(MARKS), and )not scripts' $(ARGS)
	$(if $(ARGS),,$(MAKE) test-scripts MARKS='$(MARKS)')
	$(if $(ARGS),,$(MAKE) test-transformers4 MARKS='$(MARKS_ON_4)')

test-scripts: .venv/ready
	PYTHONPATH=$(CURDIR)/.venv/scripts:$(CURDIR)/.venv/embeddings $(PYTEST) -m '$(MARKS)$(if $(MARKS), and )scripts' tests/scripts $(ARGS)

test-all:
	SAFECKPT_TEST_THOROUGH=1 $(MAKE) test MARKS= MARKS_ON_4=

# The newer huggingface_hub's pytest plugin is still registered, and the older one lacks it.
test-transformers4: .venv/ready
	PYTHONPATH=$(CURDIR)/.venv/transformers4 $(PYTEST) -p no:huggingface_hub -m '$(MARKS)' tests/integrations/transformers $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With the Python that is there: a machine with a GPU has its own build of torch, and may have no network.
gpu-check:
	$(PYTHON) -m tests.gpu.run $(ARGS)

bench: .venv/peers/ready
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks.run $(ARGS)

chart: .venv/peers/ready
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks.chart $(ARGS) docs/benchmark.svg

fuzz: .venv/fuzzer/ready
	PYTHONPATH=.venv/fuzzer $(BIN)/python -m tests.fuzz.run $(ARGS)

wheel-check:
	bash .ci/check-wheel $(PYTHON)

test-oldest: .venv-oldest/ready
	$(subst $(BIN),.venv-oldest/bin,$(PYTEST)) -m '$(MARKS)$(if $(MARKS), and )not scripts' $(ARGS)
	$(if $(ARGS),,PYTHONPATH=$(CURDIR)/.venv-oldest/hub .venv-oldest/bin/python -m pytest tests/layouts/test_hub.py -k 'not from_pretrained')

# torch goes first, so that no other package pulls in a different build of it.
.venv/ready: pyproject.toml requirements/dev.txt requirements/vision.txt requirements/embeddings.txt requirements/scripts.txt requirements/transformers4.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint requirements/dev.txt torch
	$(BIN)/pip install --quiet --no-compile --requirement requirements/dev.txt --editable .
	$(BIN)/pip install --quiet --no-compile --requirement requirements/vision.txt --no-deps --upgrade --target .venv/vision
	$(BIN)/pip install --quiet --no-compile --requirement requirements/embeddings.txt --no-deps --upgrade --target .venv/embeddings
	$(BIN)/pip install --quiet --no-compile --requirement requirements/scripts.txt --no-deps --upgrade --target .venv/scripts
	$(BIN)/pip install --quiet --no-compile --requirement requirements/transformers4.txt --no-deps --upgrade --target .venv/transformers4
	touch $@

.venv/peers/ready: .venv/ready requirements/bench.txt
	$(BIN)/pip install --quiet --no-compile --requirement requirements/bench.txt --no-deps --upgrade --target .venv/peers
	touch $@

.venv/fuzzer/ready: .venv/ready requirements/fuzz.txt
	$(BIN)/pip install --quiet --no-compile --requirement requirements/fuzz.txt --no-deps --upgrade --target .venv/fuzzer
	touch $@

.venv-demo/ready: pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --no-compile --constraint requirements/dev.txt --editable '.[transformers]'
	touch $@

.venv-oldest/ready: pyproject.toml requirements/oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile --requirement requirements/oldest.txt --editable .
	.venv-oldest/bin/pip install --quiet --no-compile huggingface_hub==0.30.0 --no-deps --upgrade --target .venv-oldest/hub
	touch $@
