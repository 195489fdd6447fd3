import itertools

import pytest
import torch
from torch.testing import assert_close

from mmloss_ext import nn
from mmloss_ext.functional import box_iou_loss
from mmloss_ext.plots.box_simulation import simulate_regression
from tests.det import box_reference
from tests.det.loss_helpers import compute_loss_and_gradient

MPDIOU = dict(kind='mpdiou', image_size=(100, 100))
KINDS = [
    *(
        dict(kind=k)
        for k in ('iou', 'giou', 'diou', 'ciou', 'eiou', 'siou', 'wiou', 'shape', 'nwd')
    ),
    MPDIOU,
]
MODIFIERS = [dict(power=3), dict(power=1.5), dict(focal_gamma=0.5), dict(inner_ratio=0.7)]
VARIANTS = [
    dict(kind='iou', mode='log'),
    dict(kind='iou', mode='square'),
    dict(kind='ciou', aspect_gate=True),
    dict(kind='siou', theta=2.5),
    dict(kind='shape', shape_scale=1.5),
    dict(kind='wiou', version=1),
    dict(kind='wiou', version=2),
    dict(kind='nwd', constant=30),
    *(k | m for k in KINDS for m in MODIFIERS if not (k['kind'] == 'nwd' and 'inner_ratio' in m)),
]
# Each float32 variant compiles two kernels, so only these run in float32.
FLOAT32_VARIANTS = [
    *KINDS,
    dict(kind='shape', shape_scale=1.5, power=1.5, focal_gamma=0.5, inner_ratio=0.7),
]


def create_box_pairs(*shape):
    generator = torch.Generator().manual_seed(0)
    corner = 40 * torch.rand(2, *shape, 2, generator=generator, dtype=torch.float64)
    size = 2 + 50 * torch.rand(2, *shape, 2, generator=generator, dtype=torch.float64)
    return torch.cat([corner, corner + size], -1).unbind()


def compute_unreduced_loss(pred, target, **options):
    loss = nn.BoxIoULoss(reduction='none', **options).eval()
    loss.load_state_dict({'running_mean': torch.tensor(0.5)}, strict=False)
    return loss(pred, target)


@pytest.mark.parametrize(
    ('options', 'expected'),
    [
        (dict(kind='iou'), (0.745763, 0.319200, 1)),
        (dict(kind='giou'), (0.851823, 0.319200, 1.682540)),
        (dict(kind='diou'), (0.813687, 0.321650, 1.382671)),
        (dict(kind='ciou'), (0.813776, 0.321719, 1.406789)),
        (dict(kind='ciou', aspect_gate=True), (0.813687, 0.321719, 1.382671)),
        (dict(kind='eiou'), (0.973696, 0.395650, 1.566345)),
        (dict(kind='eiou', focal_gamma=0.5, focal_normalize=False), (0.490957, 0.326453, 0)),
        (dict(kind='iou', power=3), (0.983567, 0.684457, 1)),
        (dict(kind='giou', power=3), (0.984760, 0.684457, 1.317968)),
        (dict(kind='diou', power=3), (0.983880, 0.684457, 1.056037)),
        (dict(kind='ciou', power=3), (0.983880, 0.684457, 1.056051)),
        (dict(kind='siou'), (0.818343, 0.325467, 1.377504)),
        (dict(kind='wiou', version=1), (0.798178, 0.319983, 1.466196)),
        (dict(kind='wiou', version=2), (0.974799, 0.255666, 2.073515)),
        (dict(kind='wiou', version=3), (1.044966, 0.310030, 1.857182)),
        (MPDIOU, (0.803263, 0.325050, 1.287500)),
        (dict(kind='iou', inner_ratio=0.7), (0.865812, 0.319200, 1)),
        (dict(kind='shape'), (0.820134, 0.323041, 1.421424)),
        (dict(kind='nwd'), (0.846395, 0.449837, 0.984838)),
    ],
    ids=str,
)
def test_matches_reference_values(options, expected):
    pred = torch.tensor([[10, 10, 50, 40], [22, 18, 68, 55], [0, 0, 10, 20]]).double()
    target = torch.tensor([[20, 15, 70, 65], [20, 15, 70, 65], [30, 25, 70, 45]]).double()
    assert compute_unreduced_loss(pred, target, **options).tolist() == pytest.approx(
        expected, abs=1e-6
    )


def test_efficient_iou_differs_from_extended_iou():
    pred, target = torch.tensor([[0.0, 0, 10, 4], [2, 0, 8, 10]]).double()
    assert compute_unreduced_loss(pred, target, kind='eiou') == pytest.approx(1.249, abs=1e-3)
    assert compute_unreduced_loss(pred, target, kind='ciou') == pytest.approx(0.764, abs=1e-3)


