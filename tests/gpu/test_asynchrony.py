"""Kernels run on the caller's stream, and the host never waits for them."""

import pytest
import torch

from tests.gpu import helpers
from tests.gpu.helpers import LOSSES, make_inputs, run_step

pytestmark = helpers.requires_cuda


@pytest.mark.parametrize('loss_name', ['ohem', 'dice', 'sigmoid_focal', 'giou'])
def test_kernels_run_on_the_current_stream(loss_name):
    """The input is NaN until a delayed copy on the side stream, so another stream reads NaN."""
    loss_class, reference = LOSSES[loss_name]
    loss, (pred, target) = loss_class(), make_inputs(loss_name)
    run_step(loss, pred, target)
    delayed_pred = torch.full_like(pred, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        actual = run_step(loss, delayed_pred.copy_(pred), target)
    torch.cuda.synchronize()
    helpers.assert_result_close(actual, run_step(reference, pred.double(), target))


@pytest.mark.parametrize('loss_name', sorted(LOSSES.keys() - {'lovasz'}))
def test_warm_step_does_not_synchronize(loss_name):
    """Lovasz is excluded, because it reads which classes are present."""
    loss_class, reference = LOSSES[loss_name]
    loss, (pred, target) = loss_class(), make_inputs(loss_name)
    run_step(loss, pred, target)
    if loss_name in helpers.PIXEL_LOSS_NAMES:  # a new size uploads new interpolation tables
        pred, target = helpers.make_pixel_inputs((2, 19, 21, 23), (83, 91))
    torch.cuda.set_sync_debug_mode('error')
    try:
        actual = run_step(loss, pred, target)
    finally:
        torch.cuda.set_sync_debug_mode('default')
    helpers.assert_result_close(actual, run_step(reference, pred.double(), target))
