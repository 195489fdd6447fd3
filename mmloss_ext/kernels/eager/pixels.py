"""A formula of each upsampled logit in torch, for the whole batch at once."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from ..constants import get_constant
from ..expr import create_input, sort_topologically
from ..layout import PixelInputs
from ..program import Program
from .formula import interpret_program
from .resize import backpropagate_upsample, upsample_logits


@cache
def _uses_input(program: Program, index: int) -> bool:
    return create_input(index) in set(sort_topologically(program.outputs))


def _compute_terms(
    program: Program, pixels: PixelInputs, maps: Sequence[Tensor], table: Tensor
) -> Tensor:
    logits, classes, align_corners = pixels
    shape = *logits.shape[:2], *classes.shape[1:]
    scores = logits[:1, :1, :1, :1]  # a placeholder that determines the result dtype
    is_target: Tensor | float = 0.0
    if _uses_input(program, 0):
        scores = upsample_logits(logits, classes.shape[1:], align_corners)
    if _uses_input(program, 1):
        class_ids = torch.arange(shape[1], device=classes.device)
        is_target = classes[:, None] == class_ids[:, None, None]
    rows = table[..., None, None].unbind(1)
    inputs = [scores, is_target, *(values[:, None] for values in maps), *rows]
    return interpret_program(program, inputs, shape, first_writable=1)[0]


def sum_over_classes(
    program: Program,
    logits: Tensor,
    classes: Tensor,
    align_corners: bool,
    maps: Sequence[Tensor],
    table: Tensor,
) -> Tensor:
    terms = _compute_terms(program, (logits, classes, align_corners), maps, table)
    sums = terms.sum(1) if terms.shape[1] > 1 else terms[:, 0]
    return torch.where(classes >= 0, sums, get_constant(0, sums.dtype, sums.device))


def sum_onto_source(
    program: Program,
    logits: Tensor,
    classes: Tensor,
    align_corners: bool,
    maps: Sequence[Tensor],
    table: Tensor,
    gate_count: int,
) -> Tensor:
    """Reduce the terms by the transpose of the upsampling, to the shape of `logits`.

    If `gate_count` is not 0, a pixel is skipped where the first `gate_count` of `maps` are all 0.
    """
    terms = _compute_terms(program, (logits, classes, align_corners), maps, table)
    active = classes >= 0
    if gate_count:
        gate = maps[0] if gate_count == 1 else torch.stack([*maps[:gate_count]]).any(0)
        active.logical_and_(gate)
    terms = torch.where(active[:, None], terms, get_constant(0, terms.dtype, terms.device))
    return backpropagate_upsample(terms, logits.shape, align_corners)
