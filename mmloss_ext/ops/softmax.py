"""The softmax of classification logits. A NaN in an ignored row does not propagate."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import eager, expr
from ..kernels.eager.plan import threshold_to_zero
from ..kernels.expr import Expr
from .backend import get_backend
from .formula import Columns
from .gradients import Context
from .primitive import Floats, Primitive, Tensors, TensorSpec, get_result_dtype, is_tracing


def compute_row_normalizers(logits: Tensor) -> Columns:
    """Compute the `normalizers` of `compute_cross_entropy_term` for `(N, C)` logits, detached."""
    return Columns(*_RowNormalizers()(logits.detach()))


@dataclass
class _RowNormalizers(Primitive, name='row_normalizers'):
    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        backend = get_backend(*tensors) if tensors[0].numel() else eager
        logits = backend.cast_to_supported_dtype(*tensors).contiguous()
        return [backend.compute_row_normalizers(logits)]

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        return [TensorSpec((tensors[0].shape[0], 1, 2), get_result_dtype(*tensors))]


def compute_cross_entropy_term(logit: Expr, normalizers: tuple[Expr, Expr], target: Expr) -> Expr:
    """Compute one class's term of the cross-entropy of a row whose targets sum to 1.

    `normalizers` holds the row's maximum logit and the log-sum-exp of the shifted logits. They are
    subtracted separately, so that a small loss stays accurate for large logits. They are detached,
    and the last summand restores the gradient through them, which is p.
    """
    log_p = (logit - normalizers[0]) - normalizers[1]
    return expr.where(target <= 0, 0, -target * log_p) + expr.keep_gradient_only(expr.exp(log_p))


def compute_masked_log_softmax(logits: Tensor, mask: Tensor) -> Tensor:
    """Compute the log-softmax along dimension 1, which `mask` lacks, and 0 where `mask` is 0."""
    return _MaskedLogSoftmax.apply(logits, mask.unsqueeze(1).to(logits.dtype))


class _MaskedLogSoftmax(torch.autograd.Function):
    """A masked row must have upstream gradient 0. Its result is finite, so its gradient is 0."""

    @staticmethod
    def forward(ctx: Context, logits: Tensor, mask: Tensor) -> Tensor:
        result = logits.log_softmax(1)
        result = threshold_to_zero(result, mask, 0, out=None if is_tracing() else result)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor, None]:
        (result,) = ctx.saved_tensors
        return torch._log_softmax_backward_data(upstream, result, 1, result.dtype), None
