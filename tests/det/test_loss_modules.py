import pytest
import torch
from torch.testing import assert_close

from tests.det import box_reference
from tests.det.helpers import build_module, make_random_boxes

pytestmark = pytest.mark.usefixtures('torch_backend')
PRED, TARGET = make_random_boxes(20), make_random_boxes(20) + 2


@pytest.mark.parametrize(
    ('cfg', 'options'),
    [
        (dict(type='EfficientIoULoss'), dict(kind='eiou')),
        (dict(type='FocalEIoULoss'), dict(kind='eiou', focal_gamma=0.5)),
        (dict(type='AlphaIoULoss'), dict(kind='iou', power=3)),
        (dict(type='AlphaIoULoss', alpha=2, kind='ciou'), dict(kind='ciou', power=2)),
        (dict(type='BoxIoULoss', kind='mpdiou', image_size=[9, 8]), dict(image_size=(9, 8))),
    ],
)
def test_presets_match_reference(cfg, options):
    options = {'kind': cfg.get('kind'), **options}
    expected = (
        2.5 * box_reference.compute_iou_loss(PRED.double(), TARGET.double(), **options).float()
    )
    loss = build_module(dict(cfg, loss_weight=2.5))
    assert_close(loss(PRED, TARGET), expected.mean())
    assert_close(loss(PRED, TARGET, avg_factor=3, reduction_override='none'), expected)
    assert not loss.state_dict()


def test_wise_iou_updates_mean_before_use_and_only_in_training():
    loss = build_module(dict(type='BoxIoULoss', kind='wiou', momentum=0.5))
    mean = 0.5 + 0.5 * box_reference.compute_iou_loss(PRED, TARGET, 'iou').mean()
    pred = PRED.clone().requires_grad_()
    value = loss(pred, TARGET)
    assert_close(value, box_reference.compute_iou_loss(PRED, TARGET, 'wiou', mean).mean())
    loss(PRED[:0], TARGET[:0])
    loss(PRED * torch.nan, TARGET)
    with torch.no_grad():
        loss(PRED, TARGET)
    loss.eval()(PRED, TARGET)
    assert_close(loss.state_dict(), dict(running_mean=mean))
    value.backward()  # the later calls must not modify its saved tensors


def test_ghm_weights_by_running_counts():
    loss = build_module(dict(type='ClsGHMLoss', momentum=0.75))
    element_loss = torch.tensor(2.0).log()
    assert_close(loss(torch.zeros(8, 1), torch.zeros(8).long()), element_loss)
    assert_close(
        loss(torch.zeros(4, 1), torch.zeros(4).long()), element_loss * 4 / (0.75 * 8 + 0.25 * 4)
    )


@pytest.mark.parametrize('cast_module', [torch.nn.Module.half, torch.nn.Module.bfloat16])
def test_running_statistics_keep_their_precision(cast_module):
    for cfg in dict(type='BoxIoULoss', kind='wiou'), dict(type='BoxCoordLoss', kind='ghm'):
        full, low = (build_module(dict(cfg, momentum=0.001)) for _ in range(2))
        for loss in full, cast_module(low):
            loss(PRED, TARGET)
        assert_close(low.state_dict(), full.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize('kind', ['CrossEntropy', 'Focal', 'Ohem', 'GHM'])
def test_forward_accepts_ignore_index(kind):
    loss, labels = build_module(dict(type=f'Cls{kind}Loss')), torch.arange(20) % 4
    actual = loss(PRED / 50, labels.masked_fill(labels == 1, 255), ignore_index=255)
    assert_close(actual, loss(PRED[labels != 1] / 50, labels[labels != 1]))


@pytest.mark.parametrize(
    ('cfg', 'message'),
    [
        (dict(type='BoxIoULoss', kind='xiou'), "kind='xiou'"),
        (dict(type='BoxIoULoss', reduction='avg'), "reduction='avg'"),
        (dict(type='BoxCoordLoss', kind='l1', momentum=0.5), "for kind='ghm'"),
        (dict(type='ClsFocalLoss', alpha=[0.2, 3]), r'alpha\[1\]=3'),
        (dict(type='ClsCrossEntropyLoss', class_weight=[1, -1]), r'class_weight\[1\]=-1'),
        (dict(type='ClsOhemLoss', num=0), 'num=0'),
        (dict(type='ClsOhemLoss', num=5, min_neg=3), 'min_neg=3 would do nothing'),
        (dict(type='BoxCoordLoss', mu=0.2), 'mu=0.2 would do nothing'),
        (dict(type='BoxCoordLoss', bins=5), 'bins=5 would do nothing'),
        (dict(type='BoxIoULoss', momentum=0.5), 'momentum=0.5 would do nothing'),
        (dict(type='BoxIoULoss', kind='wiou', gamma=1), 'gamma=1 would do nothing'),
        (dict(type='BoxIoULoss', focal_normalize=False), 'False would do nothing'),
        (dict(type='AlphaIoULoss', alpha=2, power=3), 'alpha and power must be equal'),
        (dict(type='ClsGHMLoss', momentum=1), 'momentum=1'),
        (dict(type='ClsGHMLoss', loss_weight=-1), 'loss_weight=-1'),
    ],
)
def test_build_rejects_invalid_options(cfg, message):
    with pytest.raises(ValueError, match=message):
        build_module(cfg)
