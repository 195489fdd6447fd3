# default: the latest releases. official: OpenMMLab's last releases. torch: no mmseg or mmdet.
STACK ?= default
VENV := $(if $(filter default,$(STACK)),.venv,.venv-$(STACK))
PYTHON := $(VENV)/bin/python
MMCV := onedl-mmcv==2.3.6

.PHONY: env demo test test-sweeps test-torch test-triton lint

env: $(VENV)/.installed-$(STACK)

$(VENV)/.installed-$(STACK): requirements/$(STACK).yml requirements/$(STACK).txt \
		requirements/runtime.txt requirements/hub.txt requirements/tests.txt setup.py \
		tools/install_mmcv.py
	sh tools/create_env.sh requirements/$(STACK).yml $(VENV)
	$(PYTHON) -m pip install --quiet --no-compile -r requirements/$(STACK).txt
	$(if $(filter default,$(STACK)),$(PYTHON) tools/install_mmcv.py $(MMCV))
	touch $@

demo: env
	$(PYTHON) -m mmloss_ext demo

PYTEST := $(PYTHON) -m pytest -n auto --maxprocesses 4 --dist worksteal

test: env
	$(PYTEST) -m 'not sweep and not interpreter' $(PYTEST_ARGS)

test-sweeps: env
	$(PYTEST) -m sweep $(PYTEST_ARGS)

# The tests of `nn` and `functional`, on the latest Python without mmseg and mmdet.
TORCH_TESTS := tests/nn \
	$(addprefix tests/backends/test_,pixel_losses.py primitives.py) \
	$(addprefix tests/det/test_,box_coord.py box_iou.py classification.py)

test-torch:
	$(MAKE) test STACK=torch PYTEST_ARGS="$(TORCH_TESTS) $(PYTEST_ARGS)"

# Each dtype, with the compute capabilities to compile it for.
TRITON_TARGETS ?= 'float32 70 75 80 90' 'float16 70 75 80 90' 'bfloat16 80 90'

# Compiles every kernel with the stack's Triton, then interprets them, which Triton 2.1 cannot.
test-triton: env
	printf '%s\n' $(TRITON_TARGETS) | xargs -P 3 -L 1 $(PYTHON) -m tests.backends.compile_for_gpus
	$(if $(filter official,$(STACK)),,$(PYTEST) -m interpreter $(PYTEST_ARGS))

lint: env
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
