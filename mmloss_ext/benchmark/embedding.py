"""Embedding cases: batch-hard triplet and AM-softmax."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from ..functional import am_softmax_loss, batch_hard_triplet_loss
from .det_torch import make_stock_steps
from .measure import FUSED, Step, make_backward_step, make_case


def _build_triplet_steps(device: torch.device, rows: int, dims: int) -> dict[str, Step]:
    torch.manual_seed(0)
    embeddings = torch.randn(rows, dims, device=device, requires_grad=True)
    inputs = embeddings, torch.arange(rows, device=device) // 4
    fused = make_backward_step(batch_hard_triplet_loss, *inputs)
    return {FUSED: fused, **make_stock_steps('TripletLoss', *inputs)}


def _compute_torch_am_softmax(
    embeddings: Tensor, labels: Tensor, centres: Tensor, sample_rate: float
) -> Tensor:
    if sample_rate < 1:
        priority = torch.rand(len(centres), device=centres.device).index_fill_(0, labels, 2)
        sampled = priority.topk(int(sample_rate * len(centres))).indices.sort().values
        centres, labels = centres[sampled], torch.searchsorted(sampled, labels)
    cosines = normalize(embeddings) @ normalize(centres).T
    cosines[torch.arange(len(labels), device=labels.device), labels] -= 0.35
    return cross_entropy(30 * cosines, labels)


def _build_am_softmax_steps(
    device: torch.device, rows: int, dims: int, classes: int, rate: float
) -> dict[str, Step]:
    torch.manual_seed(0)
    embeddings = torch.randn(rows, dims, device=device, requires_grad=True)
    centres = torch.randn(classes, dims, device=device, requires_grad=True)
    labels = torch.randint(classes, (rows,), device=device)

    def make_step(loss: Callable[..., Tensor]) -> Step:
        return lambda: torch.autograd.grad(
            loss(embeddings, labels, centres, sample_rate=rate), (embeddings, centres)
        )

    return {FUSED: make_step(am_softmax_loss), 'plain torch': make_step(_compute_torch_am_softmax)}


_AM_SOFTMAX_NAME = 'am-softmax, {rows} x {dims}, {classes} classes, rate {rate}'
CASES = [
    make_case('triplet, {rows} x {dims}', _build_triplet_steps, rows=rows, dims=dims)
    for rows, dims in ((32, 128), (64, 2048), (1024, 512))
]
CASES += [
    make_case(_AM_SOFTMAX_NAME, _build_am_softmax_steps, rows=rows, dims=dims, classes=c, rate=rate)
    for rows, dims, c, rate in (
        (32, 128, 380, 1),
        (256, 512, 10_000, 1),
        (128, 512, 100_000, 1),
        (128, 512, 100_000, 0.1),
    )
]
