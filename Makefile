# Every target but test-gpu sets up what it needs and can be run again. PYTHON picks the Python.
export PYTHON ?= python3

# For development only: the package itself takes any recent torch.
TORCH := torch==2.13.0
BIN := .venv/bin
INSTALLED := .venv/installed
DEMO := runs/demo
# WORKERS=0 runs the tests one after another.
WORKERS := auto
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: demo quick test test-long test-simulated test-gpu test-oldest-torch test-mpich bench lint \
	test-programs horovod

demo: horovod
	rm -rf $(DEMO)
	$(BIN)/hpctrain pack docs/examples/power-plant/data.csv --out $(DEMO)/shards --targets PE
	$(BIN)/hpctrain fit --train $(DEMO)/shards --valid_fraction 0.1 --hidden 128 128 \
		--batch_size 128 --epochs 200 --print_epoch_loss 20 --ranks 2 --out $(DEMO)/run

quick: $(INSTALLED)
	$(PYTEST) --quick -rfE

test: test-programs
	$(PYTEST) -m 'not long' --timeout 1200 --durations 25
	$(PYTEST) -m 'not long' -rfE --device cuda --half
	$(PYTEST) -m 'not long' -rfE --device xpu --half

test-long: test-programs
	$(PYTEST) -m long --timeout 1200

test-simulated: horovod
	$(PYTEST) -rfE --device cuda
	$(PYTEST) -rfE --device xpu

# Sets up nothing, since a node's own torch is the one to test.
test-gpu:
	$(PYTHON) -m tests.gpu

test-oldest-torch:
	.ci/supported oldest-torch

test-mpich:
	.ci/supported mpich $(TORCH)

bench: horovod
	$(BIN)/pip install --quiet $(TORCH) -e '.[bench]'
	$(BIN)/python -m tests.benchmarks $(SECTIONS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy hpctrain
	$(BIN)/lint-imports

test-programs: horovod
	.ci/system-packages slurm
	.ci/system-packages browser
	.ci/system-packages lammps

horovod: $(INSTALLED)
	.ci/system-packages horovod
	$(BIN)/hpctrain install-horovod $(if $(HOROVOD_SOURCE),--source '$(HOROVOD_SOURCE)')

$(INSTALLED): setup.cfg | $(BIN)/pip
	$(BIN)/pip install $(TORCH) -e '.[dev,atoms,horovod,onnx,parquet,tensorboard,zarr]'
	touch $@

$(BIN)/pip:
	.ci/system-packages python
	$(PYTHON) -m venv .venv
