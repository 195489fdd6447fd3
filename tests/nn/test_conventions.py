"""Errors for a caller who follows the conventions of torch or torchvision."""

import pytest
import torch

from mmloss_ext import functional, nn


def make_rois(class_count, background, positive, positive_count=40):
    pred = torch.randn(512, class_count, generator=torch.Generator().manual_seed(0))
    labels = torch.full((512,), background)
    labels[:positive_count] = positive
    return pred, labels


def count_kept(loss, pred, labels):
    return loss(pred, labels, reduction_override='none').count_nonzero()


@pytest.mark.parametrize(('class_count', 'positive_count'), [(2, 40), (21, 40), (21, 128)])
def test_ohem_rejects_background_at_label_0(class_count, positive_count):
    pred, labels = make_rois(class_count, 0, 1, positive_count)
    for loss in nn.ClsOhemLoss(), functional.cls_ohem_loss:
        with pytest.raises(ValueError, match=f'^{512 - positive_count} labels.*Set background=0'):
            loss(pred, labels)
    assert count_kept(nn.ClsOhemLoss(background=0), pred, labels) == 4 * positive_count


def test_ohem_accepts_background_at_highest_label():
    loss = nn.ClsOhemLoss()
    assert count_kept(loss, *make_rois(2, 1, 0)) == 160
    for positive_count in 256, 512:
        assert count_kept(loss, *make_rois(2, 1, 0, positive_count)) == 512
    pred, labels = make_rois(2, 1, 0, 500)
    assert count_kept(loss, pred[-100:], labels[-100:]) == 100
    assert count_kept(nn.ClsOhemLoss(background=1), pred, labels) == 512


def test_ohem_for_mmdet_accepts_mostly_label_zero():
    det = pytest.importorskip('mmloss_ext.det')
    assert count_kept(det.ClsOhemLoss(), *make_rois(2, 1, 0, 500)) == 512


@pytest.mark.parametrize(
    ('cls', 'name', 'hint'),
    [
        (nn.OhemCELoss, 'weight', 'Use class_weight'),
        (nn.ClsCrossEntropyLoss, 'pos_weight', 'Use class_weight'),
        (nn.ClsFocalLoss, 'weight', 'alpha'),
        (nn.BoxIoULoss, 'weight', 'loss_weight'),
    ],
)
def test_names_option_that_replaces_weight(cls, name, hint):
    with pytest.raises(TypeError, match=hint) as error:
        cls(**{name: torch.ones(3)})
    assert '_delete_' not in str(error.value)