@pytest.mark.parametrize('options', KINDS + VARIANTS, ids=str)
def test_float64_value_and_gradient_match_reference(options):
    boxes = create_box_pairs(3, 2, 20)
    expected = compute_loss_and_gradient(box_reference.compute_iou_loss, *boxes, **options)
    assert_close(compute_loss_and_gradient(compute_unreduced_loss, *boxes, **options), expected)


@pytest.mark.slow
@pytest.mark.parametrize('options', FLOAT32_VARIANTS, ids=str)
class TestKernels:
    @pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16])
    def test_low_precision_matches_float64_on_large_boxes(self, options, dtype):
        pred, target = ((30 * boxes).to(dtype) for boxes in create_box_pairs(50))
        value, gradient = compute_loss_and_gradient(compute_unreduced_loss, pred, target, **options)
        expected = compute_loss_and_gradient(
            compute_unreduced_loss, pred.double(), target.double(), **options
        )
        assert_close(value, expected[0].float(), atol=1e-5, rtol=1e-4)
        assert_close(gradient, expected[1].to(dtype), atol=1e-6, rtol=1e-2)

    def test_degenerate_pairs_have_finite_loss_and_gradient(self, options):
        boxes = torch.tensor(list(itertools.product([0, 1e-9, 10, 6e4], repeat=4)))
        pred, target = boxes.repeat(len(boxes), 1), boxes.repeat_interleave(len(boxes), 0)
        value, gradient = compute_loss_and_gradient(compute_unreduced_loss, pred, target, **options)
        assert value.isfinite().all() and gradient.isfinite().all()
        assert value.min() >= -1e-6

    def test_exact_prediction_has_zero_loss_and_gradient(self, options):
        boxes = create_box_pairs(50)[0].float()
        value, gradient = compute_loss_and_gradient(compute_unreduced_loss, boxes, boxes, **options)
        assert value.abs().max() < 1e-6 and gradient.abs().max() < 1e-6

    def test_swapped_corners_span_the_same_box(self, options):
        pred, target = (boxes.float() for boxes in create_box_pairs(50))
        value, gradient = compute_loss_and_gradient(compute_unreduced_loss, pred, target, **options)
        x_swapped, y_swapped = [2, 1, 0, 3], [0, 3, 2, 1]
        swapped = compute_loss_and_gradient(
            compute_unreduced_loss, pred[:, x_swapped], target[:, y_swapped], **options
        )
        assert_close(swapped, (value, gradient[:, x_swapped]))

    @pytest.mark.parametrize('corner', range(4))
    def test_propagates_nan_prediction(self, options, corner):
        pred, target = (boxes.float() for boxes in create_box_pairs(5))
        pred[0, corner] = torch.nan
        assert compute_unreduced_loss(pred, target, **options)[0].isnan()


@pytest.mark.parametrize('row_count', [37, 5000])  # a small sum fuses the gradient into one launch
def test_sparsely_weighted_float32_mean_matches_reference(row_count):
    pred, target = create_box_pairs(row_count)
    weight = (torch.arange(row_count) % 35 == 1)[:, None] * torch.rand(row_count, 4)
    expected = compute_loss_and_gradient(
        lambda x: (box_reference.compute_iou_loss(x, target, 'iou') * weight.mean(1)).sum() / 3,
        pred,
    )
    pred[0] = torch.nan
    options = dict(kind='iou', avg_factor=3)
    actual = compute_loss_and_gradient(
        box_iou_loss, pred.float(), target.float(), weight, **options
    )
    assert_close(actual, expected, check_dtype=False)


def test_gradient_expands_zero_area_box():
    point, target = torch.tensor([[4.0, 4, 4, 4], [0, 0, 10, 10]]).double()
    gradient = compute_loss_and_gradient(compute_unreduced_loss, point, target, kind='eiou')[1]
    assert (gradient[:2] > 0).all() and (gradient[2:] < 0).all()


def test_siou_increases_with_distance():
    target = torch.tensor([0.0, 0, 10, 10]).double().repeat(4, 1)
    pred = target + torch.tensor([10, 20, 50, 200])[:, None] * torch.tensor([1, 0, 1, 0])
    value, gradient = compute_loss_and_gradient(compute_unreduced_loss, pred, target, kind='siou')
    assert value[[0, -1]].tolist() == pytest.approx([1.197, 1.419], abs=1e-3)
    assert (gradient[:, 0] + gradient[:, 2] > 0).all()


