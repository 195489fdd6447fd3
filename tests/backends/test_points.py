"""Point sampling against torch."""

import pytest
import torch
from torch.nn.functional import grid_sample
from torch.testing import assert_close

from mmloss_ext.ops.points import find_largest, order_points, sample_points, select_rows


@pytest.mark.parametrize('shape', [(3, 6, 5, 7), (1, 8, 2, 2), (2, 1, 1, 4), (3, 45, 9, 4)])
def test_sample_points_equals_grid_sample(shape, backend_device, monkeypatch):
    monkeypatch.setattr(torch, 'get_num_threads', lambda: 2)  # the last shape splits a row
    maps = torch.randn(shape, device=backend_device)
    points = torch.empty(shape[0], 2000, 2, device=backend_device).uniform_(-1, 1)
    points[:, :4] = points.new_tensor([[-1, -1], [1, 1], [-1, 1], [0, 0]])
    expected = grid_sample(maps, points[:, None], align_corners=False)[:, :, 0]
    assert_close(sample_points(maps, points), expected)


def test_order_points_permutes_each_row(backend_device):
    points = torch.empty(2, 50, 2, device=backend_device).uniform_(-1, 1)
    for row, ordered_row in zip(points.tolist(), order_points(points).tolist(), strict=True):
        assert sorted(ordered_row) == sorted(row)


@pytest.mark.parametrize('count', [0, 1, 40, 300])
def test_find_largest_selects_as_topk(count, backend_device):
    values = torch.randn(4, 300, device=backend_device)
    values[1], values[2], values[3, 7] = 0, values[2].round(), torch.nan
    expected = values.topk(count, sorted=False).indices
    assert_close(find_largest(values, count).sort().values, expected.sort().values)


def test_select_rows_equals_indexing():
    values, rows = torch.randn(5, 2, 3, requires_grad=True), torch.tensor([3, 0])
    results = [
        (x, torch.autograd.grad(x.square().sum(), values))
        for x in (select_rows(values, rows), values[rows])
    ]
    assert_close(*results)
