"""Inputs and comparisons for the stress tests, which run on a GPU, or else on the Numba backend."""

from functools import partial

import pytest
import torch

from mmloss_ext import nn, ops
from tests.gpu import references

IS_CUDA = torch.cuda.is_available()
DEVICE = torch.device('cuda' if IS_CUDA else 'cpu')
LOSS_SCALE = 65536.0
VALUE_TOLERANCE = 3e-5
# The maximum absolute error, divided by the maximum absolute value of the reference.
GRADIENT_TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# float32 and float64 sort nearly equal errors differently, and two partial gradients that
# cancel are each rounded to the dtype of the logits.
LOVASZ_GRADIENT_TOLERANCES = {torch.float32: 3e-3, torch.float16: 6e-3, torch.bfloat16: 4e-2}

LOSSES = {
    'cross_entropy': (nn.PixelCrossEntropyLoss, references.compute_cross_entropy),
    'ohem': (nn.OhemCELoss, references.compute_ohem),
    'dice': (nn.SoftDiceLoss, references.compute_dice),
    'lovasz': (nn.LovaszIoULoss, references.compute_lovasz),
    'pixel_focal': (nn.PixelFocalLoss, references.compute_pixel_focal),
    'sigmoid_focal': (nn.ClsFocalLoss, references.compute_sigmoid_focal),
    'giou': (nn.BoxIoULoss, references.compute_iou),
}
PIXEL_LOSS_NAMES = ['cross_entropy', 'ohem', 'dice', 'lovasz', 'pixel_focal']

requires_cuda = pytest.mark.skipif(not IS_CUDA, reason='needs a GPU')


def make_pixel_inputs(
    shape=(2, 19, 25, 33),
    label_size=(97, 129),
    dtype=torch.float32,
    ignore_index=references.IGNORE_INDEX,
    align_corners=False,
    seed=0,
):
    """Pixels with p within 1e-4 of OHEM's thresh are ignored, so rounding cannot alter the mask."""
    generator = torch.Generator().manual_seed(seed)
    logits = (4 * torch.randn(shape, generator=generator)).to(DEVICE, dtype)
    labels = torch.randint(shape[1], (shape[0], *label_size), generator=generator).to(DEVICE)
    sample = torch.rand(labels.shape, generator=generator).to(DEVICE)
    resized = references.resize_logits(logits.double(), labels, align_corners)
    labels = torch.where(sample < 0.6, resized.argmax(1), labels)
    probability = resized.softmax(1).gather(1, labels[:, None])[:, 0]
    is_ignored = (sample > 0.9) | ((probability - 0.7).abs() < 1e-4)
    return logits, labels.masked_fill(is_ignored, ignore_index)


def make_classification_inputs(row_count=5000, class_count=80, dtype=torch.float32, seed=0):
    """The label `class_count` is the background."""
    generator = torch.Generator().manual_seed(seed)
    pred = 2 * torch.randn(row_count, class_count, generator=generator) - 2
    labels = torch.randint(4 * class_count, (row_count,), generator=generator)
    return pred.to(DEVICE, dtype), labels.clamp(max=class_count).to(DEVICE)


def make_box_inputs(row_count=5000, dtype=torch.float32, seed=0):
    """Box areas reach 160000, above the float16 maximum of 65504."""
    rand = partial(torch.rand, row_count, generator=torch.Generator().manual_seed(seed))
    corner, size = 600 * rand(2), 40 + 360 * rand(2)
    target = torch.cat([corner, corner + size], 1)
    pred = target + 0.6 * size.repeat(1, 2) * (rand(4) - 0.5)
    return pred.to(DEVICE, dtype), target.to(DEVICE)


def make_inputs(loss_name, **options):
    makers = {'sigmoid_focal': make_classification_inputs, 'giou': make_box_inputs}
    return makers.get(loss_name, make_pixel_inputs)(**options)


def skip_unless_supported(dtype):
    if dtype == torch.bfloat16 and IS_CUDA and not torch.cuda.is_bf16_supported():
        pytest.skip('this GPU has no bfloat16 autocast')
    if dtype == torch.float16 and not IS_CUDA and torch.__version__ < '2.3':
        pytest.skip('this torch has no float16 autocast on the CPU')


def synchronize_device():
    if IS_CUDA:
        torch.cuda.synchronize()


def run_step(loss_function, pred, target, loss_scale=1.0, autocast_dtype=None):
    """Returns the loss, and the gradient of `loss_scale * loss` with respect to `pred`."""
    leaf = pred.detach().requires_grad_()
    with torch.autocast(DEVICE.type, autocast_dtype, enabled=autocast_dtype is not None):
        value = loss_function(leaf, target)
    gradient = torch.autograd.grad(value * loss_scale, leaf)[0]
    backend = ops.get_backend(pred.new_empty(0, dtype=torch.float32))
    assert backend.IS_FUSED, 'expected fused kernels, but the torch backend ran'
    return value.detach(), gradient


def compute_relative_error(actual, expected):
    return ((actual.to(expected.dtype) - expected).abs().max() / expected.abs().max()).item()


def assert_result_close(actual, expected, gradient_tolerance=None):
    """`actual` and `expected` are results of `run_step`."""
    gradient_tolerance = gradient_tolerance or GRADIENT_TOLERANCES[actual[1].dtype]
    value_error, gradient_error = map(compute_relative_error, actual, expected)
    assert value_error <= VALUE_TOLERANCE, f'value {actual[0]:.7g}, expected {expected[0]:.7g}'
    assert gradient_error <= gradient_tolerance, (
        f'gradient error {gradient_error:.1e}, expected at most {gradient_tolerance:.1e}'
    )


def assert_matches_reference(loss_function, reference, pred, target, gradient_tolerance=None):
    """`reference` runs in float64. A half-precision `pred` runs under autocast, with LOSS_SCALE."""
    is_half = pred.dtype != torch.float32
    loss_scale = LOSS_SCALE if is_half else 1.0
    actual = run_step(loss_function, pred, target, loss_scale, pred.dtype if is_half else None)
    expected = run_step(reference, pred.double(), target, loss_scale)
    assert_result_close(actual, expected, gradient_tolerance)


def assert_loss_matches(loss_name, pred, target, **options):
    loss_class, reference = LOSSES[loss_name]
    tolerance = LOVASZ_GRADIENT_TOLERANCES[pred.dtype] if loss_name == 'lovasz' else None
    assert_matches_reference(
        loss_class(**options), partial(reference, **options), pred, target, tolerance
    )