@pytest.mark.parametrize(
    'options', [dict(kind='ciou'), dict(kind='eiou', focal_gamma=0.5), dict(kind='wiou')], ids=str
)
@pytest.mark.parametrize('columns', [(), (1,), (4,)])
def test_ignores_rows_with_zero_weight(options, columns):
    pred, target = create_box_pairs(12)
    expected = compute_loss_and_gradient(
        box_iou_loss, pred[:8], target[:8], avg_factor=5, **options
    )
    pred[8:10], target[10:] = torch.nan, torch.inf
    weight = (torch.arange(12) < 8).double().view(12, *[1] * len(columns)).expand(12, *columns)
    value, gradient = compute_loss_and_gradient(
        box_iou_loss, pred, target, weight=weight, avg_factor=5, **options
    )
    assert_close((value, gradient[:8]), expected)
    assert not gradient[8:].any()
    unreduced = box_iou_loss(pred, target, 0 * weight, reduction='none', **options)
    assert torch.equal(unreduced, torch.zeros(12).double())


@pytest.mark.parametrize(
    'divisor', [4, 4.0, torch.tensor(4), torch.tensor(4.0), torch.tensor([4.0])]
)
def test_applies_reduction_and_avg_factor(divisor):
    pred, target = create_box_pairs(6)
    weight = torch.rand(6, 4).double()
    total = (box_reference.compute_iou_loss(pred, target, 'giou') * weight.mean(1)).sum()
    assert_close(box_iou_loss(pred, target, weight, reduction='sum'), total)
    assert_close(box_iou_loss(pred, target, weight), total / 6)
    assert_close(box_iou_loss(pred, target, weight, avg_factor=divisor), total / 4)
    assert_close(
        box_iou_loss(pred, target, weight, avg_factor=divisor, reduction='none').sum(), total
    )


@pytest.mark.parametrize('options', [*KINDS, dict(kind='eiou', focal_gamma=0.5)], ids=str)
def test_empty_input_has_zero_loss(options):
    value, gradient = compute_loss_and_gradient(
        box_iou_loss, torch.zeros(0, 4), torch.zeros(0, 4), **options
    )
    assert value == 0 and gradient.shape == (0, 4)


def test_focal_loss_is_zero_without_overlap():
    pred, target = create_box_pairs(4)
    value, gradient = compute_loss_and_gradient(
        box_iou_loss, pred, target + 500, kind='eiou', focal_gamma=0.5
    )
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(kind='EIoU'), "kind='EIoU'"),
        (dict(kind='giou', mode='log'), "mode='log'.*kind='iou'"),
        (dict(kind='mpdiou'), 'requires image_size, got None'),
        (dict(kind='nwd', inner_ratio=0.7), "other than 'nwd'"),
        (dict(kind='wiou', version=4), 'version=4'),
        (dict(power=0), 'power=0'),
        (dict(focal_gamma=-1), 'focal_gamma=-1'),
        (dict(reduction='max'), "reduction='max'"),
        (dict(reduction='sum', avg_factor=2), 'avg_factor'),
        (dict(weight=torch.ones(5)), r'weight has shape \(5,\)'),
        (dict(target=torch.ones(3, 5)), r'expected one shape \(\.\.\., 4\)'),
    ],
    ids=str,
)
def test_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        box_iou_loss(**dict(pred=torch.ones(3, 4), target=torch.ones(3, 4)) | options)


@pytest.mark.slow
def test_reproduces_diou_regression_simulation():
    """Gradient descent on 41,160 boxes, from 120 centres around 7 targets."""
    kinds = 'iou', 'giou', 'diou', 'ciou', 'eiou'
    curves = {kind: simulate_regression(kind, centre_count=120).mean_errors for kind in kinds}
    # At steps 0, 20, 50 and 100 of a float64 run with central differences.
    for kind, expected in dict(
        iou=[3.878, 3.671, 3.533, 3.472],
        giou=[3.878, 2.357, 1.126, 0.345],
        diou=[3.878, 2.968, 1.665, 0.416],
        ciou=[3.878, 2.821, 1.452, 0.286],
        eiou=[3.878, 2.370, 1.164, 0.212],
    ).items():
        assert curves[kind][[0, 20, 50, 100]].tolist() == pytest.approx(expected, abs=0.003)
    errors = {kind: curve[-1] for kind, curve in curves.items()}
    assert errors.pop('iou') > 3.3
    assert max(errors.values()) < 0.05
    assert max(errors['ciou'], errors['eiou']) < errors['diou']
