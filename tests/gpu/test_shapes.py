"""Resize factors, strides and sizes at the limits of a launch grid."""

import pytest
import torch
import torch.nn.functional as F

from mmloss_ext import nn
from tests.gpu.helpers import (
    DEVICE,
    assert_loss_matches,
    assert_matches_reference,
    make_box_inputs,
    make_classification_inputs,
    make_pixel_inputs,
)


@pytest.mark.parametrize('align_corners', [False, True])
@pytest.mark.parametrize(
    ('shape', 'label_size'),
    [
        pytest.param((2, 19, 16, 17), (512, 544), id='32x'),
        pytest.param((2, 5, 1, 1), (256, 256), id='256x'),
        pytest.param((2, 19, 100, 130), (110, 143), id='1.1x'),
    ],
)
def test_supports_upsampling(shape, label_size, align_corners):
    inputs = make_pixel_inputs(shape, label_size, align_corners=align_corners)
    assert_loss_matches('cross_entropy', *inputs, align_corners=align_corners)


@pytest.mark.parametrize('loss_name', ['cross_entropy', 'dice'])
class TestPixelLoss:
    @pytest.mark.parametrize('label_size', [(13, 9), (1, 1), (200, 31), (100, 260)], ids=str)
    def test_supports_downsampling_and_mixed_resizing(self, loss_name, label_size):
        assert_loss_matches(loss_name, *make_pixel_inputs((3, 7, 100, 130), label_size))

    @pytest.mark.parametrize('label_size', [(97, 129), (30, 40), (25, 33)], ids=str)
    def test_supports_strided_inputs(self, loss_name, label_size):
        logits, labels = make_pixel_inputs(label_size=label_size)
        sliced = torch.full((4, 22, 52, 40), torch.nan, device=DEVICE)[::2, 1:20, 1:51:2, 3:36]
        channels_last = logits.contiguous(memory_format=torch.channels_last)
        assert_loss_matches(loss_name, channels_last, labels.to(torch.uint8))
        assert_loss_matches(loss_name, sliced.copy_(logits), labels)
        assert_loss_matches(loss_name, logits.mT.contiguous().mT, labels.mT.contiguous().mT)

    @pytest.mark.slow
    @pytest.mark.parametrize('source_size', [(2, 2), (3, 4), (4, 5)], ids=str)
    def test_supports_more_than_65535_images(self, loss_name, source_size):
        assert_loss_matches(loss_name, *make_pixel_inputs((70000, 3, *source_size), (4, 5)))

    @pytest.mark.parametrize('label_size', [(33, 41), (9, 11)], ids=str)
    def test_supports_1203_classes(self, loss_name, label_size):
        inputs = make_pixel_inputs((2, 1203, 9, 11), label_size, ignore_index=-100)
        assert_loss_matches(loss_name, *inputs, ignore_index=-100)


def test_supports_strided_detection_inputs():
    pred, labels = make_classification_inputs()
    sliced = torch.full((10000, 85), torch.nan, device=DEVICE)[::2, 5:].copy_(pred)
    assert_loss_matches('sigmoid_focal', sliced, labels.repeat_interleave(2)[::2])
    assert_loss_matches('sigmoid_focal', pred.T.contiguous().T, labels)
    pred, target = make_box_inputs()
    sliced = torch.full((5000, 7), torch.nan, device=DEVICE)[:, 1:5].copy_(pred)
    assert_loss_matches('giou', sliced, target.T.contiguous().T)


@pytest.mark.slow
@pytest.mark.parametrize(('row_count', 'class_count'), [(600_000, 8), (1000, 1203)])
def test_classification_supports_many_rows_or_classes(row_count, class_count):
    pred, labels = make_classification_inputs(row_count, class_count)
    assert_loss_matches('sigmoid_focal', pred, labels)
    labels = labels.clamp(max=class_count - 1)
    assert_matches_reference(nn.ClsCrossEntropyLoss(), F.cross_entropy, pred, labels)


@pytest.mark.slow
def test_supports_one_million_boxes():
    assert_loss_matches('giou', *make_box_inputs(1_100_000))
