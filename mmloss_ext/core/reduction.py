"""`weight`, `reduction` and `avg_factor`, as detection heads pass them."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import expr
from ..kernels.expr import Expr
from ..ops import get_backend, is_tracing
from ..ops.formula import Columns, Formula, Operand, map_formula, sum_formula
from .ghm import CountSmoother, compute_ghm_weights

Divisor = float | Tensor
Count = Divisor | Callable[[], Divisor]  # lazy if it costs a launch and may be unused

_MIN_DIVISOR = 1e-30  # the gradient of a division by less could overflow
_UNREDUCED_KINDS = 'none', 'terms'


def align_weight(weight: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    """Reshape `weight` to broadcast to `shape`. It may be flat, or lack trailing dimensions."""
    if weight is None or weight.shape == shape:
        return weight
    if weight.ndim == 1 and weight.numel() == math.prod(shape):
        return weight.reshape(shape)
    if weight.shape == shape[:-1]:
        return weight.unsqueeze(-1)
    pairs = zip(weight.shape, shape, strict=False)
    if weight.ndim > len(shape) or any(size not in (1, expected) for size, expected in pairs):
        raise ValueError(
            f'weight has shape {tuple(weight.shape)}, but the losses have shape {tuple(shape)}. '
            'Pass one weight per element or per row.'
        )
    return weight.reshape(*weight.shape, *[1] * (len(shape) - weight.ndim))


def _to_scalar(divisor: Tensor) -> Tensor:
    return divisor.reshape(()) if divisor.ndim else divisor


def _replace_zero_divisor(divisor: Divisor) -> Divisor:
    if isinstance(divisor, Tensor):
        return _to_scalar(torch.threshold(divisor, _MIN_DIVISOR, 1))
    return 1 if divisor <= _MIN_DIVISOR else divisor


def divide_sum(total: Tensor, divisor: Divisor, factor: float | Tensor = 1) -> Tensor:
    """Compute `factor * total / divisor`. A divisor of 0 is replaced by 1: an empty mean is 0."""
    if isinstance(factor, Tensor):
        return divide_sum(total, divisor) * factor.to(total.dtype)
    divisor = _replace_zero_divisor(divisor)
    if factor == 0:
        return total * 0
    divisor = divisor if factor == 1 else divisor / factor  # one autograd node, not two
    return total if not isinstance(divisor, Tensor) and divisor == 1 else total / divisor


@cache
def _create_scaled_formula(formula: Formula, has_divisor: bool, epsilon: float = 0) -> Formula:
    """The new formula takes a factor and, if `has_divisor`, a divisor before the operands."""

    def compute_scaled(factor: Expr, *operands: Expr, **constants: object) -> Expr:
        if has_divisor:
            divisor = operands[0] + epsilon if epsilon else operands[0]
            factor = factor / expr.where(divisor <= _MIN_DIVISOR, 1, divisor)
            operands = operands[1:]
        return expr.scale_masked(formula(*operands, **constants), factor)

    return compute_scaled


def divide_formula_sum(
    formula: Formula, *operands: Operand, divisor: Divisor, factor: float = 1, **kwargs: Any
) -> Tensor:
    """Compute `divide_sum` of `sum_formula`. The first operand is a tensor."""
    return Reduction('mean', divisor, factor).reduce_formula(formula, *operands, count=1, **kwargs)


class Reduction(NamedTuple):
    """The reduction of one call's element-wise losses, and a `factor` for the result.

    Besides a loss's own reductions, `kind` can be 'terms': like 'none', but a loss that would sum
    its terms over the classes leaves that sum to the caller.
    """

    kind: str = 'mean'
    avg_factor: Divisor | None = None
    factor: float = 1
    epsilon: float = 0  # added to `avg_factor`

    def get_divisor(self, count: Count) -> Divisor:
        """Return 1 for a sum. For a mean, return `avg_factor`, or `count` if that is None."""
        if self.kind == 'sum':
            return 1.0
        if self.avg_factor is not None:
            return self.avg_factor + self.epsilon if self.epsilon else self.avg_factor
        return count() if callable(count) else count

    def reduce_losses(self, losses: Tensor, count: Count) -> Tensor:
        if self.kind in _UNREDUCED_KINDS:
            return divide_sum(losses, 1, self.factor)
        return divide_sum(losses.sum(), self.get_divisor(count), self.factor)

    def reduce_formula(
        self, formula: Formula, *operands: Operand, count: Count, **kwargs: Any
    ) -> Tensor:
        """Reduce `map_formula`. A sum or a mean does not materialize the element-wise losses.

        An eager fused kernel includes the division and the factor, because one more launch or
        autograd node can take as long as the kernel. During tracing, the compiler fuses them.
        """
        first: Any = operands[0].tensor if isinstance(operands[0], Columns) else operands[0]
        is_fused = not is_tracing() and (backend := get_backend(first)).IS_FUSED
        if self.kind in _UNREDUCED_KINDS:
            if is_fused and self.factor != 1:
                formula = _create_scaled_formula(formula, False)
                return map_formula(formula, self.factor, *operands, **kwargs)
            return self.reduce_losses(map_formula(formula, *operands, **kwargs), count)
        if self.avg_factor is None:
            divisor, epsilon = self.get_divisor(count), 0.0
        else:
            divisor, epsilon = self.avg_factor, self.epsilon
        if is_fused and isinstance(divisor, Tensor):
            if backend.NAME == 'numba' and not divisor.requires_grad:
                divisor = divisor.item()  # no synchronization; saves a per-element division
            elif divisor.device == first.device and divisor.dtype != torch.float64:
                formula = _create_scaled_formula(formula, True, epsilon)
                return sum_formula(formula, self.factor, _to_scalar(divisor), *operands, **kwargs)
        divisor = divisor + epsilon if epsilon else divisor
        if is_fused and not isinstance(divisor, Tensor):
            scale = self.factor / _replace_zero_divisor(divisor)
            return sum_formula(_create_scaled_formula(formula, False), scale, *operands, **kwargs)
        return divide_sum(sum_formula(formula, *operands, **kwargs), divisor, self.factor)

    def apply_ghm(
        self, positions: Tensor, weight: Tensor | None, bins: int, smooth: CountSmoother | None
    ) -> tuple[Tensor, 'Reduction']:
        """Return the weight and the reduction of GHM, whose weights already normalize a mean."""
        factors, counts = compute_ghm_weights(positions, weight, bins, smooth)
        if weight is not None:
            factors.mul_(weight)
        if self.kind == 'mean':
            return factors, Reduction('sum', None, self.factor)
        return factors.mul_(counts.sum()), self
