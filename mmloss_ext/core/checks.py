"""Validation of single arguments. An error names the parameter, its value and the allowed ones."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import torch
from torch import Tensor


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        allowed = ', '.join(map(repr, choices))
        raise ValueError(f'{name}={value!r} is not supported. Use one of {allowed}.')


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f'{name}={value!r} must be True or False.')


def check_number(
    name: str, value: object, low: float = 0, high: float = math.inf, *, exclusive_low: bool = False
) -> None:
    """Require a finite number in [low, high], or in (low, high] with `exclusive_low`."""
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        number = float(value)
        if low <= number <= high and not (exclusive_low and number == low):
            return
    lower_bound = f' above {low}' if exclusive_low else f' of at least {low}'
    bounds = [lower_bound] if low > -math.inf else []
    if high < math.inf:
        bounds.append(f' at most {high}')
    raise ValueError(f'{name}={value!r} must be a finite number{" and".join(bounds)}.')


def check_count(name: str, value: object, low: float = 0) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < low:
        bound = f' of at least {low}' if low > -math.inf else ''
        raise ValueError(f'{name}={value!r} must be an integer{bound}.')


def check_no_gradient(name: str, values: Tensor | None, loss: str) -> None:
    """Reject a tensor that requires a gradient, which `loss` does not compute."""
    if values is not None and values.requires_grad and torch.is_grad_enabled():
        raise ValueError(f'{name} has requires_grad=True, but {loss} requires it to be detached.')
