import pytest
import torch
from mmcv.ops import RoIAlign

from mmloss_ext.det.roi_align import ScoringRoIAlign


@pytest.mark.parametrize('aligned', [True, False])
@pytest.mark.parametrize('sampling_ratio', [0, 1, 3])
@pytest.mark.parametrize('size', [(23, 31), (1, 1), (2, 40)])
def test_matches_mmcv_float64(aligned, sampling_ratio, size):
    torch.manual_seed(0)
    layer = RoIAlign((7, 5), 0.25, sampling_ratio, aligned=aligned)
    feature = torch.randn(1, 6, *size)
    corner = 160 * torch.rand(200, 2) - 30  # some start outside the map, on either side
    extent = 200 * torch.rand(200, 2) ** 3
    extent[:10, 0] = extent[5:15, 1] = 0
    rois = torch.cat([torch.zeros(200, 1), corner, corner + extent], 1)
    expected = layer(feature.double(), rois.double()).float()
    torch.testing.assert_close(ScoringRoIAlign(layer)(feature, rois), expected, atol=5e-5, rtol=0)


def test_handles_no_rois_and_zero_area_rois():
    layer = ScoringRoIAlign(RoIAlign(3))
    feature = torch.ones(1, 2, 8, 8)
    assert layer(feature, torch.zeros(0, 5)).shape == (0, 2, 3, 3)
    assert torch.equal(layer(feature, torch.zeros(1, 5)), torch.zeros(1, 2, 3, 3))
