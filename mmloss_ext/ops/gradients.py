"""Support for custom backward passes, which autograd cannot differentiate again."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]
Backward = Callable[..., Gradients]


class Context(torch.autograd.function.FunctionCtx):
    """The static type of the `ctx` argument of an autograd function."""

    saved_tensors: Sequence[Tensor]


class _TerminalGradient(torch.autograd.Function):
    """Attaches a gradient to the graph of `sources`, and raises if it is differentiated."""

    @staticmethod
    def forward(ctx: Context, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> NoReturn:
        raise RuntimeError(
            'Double backward is not supported: the fused losses of mmloss_ext have no second '
            'derivatives. Use a plain torch loss for this term. For a stock mmseg or mmdet loss, '
            'set default_hooks.fused_loss.enabled=False, or do not call mmloss_ext.accelerate.'
        )


def run_first_order(backward: Backward, ctx: Context, *upstream: Tensor | None) -> Gradients:
    """Call `backward(ctx, saved_tensors, *upstream)`, so that a second derivative raises.

    torch's `once_differentiable` raises only if the upstream gradient requires a gradient itself,
    and otherwise treats the result as a constant. The saved tensors must include the
    differentiable inputs.
    """
    saved = ctx.saved_tensors
    if not torch.is_grad_enabled():
        return backward(ctx, saved, *upstream)
    with torch.no_grad():
        gradients = backward(ctx, saved, *upstream)
    sources = [x for x in (*saved, *upstream) if x is not None and x.requires_grad]
    return tuple(x if x is None else _TerminalGradient.apply(x, *sources) for x in gradients)


def forbid_double_backward(backward: Backward) -> Backward:
    """Decorate the `backward` of an autograd function with `run_first_order`.

    Dynamo is disabled in it, because a compiled training step includes the call of `backward()`.
    """

    @torch.compiler.disable
    def run_backward(ctx: Context, *upstream: Tensor | None) -> Gradients:
        return run_first_order(backward, ctx, *upstream)

    return run_backward


class SumWithGradient(torch.autograd.Function):
    """An eager sum whose forward launch also computes the gradient of its one variable `operand`.

    `compute` returns the sum and that gradient.
    """

    @staticmethod
    def forward(ctx: Context, operand: Tensor, compute: Callable[[], Sequence[Tensor]]) -> Tensor:
        total, gradient = compute()
        ctx.save_for_backward(gradient, operand)
        return total

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Context, saved: Sequence[Tensor], upstream: Tensor) -> Gradients:
        return saved[0] * upstream, None
