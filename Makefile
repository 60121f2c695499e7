PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BASE ?= main
DEMO_OUT ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test coverage test-slow test-wheel lint docs api wheel bench bench-check bench-peers bench-commits gpu-check notebooks tutorials

demo: .venv/.core  ## Train PPO on CartPole
	$(BIN)/rlkit train ppo CartPole-v1 --backend gymnasium --out $(DEMO_OUT)

test: .venv/.dev  ## The quick tests
	$(BIN)/pytest --numprocesses 2 --dist worksteal

coverage: .venv/.dev  ## The quick tests, slowed by counting the lines that they run
	$(BIN)/pytest --numprocesses 2 --dist worksteal --cov

test-slow: .venv/.dev  ## Learning runs and other long tests
	$(BIN)/pytest -m slow

test-wheel: .venv/.dev  ## Install the wheel and a git URL afresh, and use them outside the checkout
	$(BIN)/pytest -m release test/test_release.py $(ARGS)

wheel: .venv/.dev  ## Build the source archive, and the wheel from it, in dist/
	$(BIN)/python -m build

api: .venv/.dev  ## Accept the public API as it is now
	$(BIN)/python test/test_public_api.py

docs: .venv/.dev  ## The manual and the API reference, in build/site
	$(BIN)/mkdocs build

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/circles.py

notebooks: .venv/.dev  ## Write each tutorial's notebook from its script
	$(BIN)/python tutorials/build.py write

tutorials: .venv/.dev  ## Execute the notebooks from the built wheel, in a fresh environment
	$(BIN)/python tutorials/build.py run $(ARGS)

bench: .venv/.dev  ## Every benchmark. Run nothing else meanwhile
	$(BIN)/pytest benchmarks --benchmark-columns=median,iqr,rounds $(ARGS)

bench-check: .venv/.dev  ## Every benchmark once, tiny and untimed
	$(BIN)/pytest benchmarks --tiny -m '' --numprocesses 2 --dist worksteal --quiet \
		-o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true

bench-peers: .venv/.dev .venv/.jax  ## One table of ratios
	$(BIN)/python -m benchmarks.harness.peers $(ARGS)

bench-commits: .venv/.dev  ## The working tree beside the commit BASE
	$(BIN)/python -m benchmarks.harness.commits $(BASE) $(ARGS)

gpu-check: .venv/.gpu  ## The tests and benchmarks that need a GPU, and one table to send us
	$(BIN)/python -m benchmarks.harness.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[box2d,dev,docs,envpool,marl,mujoco,offline,onnx,peers,slurm,tensorboard,video,vmas,wandb]'
	touch $@ .venv/.core

.venv/.gpu: .venv/.core
	$(INSTALL) hypothesis pytest pytest-benchmark pytest-xdist
	touch $@

# The peers that run on JAX have an environment of their own.
.venv/.jax: constraints.txt | $(BIN)/python
	$(PYTHON) -m venv .venv/jax
	.venv/jax/bin/python -m pip install --quiet --constraint constraints.txt sbx-rl rejax gymnax
	touch $@
