"""The box regression simulation of the DIoU paper (Zheng et al. 2020), with exact gradients."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional import box_iou_loss

# The other kinds couple the cases through batch statistics, or have a scale in pixels.
KINDS = ('iou', 'giou', 'diou', 'ciou', 'eiou', 'siou', 'shape')
CENTRE_COUNT = 5000
RADIUS = 3
ASPECT_RATIOS = (1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4)
AREAS = (0.5, 0.67, 0.75, 1, 1.33, 1.5, 2)
CASES_PER_CENTRE = len(AREAS) * len(ASPECT_RATIOS) ** 2
LEARNING_RATES = (0.1,) * 160 + (0.01,) * 20 + (0.001,) * 20
_CENTRES_PER_CHUNK = 125  # the boxes of a chunk fit in the CPU cache


class SimulationResult(NamedTuple):
    """An error is |dx| + |dy| + |dw| + |dh|, averaged over the cases of one centre."""

    centres: Tensor  # (centres, 2): initial box centres, relative to the target centre
    errors: Tensor  # (steps + 1, centres): before the first step and after each step

    @property
    def mean_errors(self) -> Tensor:
        return self.errors.mean(1)


def _generate_centres(count: int) -> Tensor:
    """Fill the disc uniformly with a golden-angle spiral, which needs no seed."""
    index = torch.arange(count, dtype=torch.float64)
    radius = RADIUS * ((index + 0.5) / count).sqrt()
    return torch.view_as_real(torch.polar(radius, index * math.pi * (3 - 5**0.5))).float()


def _generate_cases(centres: Tensor) -> tuple[Tensor, Tensor]:
    """Return every initial box and its target of area 1, as (x, y, w, h), grouped by centre."""
    ratios, areas = torch.tensor(ASPECT_RATIOS), torch.tensor(AREAS)
    shapes = torch.stack([ratios, 1 / ratios], 1).sqrt()
    indices = (torch.arange(len(values)) for values in (centres, areas, shapes, shapes))
    centre, area, shape, target_shape = torch.cartesian_prod(*indices).unbind(1)
    boxes = torch.cat([centres[centre], areas[area, None].sqrt() * shapes[shape]], 1)
    return boxes, torch.cat([torch.zeros(len(boxes), 2), shapes[target_shape]], 1)


@torch.enable_grad()
def _run_gradient_descent(kind: Any, centres: Tensor) -> Tensor:
    boxes, targets = _generate_cases(centres)
    to_corners = torch.tensor([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    target_corners = targets @ to_corners

    def compute_errors() -> Tensor:
        return (boxes - targets).abs_().view(len(centres), -1).sum(1) / CASES_PER_CENTRE

    history = [compute_errors()]
    for rate in LEARNING_RATES:
        corners = boxes @ to_corners
        scale = 1 + box_iou_loss(corners, target_corners, kind='iou', reduction='none')  # 2 - IoU
        loss = box_iou_loss(corners.requires_grad_(), target_corners, kind=kind, reduction='none')
        boxes.addmm_(torch.autograd.grad(loss, corners, scale)[0], to_corners.T, alpha=-rate)
        history.append(compute_errors())
    return torch.stack(history)


def simulate_regression(
    kind: str, centre_count: int, track: Callable[[tuple], Iterable[Tensor]] = iter
) -> SimulationResult:
    """Regress 343 boxes from each centre to their targets. `track` can report the progress."""
    centres = _generate_centres(centre_count)
    chunks = track(centres.split(_CENTRES_PER_CHUNK))
    return SimulationResult(centres, torch.cat([_run_gradient_descent(kind, x) for x in chunks], 1))
