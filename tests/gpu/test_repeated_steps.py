"""Invariants over many steps: bitwise determinism, no recompilation, and error recovery."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mmloss_ext import nn
from mmloss_ext.benchmark.launch_counter import mock_triton_launches
from tests.backends.cases import get_binary_key
from tests.gpu import helpers, references
from tests.gpu.helpers import IS_CUDA, LOSSES, make_inputs, run_step


@pytest.mark.slow
@pytest.mark.parametrize('is_deterministic', [False, True])
@pytest.mark.parametrize('loss_name', LOSSES)
def test_steps_are_bitwise_equal(loss_name, is_deterministic):
    """Deterministic mode also fills `torch.empty` with NaN, which exposes uninitialized reads."""
    inputs = make_inputs(loss_name)
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        first, *repeats = (run_step(LOSSES[loss_name][0](), *inputs) for _ in range(6))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(repeats, [first] * 5, rtol=0, atol=0)


@pytest.mark.parametrize(
    ('loss_name', 'invalid_label'), [('cross_entropy', 77), ('ohem', -3), ('sigmoid_focal', 2**40)]
)
def test_invalid_label_is_reported_and_later_steps_work(loss_name, invalid_label):
    loss, (pred, labels) = LOSSES[loss_name][0](), make_inputs(loss_name)
    invalid_labels = labels.clone()
    invalid_labels.view(-1)[123] = invalid_label
    with pytest.raises(ValueError, match=f'label {invalid_label},'):
        run_step(loss, pred, invalid_labels)
        helpers.synchronize_device()
        run_step(loss, pred, labels)
    helpers.assert_loss_matches(loss_name, pred, labels)


def test_supports_activation_checkpointing():
    """On a GPU, the forward pass is repeated on the autograd thread."""
    loss = partial(checkpoint, nn.OhemCELoss(), use_reentrant=False)
    helpers.assert_matches_reference(loss, references.compute_ohem, *make_inputs('ohem'))


def test_concurrent_steps_match_reference():
    loss, (logits, labels) = nn.OhemCELoss(), make_inputs('ohem')
    expected = run_step(references.compute_ohem, logits.double(), labels)
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda _: run_step(loss, logits, labels), range(200)))
    for result in results:
        helpers.assert_result_close(result, expected)


def test_varying_shapes_compile_no_triton_kernel(monkeypatch):
    """As in multi-scale training. Without a GPU, a binary is identified by its signature."""
    runtime = pytest.importorskip('mmloss_ext.kernels.gpu.runtime')
    run, binaries, binary_counts = runtime.run_kernel, set(), []

    def record_binary(kernel, grid_size, arguments, constants):
        if IS_CUDA:
            run(kernel, grid_size, arguments, constants)
            binaries.add(kernel.run(*arguments, grid=(1,), warmup=True, **constants))
        else:
            binaries.add(get_binary_key(kernel, arguments, constants))

    monkeypatch.setattr(runtime, 'run_kernel', record_binary)
    ohem, focal, giou = nn.OhemCELoss(), nn.ClsFocalLoss(), nn.BoxIoULoss()
    generator = random.Random(0)
    with nullcontext() if IS_CUDA else mock_triton_launches(record_binary):
        for step_index in range(20):
            height, width = generator.randint(8, 40), generator.randint(8, 40)
            shape = generator.randint(1, 3), 19, height, width
            run_step(ohem, *helpers.make_pixel_inputs(shape, (4 * height, 4 * width)))
            # The first 5 steps include both sides of each size threshold that selects a kernel.
            row_count = [1, 16, 1000, 20000, 70000][step_index % 5] + step_index // 5 * 7
            options = dict(avg_factor=float(generator.randint(1, 300)))
            run_step(partial(focal, **options), *helpers.make_classification_inputs(row_count))
            run_step(partial(giou, **options), *helpers.make_box_inputs(row_count))
            binary_counts.append(len(binaries))
    assert 0 < binary_counts[4] == binary_counts[-1]
