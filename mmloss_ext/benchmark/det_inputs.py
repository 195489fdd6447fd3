"""Inputs for the detection benchmarks."""

import torch
from torch import Tensor

IMAGE_SIZE = (608, 1024)
Inputs = tuple[Tensor, Tensor, Tensor]  # prediction, target and weight


def make_random_boxes(count: int, min_size: float = 16, image_size: tuple = IMAGE_SIZE) -> Tensor:
    """Boxes inside the image, with a log-uniform size from `min_size` to 400."""
    scale = min_size * (400 / min_size) ** torch.rand(count, 1)
    size = scale * (0.7 + 0.6 * torch.rand(count, 2))
    corner = torch.rand(count, 2) * (torch.tensor(image_size[::-1]) - size)
    return torch.cat([corner, corner + size], 1)


def jitter_boxes(boxes: Tensor, fraction: float) -> Tensor:
    size = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    return boxes + fraction * size * (2 * torch.rand_like(boxes) - 1)


def make_anchor_inputs(device: torch.device, rows: int, classes: int) -> Inputs:
    """Logits, labels and weights as in a dense head: one anchor in a thousand is foreground."""
    torch.manual_seed(0)
    logits = (1.5 * torch.randn(rows, classes, device=device) - 4.6).requires_grad_()
    labels = torch.full((rows,), classes, device=device)
    labels[::1000] = torch.randint_like(labels[::1000], classes)
    return logits, labels, torch.ones(rows, device=device)


def make_roi_inputs(device: torch.device, rows: int, classes: int) -> Inputs:
    """Under a softmax, the background has a column."""
    logits, labels, weight = make_anchor_inputs(device, rows, classes)
    return logits, labels.clamp(max=classes - 1), weight


def make_quality_inputs(device: torch.device, rows: int) -> tuple:
    logits, labels, weight = make_anchor_inputs(device, rows, 10)
    return logits, (labels, torch.rand_like(weight) * (labels < 10)), weight


def make_distance_inputs(device: torch.device, rows: int) -> Inputs:
    logits, _, weight = make_anchor_inputs(device, rows, 17)
    return logits, 15.9 * torch.rand_like(weight), weight


def make_mask_inputs(device: torch.device, rows: int) -> tuple[Tensor, Tensor]:
    """Masks of 28 x 28 pixels, each of which accounts for 28 of `rows`."""
    logits = make_anchor_inputs(device, rows // 28, 28 * 28)[0]
    return logits, torch.rand_like(logits).round()


def make_box_pairs(device: torch.device, rows: int, weighted: int | None = None) -> Inputs:
    """`weighted` of the rows, or all for None, have the weight 1, and the others 0."""
    torch.manual_seed(0)
    target = make_random_boxes(rows).to(device)
    weight = torch.zeros_like(target)
    weight[torch.randperm(rows)[:weighted]] = 1
    return jitter_boxes(target, 0.2).requires_grad_(), target, weight
