import os
import random
import sys
import time
from collections import defaultdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

import pytest
import torch

os.environ.setdefault('MMLOSS_CACHE_DIR', str(Path(__file__).parents[1] / '.kernel_cache'))
os.environ.setdefault('OMP_NUM_THREADS', '1')  # for subprocesses; the workers occupy all cores
os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')  # for deterministic products
torch.set_num_threads(1)

HAS_CUDA = torch.cuda.is_available()
BACKENDS = [('torch', 'cpu')]
if find_spec('numba'):
    BACKENDS.append(pytest.param(('numba', 'cpu'), marks=pytest.mark.slow))
TRITON_DEVICE = None
if HAS_CUDA:
    BACKENDS.append(('torch', 'cuda'))
    TRITON_DEVICE = 'cuda' if find_spec('triton') else None
elif find_spec('triton') and not version('triton').startswith('2.'):  # Triton 2's interpreter fails
    os.environ.setdefault('TRITON_INTERPRET', '1')
    TRITON_DEVICE = 'cpu'
if TRITON_DEVICE:
    BACKENDS.append(('triton', TRITON_DEVICE))


def pytest_addoption(parser):
    parser.addoption(
        '--max-cases', type=int, help='run a fixed sample of this many cases of each test function'
    )


def sample_cases(items, max_count):
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition('[')[0]].append(item)
    samples = (random.Random(name).sample(x, min(len(x), max_count)) for name, x in cases.items())
    selected = {item for sample in samples for item in sample}
    return [item for item in items if item in selected]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Marks before `-m` selects, and samples after that."""
    if TRITON_DEVICE == 'cpu':
        mark_interpreter_tests(items)
    yield
    if max_count := config.getoption('max_cases'):
        items[:] = sample_cases(items, max_count)


def mark_interpreter_tests(items):
    """Triton's interpreter is slow, so these run in `make test-triton`."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, 'callspec') else {}
        is_triton_backend = parameters.get('backend_device') == ('triton', 'cpu')
        if is_triton_backend or 'triton_device' in item.fixturenames:
            item.add_marker('interpreter')


@pytest.fixture(params=BACKENDS, ids='-'.join)
def backend_device(request, monkeypatch):
    """Runs the test on each backend, and returns its device."""
    name, device = request.param
    monkeypatch.setenv('MMLOSS_BACKEND', name)
    return torch.device(device)


@pytest.fixture
def triton_device(monkeypatch):
    """A device on which `auto` has not selected a backend yet, and will try Triton."""
    from mmloss_ext.ops import backend

    if TRITON_DEVICE is None:
        pytest.skip('needs a GPU, or the interpreter of Triton 3')
    monkeypatch.delenv('MMLOSS_BACKEND', raising=False)
    monkeypatch.setitem(backend._BACKEND_BY_DEVICE_TYPE, TRITON_DEVICE, 'triton')
    monkeypatch.setattr(backend, '_selected_backends', {})
    return torch.device(TRITON_DEVICE)


@pytest.fixture(autouse=True)
def _reset_runner_state():
    """Resets the global iteration, scope, logger and visualizer that a Runner leaves set."""
    from mmloss_ext.core.schedules import ProgressTracker, TrainingProgress

    ProgressTracker.explicit = ProgressTracker.trainer_snapshot = TrainingProgress()
    if 'mmengine' in sys.modules:
        from mmengine.logging import MessageHub, MMLogger
        from mmengine.registry import DefaultScope
        from mmengine.visualization import Visualizer

        MessageHub.get_instance(str(uuid4()))
        MMLogger._instance_dict.clear()
        DefaultScope._instance_dict.clear()
        for visualizer in Visualizer, *Visualizer.__subclasses__():
            visualizer._instance_dict.clear()


@pytest.fixture
def torch_backend(monkeypatch):
    """Avoids kernel compilation in integration tests, which do not test the kernels."""
    monkeypatch.setenv('MMLOSS_BACKEND', 'torch')


@pytest.fixture(scope='session')
def streets(tmp_path_factory):
    """The demo's synthetic segmentation data, at the path that its config names."""
    from mmloss_ext.demo.cityscapes import write_cityscapes

    root = tmp_path_factory.mktemp('work') / 'data/streets'
    write_cityscapes(root)
    return root


@pytest.fixture(scope='session')
def shapes(tmp_path_factory):
    """The demo's synthetic detection data."""
    from mmloss_ext.demo.voc import write_voc

    root = tmp_path_factory.mktemp('shapes')
    write_voc(root)
    return root


@pytest.fixture
def mmloss(monkeypatch):
    """Runs the command in this process, which saves importing the frameworks again."""
    from mmloss_ext.commands import main

    def run_command(*arguments):
        # mmengine reuses the logger of a run with the same name that started in the same second.
        if arguments[0] in ('train', 'test'):
            time.sleep(1 - time.time() % 1)
        monkeypatch.setattr(sys, 'argv', ['mmloss', *map(str, arguments)])
        monkeypatch.setenv('LOCAL_RANK', '0')
        main()

    return run_command
