"""The distance transform against SciPy's."""

import pytest
import torch
from scipy.ndimage import distance_transform_edt
from torch.testing import assert_close

from mmloss_ext.functional import distance_transform


@pytest.mark.parametrize(
    ('size', 'spacing'),
    [((37, 53), (1, 1)), ((1, 40), (2, 0.3)), ((40, 1), (2, 0.3)), ((7, 18, 11), (3.1, 0.7, 1))],
)
def test_distance_transform_matches_scipy(size, spacing, backend_device):
    noise = torch.rand(4, *size, generator=torch.Generator().manual_seed(0))
    masks = torch.stack(
        [x > fraction for x, fraction in zip(noise, (0, 0.01, 0.3, 0.97), strict=True)]
    )
    masks.view(4, -1)[:, 3] = False
    expected = [torch.from_numpy(distance_transform_edt(x, spacing)) for x in masks.numpy()]
    actual = distance_transform(masks.to(backend_device), spacing).cpu()
    assert_close(actual.double(), torch.stack(expected), rtol=1e-6, atol=0)
    assert distance_transform(torch.ones(size, device=backend_device), spacing).isinf().all()
