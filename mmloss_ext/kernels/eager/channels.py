"""Formulas of `(N, C, P)` tensors as torch operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..layout import get_channel_shape
from ..program import Program
from .formula import interpret_program


def evaluate_channels(
    program: Program, inputs: Sequence[Tensor | float], sum_count: int, sum_channels: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Evaluate `program` on inputs that broadcast to `(N, C, P)`.

    Returns the first `sum_count` outputs summed over the pixels, as `(N, C, sum_count)`, and the
    other outputs stacked. `sum_channels` sums the latter over the channels. An empty result is
    None.
    """
    is_copied = sum_channels or len(program.outputs) > sum_count + 1
    first_writable = len(program.outputs) if is_copied else sum_count
    outputs = interpret_program(program, inputs, get_channel_shape(inputs), first_writable)
    sums = [output.sum(2) for output in outputs[:sum_count]]
    planes = [x.sum(1, keepdim=True) if sum_channels else x for x in outputs[sum_count:]]
    return _stack_outputs(sums, 2), _stack_outputs(planes, 0)


def _stack_outputs(outputs: list[Tensor], dim: int) -> Tensor | None:
    if len(outputs) > 1:
        return torch.stack(outputs, dim)
    return outputs[0].unsqueeze(dim) if outputs else None
