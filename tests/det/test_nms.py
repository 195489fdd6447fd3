import pytest
import torch
from mmengine import ConfigDict
from torchvision.ops import box_iou, distance_box_iou

from mmloss_ext.functional import diou_nms
from tests.det import helpers


@pytest.mark.parametrize(('count', 'beta'), [(0, 1), (1, 1), (1300, 1), (300, 0.6)])
def test_matches_greedy_reference(count, beta):
    boxes = helpers.make_random_boxes(count).double()
    scores = torch.rand(count, generator=torch.Generator().manual_seed(0)).double()
    overlap = box_iou(boxes, boxes)
    suppresses = overlap - (overlap - distance_box_iou(boxes, boxes, eps=0)) ** beta > 0.45
    expected = []
    for index in scores.argsort(descending=True).tolist():
        if not suppresses[index, expected].any():
            expected.append(index)
    kept, indices = diou_nms(boxes, scores, 0.45, beta)
    assert indices.tolist() == expected
    assert torch.equal(kept, torch.cat([boxes, scores[:, None]], 1)[expected])
    assert diou_nms(boxes, scores, 0.45, beta, max_num=7)[1].tolist() == expected[:7]
    confident = [index for index in expected if scores[index] > 0.6]
    assert diou_nms(boxes, scores, 0.45, beta, score_threshold=0.6)[1].tolist() == confident


@pytest.mark.parametrize(('kind', 'kept_count'), [('nms', 1), ('diou_nms', 2)])
def test_test_cfg_selects_nms_type(kind, kept_count):
    rois = torch.tensor([[0.0, 0, 0, 100, 100], [0, 32, 0, 132, 100]])  # IoU 0.515, DIoU 0.478
    logits = torch.tensor([[9.0, 0, 0, 0], [8, 0, 0, 0]])
    cfg = ConfigDict(score_thr=0.05, nms=dict(type=kind, iou_threshold=0.5), max_per_img=10)
    predict = helpers.build_roi_head().bbox_head.predict_by_feat
    (result,) = predict([rois], [logits], [torch.zeros(2, 12)], [dict(img_shape=(200, 200))], cfg)
    assert len(result) == kept_count


def test_rejects_invalid_shape_and_threshold():
    with pytest.raises(ValueError, match=r'\(N, 4\)'):
        diou_nms(torch.zeros(3, 5), torch.zeros(3))
    with pytest.raises(ValueError, match='iou_threshold=50'):
        diou_nms(torch.zeros(3, 4), torch.zeros(3), 50)


@pytest.mark.parametrize(('offset', 'kept_count'), [(0, 2), (1, 1)])
def test_offset_includes_last_pixel(offset, kept_count):
    boxes = torch.tensor([[0.0, 0, 3, 3], [1, 1, 2, 2]])  # IoU 1/9, or 4/16 with the offset
    kept, _ = diou_nms(boxes, torch.tensor([0.9, 0.8]), 0.2, offset=offset)
    assert torch.equal(kept[:, :4], boxes[:kept_count])
