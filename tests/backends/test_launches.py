"""What reaches Triton's launcher, on a mock driver, in a subprocess without the interpreter."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from tests.backends.test_runtime import run_python

pytestmark = pytest.mark.skipif(not find_spec('triton'), reason='needs Triton')

# For each step: the kernels in launch order, with the number of tensors that each must load and
# store as vectors. Per-row operands and low-resolution logits are gathered.
VECTOR_COUNTS = {
    'coordinates': [('run_formula', 2, 1)],
    'focal': [('_encode_labels', 2, 1), ('run_formula', 1, 1)],  # an int64 vector takes two loads
    'channels': [('run_formula', 1, 1)],
    'full_size': [
        ('_encode_labels', 2, 1),
        ('compute_softmax', 2, 2),
        ('run_formula', 1, 1),
        ('compute_class_terms', 4, 1),
    ],
    'small_cells': [('_encode_labels', 2, 1), ('compute_softmax', 1, 2)],
}


def list_vector_accesses(launches):
    from tests.backends.test_vectorization import run_step

    accesses = {}
    for name in [*VECTOR_COUNTS, 'boxes']:
        launches.clear()
        run_step(name, 'cpu')
        accesses[name] = [
            (
                re.search(r'\.entry (\w+?)(_0\w*)?\(', ptx)[1],
                *(len(re.findall(rf'{op}\.global\S*\.v[24]\.', ptx)) for op in ('ld', 'st')),
            )
            for ptx in (launch[0].asm['ptx'] for launch in launches)
        ]
    return accesses


def compare_launches(launches, stream):
    """Return whether each cached launch equals Triton's own, and how often it bound arguments."""
    from mmloss_ext.kernels.gpu import counting, runtime

    def launch_both(labels, ignore_index):
        stream[0] += 1
        with patch.object(runtime, 'run_kernel', wraps=runtime.run_kernel) as run_kernel:
            counting.encode_labels(labels, 3, ignore_index)
        kernel, grid_size, arguments, constants = run_kernel.call_args.args
        kernel[(grid_size,)](*arguments, **constants)
        cached, expected = ([*x[:3], *map(id, x[3])] for x in launches[-2:])
        return cached == expected and cached[2] == stream[0]

    labels = torch.zeros(3000, dtype=torch.int64)
    with (
        patch.object(runtime, '_thread_state', runtime._ThreadState()),
        patch.object(runtime, '_load_binary', wraps=runtime._load_binary) as load_binary,
        ThreadPoolExecutor(1) as executor,
    ):
        matches = [launch_both(x, 255) for x in (labels, labels[1:], labels[:1], labels[:16])]
        load_counts = [load_binary.call_count]
        matches += launch_both(labels.int(), 255), launch_both(labels, 2**31)
        matches.append(executor.submit(launch_both, labels, 255).result())
    return {'matches': matches, 'load_counts': [*load_counts, load_binary.call_count]}


def main():
    from mmloss_ext import ops
    from mmloss_ext.kernels import gpu
    from tests.backends.mock_driver import install_driver

    launches, stream = [], [0]
    install_driver(90, lambda *launch: launches.append(launch), lambda device: stream[0])
    ops.backend._select_backend = lambda name, device: gpu
    ops.deferred_checks._start_check = lambda *_: None  # no kernel runs, so its outputs are garbage
    results = {'accesses': list_vector_accesses(launches), **compare_launches(launches, stream)}
    print(json.dumps(results | {'version': gpu.runtime.TRITON_VERSION}))


@pytest.fixture(scope='module')
def results():
    output = run_python('-m', 'tests.backends.test_launches', TRITON_INTERPRET='0')
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize('name', VECTOR_COUNTS)
def test_streaming_accesses_are_vectorized(name, results):
    expected = [list(entry) for entry in VECTOR_COUNTS[name]]
    assert results['accesses'][name][: len(expected)] == expected


def test_each_box_is_one_load(results):
    if results['version'] < [3, 0]:
        pytest.skip('Triton 2 loads boxes by coordinate')
    assert results['accesses']['boxes'] == [['run_formula', 8, 0]]  # 2 operands, 4 boxes a thread


def test_cached_launch_equals_that_of_triton(results):
    """The cache has an entry for each dtype, integer type and thread, and not for each size."""
    if [2, 1] < results['version'] < [3, 6]:
        pytest.skip('launches are not cached on this version')
    assert results['matches'] == [True] * 7
    assert results['load_counts'] == [1, 4]


if __name__ == '__main__':
    main()
