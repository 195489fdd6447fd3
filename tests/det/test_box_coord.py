import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from mmloss_ext.functional import box_coord_loss
from tests.det.loss_helpers import compute_ghm_mean, compute_loss_and_gradient


def compute_focal_l1(pred, target, beta=0.8):
    """The integral of the paper's slope, which is constant beyond 1."""
    x, alpha = (pred - target).abs(), math.e * beta
    curved = -alpha * x**2 * (2 * torch.log(beta * x) - 1) / 4
    linear = -alpha * math.log(beta) * x + (2 * alpha * math.log(beta) + alpha) / 4
    return torch.where(x > 1, linear, curved)


CASES = [
    (dict(kind='l1'), lambda p, t: (p - t).abs()),
    (dict(kind='l2'), lambda p, t: (p - t) ** 2),
    (dict(beta=0.3), lambda p, t: functional.smooth_l1_loss(p, t, reduction='none', beta=0.3)),
    (dict(kind='focal_l1'), compute_focal_l1),
]
KINDS = ['l1', 'l2', 'smooth_l1', 'focal_l1', 'ghm']


def create_inputs():
    torch.manual_seed(0)
    return torch.randn(3, 9, 4), torch.randn(3, 9, 4), torch.rand(3, 9, 4).round(decimals=1)


@pytest.mark.parametrize(('options', 'reference'), CASES)
@pytest.mark.parametrize('dtype', [torch.float32, torch.float64])
def test_value_and_gradient_match_reference(options, reference, dtype):
    pred, target, weight = (x.double() for x in create_inputs())
    expected = compute_loss_and_gradient(lambda p: (reference(p, target) * weight).mean(), pred)
    actual = compute_loss_and_gradient(
        box_coord_loss, *(x.to(dtype) for x in create_inputs()), **options
    )
    assert_close(actual, expected, check_dtype=False)


def test_ghm_averages_bin_means():
    def compute_reference(pred):
        root = ((pred - target) ** 2 + 0.5**2).sqrt()
        return compute_ghm_mean((root - 0.5)[valid], ((pred - target).abs() / root)[valid], 5)

    pred, target, weight = create_inputs()
    valid = weight > 0.3
    options = dict(kind='ghm', mu=0.5, bins=5)
    actual = compute_loss_and_gradient(
        box_coord_loss, pred, target, valid, avg_factor=99, **options
    )
    assert_close(
        actual, compute_loss_and_gradient(compute_reference, pred.double()), check_dtype=False
    )
    losses = box_coord_loss(pred, target, valid, reduction='none', **options)
    assert_close(losses.sum() / valid.sum(), actual[0])


@pytest.mark.parametrize('kind', KINDS)
class TestEveryKind:
    def test_ignores_rows_with_zero_weight_or_non_finite_target(self, kind):
        pred, target, _ = (x[0].double() for x in create_inputs())
        options = dict(kind=kind, avg_factor=7)
        expected = compute_loss_and_gradient(box_coord_loss, pred[:6], target[:6], **options)
        pred[6], target[7], target[8] = torch.nan, torch.nan, -torch.inf
        weight = torch.arange(9) != 6
        value, gradient = compute_loss_and_gradient(box_coord_loss, pred, target, weight, **options)
        assert_close((value, gradient[:6]), expected)
        assert not gradient[6:].any()

    @pytest.mark.parametrize('row_count', [0, 3])
    def test_exact_prediction_has_zero_loss(self, kind, row_count):
        boxes = torch.ones(row_count, 4).double()
        value, gradient = compute_loss_and_gradient(box_coord_loss, boxes, boxes, kind=kind)
        assert value == 0 and not gradient.any()

    def test_propagates_nan_prediction(self, kind):
        pred, target, _ = (x.double() for x in create_inputs())
        pred[0, 0, 0] = torch.nan
        assert box_coord_loss(pred, target, kind=kind).isnan()


def test_half_precision_does_not_overflow():
    pred, target, weight = (x.half() for x in create_inputs())
    expected = ((3000 * pred).double() - target).square().mul(weight).mean()
    assert_close(box_coord_loss(3000 * pred, target, weight, kind='l2'), expected.float())


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(kind='huber'), "kind='huber'"),
        (dict(kind='l1', beta=1), 'beta=1 would do nothing'),
        (dict(kind='focal_l1', beta=0.1), 'beta=0.1'),
        (dict(kind='ghm', bins=0), 'bins=0'),
        (dict(target=torch.ones(3, 1)), r'and \(3, 1\), expected one shape'),
    ],
)
def test_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        box_coord_loss(**dict(pred=torch.ones(3, 4), target=torch.ones(3, 4)) | options)
