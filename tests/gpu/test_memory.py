"""Peak memory compared with plain torch, and memory leaks."""

import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mmloss_ext import nn, ops
from mmloss_ext.benchmark.launch_counter import mock_triton_launches
from mmloss_ext.benchmark.measure import measure_once
from tests.gpu import helpers, references
from tests.gpu.helpers import DEVICE, LOSSES, make_pixel_inputs, requires_cuda, run_step

LABEL_SIZES = [(20, 20), (33, 33), (38, 38), (63, 63), (64, 64), (256, 256)]  # of 32 x 32 logits


@pytest.mark.parametrize('label_size', LABEL_SIZES, ids=str)
def test_triton_scratch_buffers_fit_in_one_full_size_tensor(label_size):
    """Plain torch holds at least two such tensors."""
    pytest.importorskip('triton')
    logits, labels = make_pixel_inputs((1, 19, 32, 32), label_size)
    sizes = []

    def record_sizes(kernel, grid_size, arguments, constants):
        sizes.extend(x.numel() for x in arguments if isinstance(x, torch.Tensor))

    with mock_triton_launches(record_sizes):
        run_step(nn.PixelCrossEntropyLoss(), logits, labels)
    assert max(sizes) <= max(19 * labels.numel(), logits.numel())


@requires_cuda
@pytest.mark.parametrize('label_size', LABEL_SIZES, ids=str)
def test_peak_memory_is_below_plain_torch(label_size):
    def compute_plain_loss(logits, labels):
        resized = references.resize_logits(logits, labels)
        return F.cross_entropy(resized, labels, ignore_index=references.IGNORE_INDEX)

    inputs, peaks = make_pixel_inputs((8, 19, 32, 32), label_size), []
    for loss in nn.PixelCrossEntropyLoss(), compute_plain_loss:
        run_step(loss, *inputs)
        ops.finish_checks()
        peaks.append(measure_once(partial(run_step, loss, *inputs), DEVICE).peak_mib)
    # When downsampling, both need the gradient and one buffer of the labels' size.
    assert peaks[0] < peaks[1] * (1.2 if label_size[0] < 32 else 1)


@requires_cuda
def test_memory_is_constant_over_300_steps():
    steps = [(loss_class(), *helpers.make_inputs(name)) for name, (loss_class, _) in LOSSES.items()]
    allocated_bytes = []
    gc.collect()
    gc.disable()  # a reference cycle that holds tensors must appear as growth
    try:
        for repeat_count in 2, 43:
            for step in steps * repeat_count:
                run_step(*step)
            ops.finish_checks()
            allocated_bytes.append(torch.cuda.memory_allocated())
    finally:
        gc.enable()
    assert allocated_bytes[1] - allocated_bytes[0] <= 2**16
