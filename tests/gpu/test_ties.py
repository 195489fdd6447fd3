"""Selections that depend on exact equality."""

import pytest
import torch

from mmloss_ext import functional, nn, ops
from mmloss_ext.kernels import expr
from tests.gpu import references
from tests.gpu.helpers import DEVICE, assert_matches_reference, make_pixel_inputs


def test_ohem_keeps_the_first_of_equal_scores():
    logits = torch.zeros(2, 3, 128, 256, device=DEVICE)
    labels = torch.zeros(2, 1024, 2048, dtype=torch.long, device=DEVICE)
    kept_count = 3_000_001
    mask = functional.hard_pixel_mask(
        logits, labels, thresh=None, min_kept=kept_count, min_kept_per='batch'
    ).flatten()
    assert mask.sum() == mask[:kept_count].sum() == kept_count


def test_ohem_keeps_the_top_k():
    logits, labels = make_pixel_inputs()
    sorted_nll = references.compute_pixel_nll(logits.double(), labels).sort(descending=True).values
    kept_count = 3001 + int(sorted_nll[3000:3200].diff().argmin())  # the largest score difference
    assert_matches_reference(
        nn.OhemCELoss(thresh=None, min_kept=kept_count, min_kept_per='batch'),
        lambda x, y: references.compute_pixel_nll(x, y).topk(kept_count).values.mean(),
        logits,
        labels,
    )


def test_division_and_square_root_are_correctly_rounded(backend_device):
    """For these two operations, rounding the float64 result gives the nearest float32."""
    a, b = 0.1 + 100 * torch.rand(2, 5000, generator=torch.Generator().manual_seed(0))
    quotient = ops.map_formula(expr.Expr.__truediv__, a.to(backend_device), b.to(backend_device))
    assert torch.equal(quotient.cpu(), (a.double() / b.double()).float())
    if ops.get_backend(quotient).IS_FUSED:  # torch's vectorized CPU square root is approximate
        root = ops.map_formula(expr.sqrt, a.to(backend_device))
        assert torch.equal(root.cpu(), a.double().sqrt().float())


def run_fused_and_stock_assigners(priors, boxes, **options):
    """The `gt_inds` of the fused MaxIoU assigner and of mmdet's."""
    task_modules = pytest.importorskip('mmdet.models.task_modules')
    from mmengine.structures import InstanceData

    from mmloss_ext.det import FusedMaxIoUAssigner

    labels = boxes.new_zeros(len(boxes), dtype=torch.long)
    instances = InstanceData(priors=priors), InstanceData(bboxes=boxes, labels=labels)
    classes = FusedMaxIoUAssigner, task_modules.MaxIoUAssigner
    return [cls(**options).assign(*instances).gt_inds for cls in classes]


def test_iou_of_exactly_the_threshold_is_positive(backend_device):
    """Each prior is the left half of a box."""
    index = torch.arange(200.0, device=backend_device)
    boxes = torch.stack([0 * index, 400 * index, 2 * (20 + index), 400 * index + 37], 1)
    priors = boxes * boxes.new_tensor([1, 1, 0.5, 1])
    options = dict(pos_iou_thr=0.5, neg_iou_thr=0.5, match_low_quality=False)
    actual, expected = run_fused_and_stock_assigners(priors, boxes, **options)
    assert actual.tolist() == expected.tolist() == list(range(1, 201))


@pytest.mark.parametrize('decimals', [0, 3])
def test_anchors_of_equal_iou_are_assigned_as_by_mmdet(decimals, backend_device):
    """All anchors that contain a small box tie, up to the rounding of their areas."""
    task_modules = pytest.importorskip('mmdet.models.task_modules')
    anchors = task_modules.AnchorGenerator(scales=[8], ratios=[0.5, 1, 2], strides=[8])
    (priors,) = anchors.grid_priors([(24, 24)], device=backend_device)
    corner, size = torch.rand(2, 20, 2, generator=torch.Generator().manual_seed(0))
    boxes = torch.cat([120 * corner, 120 * corner + 10 + 60 * size], 1).round(decimals=decimals)
    options = dict(pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.01)
    actual, expected = run_fused_and_stock_assigners(priors, boxes.to(backend_device), **options)
    assert torch.equal(actual, expected) and (expected > 0).sum() > 2 * len(boxes)
