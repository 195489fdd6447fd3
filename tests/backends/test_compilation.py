"""The output and side effects of Triton's compiler, in a subprocess without the interpreter."""

import json
import os
import random
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(
    not (find_spec('triton') and find_spec('mmdet')), reason='needs Triton and mmdet'
)


def compile_formula():
    from mmloss_ext import ops
    from mmloss_ext.benchmark.launch_counter import mock_triton_launches
    from mmloss_ext.kernels import expr
    from mmloss_ext.kernels.gpu.runtime import TRITON_VERSION
    from tests.backends.compile_for_gpus import mock_gpu_target

    target, binaries = mock_gpu_target(80), []

    def compile_kernel(kernel, programs, arguments, constants):
        binaries.append(kernel.run(*arguments, grid=(1,), warmup=True, **constants, **target))

    random_state = random.getstate()
    with mock_triton_launches(compile_kernel), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always')
        ops.map_formula(lambda a, b: expr.sqrt(a * b + 3) / b + 1 / a, *torch.ones(2, 5))
    return {
        'ptx': binaries[0].asm['ptx'],
        'can_disable_fma': TRITON_VERSION > (2, 1),
        'is_random_state_unchanged': random.getstate() == random_state,
        'warnings': [str(x.message) for x in caught if x.category is not DeprecationWarning],
    }


@pytest.fixture(scope='module')
def compilation(tmp_path_factory):
    cache_directory = tmp_path_factory.mktemp('triton_cache')
    environment = os.environ | {'TRITON_CACHE_DIR': str(cache_directory), 'TRITON_INTERPRET': '0'}
    environment.pop('TRITON_DEFAULT_FP_FUSION', None)
    process = subprocess.run(
        [sys.executable, '-m', 'tests.backends.test_compilation'],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert any(cache_directory.iterdir())
    return json.loads(process.stdout.splitlines()[-1])


def test_formula_is_rounded_as_in_torch(compilation):
    ptx = compilation['ptx']
    assert 'div.rn' in ptx and 'sqrt.rn' in ptx
    assert 'div.full' not in ptx and '.approx' not in ptx
    assert 'fma.' not in ptx or not compilation['can_disable_fma']


def test_compilation_leaves_random_state_unchanged(compilation):
    assert compilation['is_random_state_unchanged']


def test_compilation_does_not_warn(compilation):
    assert compilation['warnings'] == []


if __name__ == '__main__':
    print(json.dumps(compile_formula()))
