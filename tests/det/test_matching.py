import pytest
import torch
from mmdet.models.task_modules import BboxOverlaps2D, HungarianAssigner, MaxIoUAssigner
from mmdet.models.task_modules.assigners.match_cost import IoUCost
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmloss_ext.det import BoxIoUCost, BoxOverlaps
from tests.det.box_reference import compute_iou_loss
from tests.det.helpers import make_random_boxes

FIRST, SECOND = make_random_boxes(37), make_random_boxes(5, seed=1)
KINDS = [
    *(dict(kind=kind) for kind in ('iou', 'giou', 'diou', 'ciou', 'eiou', 'siou', 'wiou')),
    dict(kind='shape', shape_scale=1.5),
    dict(kind='mpdiou', image_size=(128, 128)),
    dict(kind='nwd', constant=20),
    dict(kind='iou', power=2, inner_ratio=1.2),
]


def compute_costs(cost, first=FIRST, second=SECOND):
    return cost(InstanceData(bboxes=first), InstanceData(bboxes=second))


@pytest.mark.parametrize('options', KINDS, ids=str)
def test_pairwise_values_match_reference(options, torch_backend):
    pairs = torch.broadcast_tensors(FIRST[:, None].double(), SECOND.double())
    losses = compute_iou_loss(*pairs, version=1, **options).float()
    assert_close(compute_costs(BoxIoUCost(weight=2, **options)), 2 * (losses - 1))
    assert_close(BoxOverlaps(**options)(FIRST, SECOND), (1 - losses).relu())
    assert_close(BoxOverlaps(targets='first', **options)(SECOND, FIRST).T, (1 - losses).relu())


def test_defaults_match_mmdet(backend_device):
    first, second = FIRST.to(backend_device), SECOND.to(backend_device)
    assert_close(compute_costs(BoxIoUCost(), first, second).cpu(), compute_costs(IoUCost()))
    scored = torch.cat([first, first[:, :1]], 1)
    for arguments in (
        (scored, HorizontalBoxes(second)),
        (first, second, 'iof'),
        (first[:5], second, 'iou', True),
        (first[:0], second),
        (first, second[:0]),
    ):
        assert_close(BoxOverlaps()(*arguments), BboxOverlaps2D()(*arguments))


@pytest.mark.parametrize('options', KINDS, ids=str)
def test_costs_are_finite_for_float16_and_zero_area_boxes(options, torch_backend):
    boxes = torch.cat([300 * FIRST, torch.zeros(1, 4)]).half()
    assert compute_costs(BoxIoUCost(**options), boxes, boxes).isfinite().all()


def test_nwd_assigns_box_without_overlap():
    priors = torch.tensor([[0.0, 0, 4, 4], [6, 0, 10, 4], [60, 60, 64, 64]])
    gt_instances = InstanceData(bboxes=torch.tensor([[10.5, 0, 13, 3]]), labels=torch.tensor([2]))
    with DefaultScope.overwrite_default_scope('mmdet'):
        dense = MaxIoUAssigner(0.6, 0.5, 0.3, iou_calculator=dict(type='BoxOverlaps', kind='nwd'))
        one_to_one = HungarianAssigner(dict(type='BoxIoUCost', kind='nwd'))
    for assigner in dense, one_to_one:
        result = assigner.assign(InstanceData(priors=priors, bboxes=priors), gt_instances)
        assert result.gt_inds.tolist() == [0, 1, 0]


def test_rejects_training_options_and_unknown_mode():
    with pytest.raises(ValueError, match=r'focal_gamma=0\.5.*not for matching'):
        BoxOverlaps(focal_gamma=0.5)
    with pytest.raises(ValueError, match='by kind'):
        BoxOverlaps()(FIRST, SECOND, mode='giou')
