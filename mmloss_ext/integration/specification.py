"""The specification of a stock class: its verified code, its skip conditions, its replacement.

Acceleration, its log, `mmloss check` and the table in docs/accelerating.md all read these.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from .source_verification import StockCode, find_code_difference, get_replaced_code
from .stock import inherits_method

Replacement = TypeVar('Replacement')


class UnsupportedError(Exception):
    """No replacement equals this stock component. The message is the reason, for the log."""


class Defect(NamedTuple):
    """A wrong result of the stock class itself, which `mmloss check` reports."""

    option: str  # the config key to report, or '' for the whole component
    message: str  # a format string, with the field `context`
    is_error: bool = True


class SkipCondition(NamedTuple):
    """When a component runs its stock code."""

    reason: str
    is_met: Callable[..., object]  # takes the component and the context of a call
    defect: Defect | None = None
    needs_call: bool = False  # whether it can be evaluated only during a call


@dataclass(frozen=True)
class ReplacementSpec(Generic[Replacement]):
    """How one stock class is accelerated.

    Args:
        code: The class, and the methods that the replacement bypasses.
        factory: Takes a component and the context of a call, and returns the replacement.
        skip_conditions: Evaluated in order, before `factory`.
        dependencies: Code of other classes that the replacement bypasses too.
    """

    code: StockCode
    factory: Callable[..., Replacement]
    skip_conditions: tuple[SkipCondition, ...] = ()
    dependencies: tuple[StockCode, ...] = ()

    def create_replacement(self, component: object, context: object = None) -> Replacement | str:
        """Return the replacement for the component's present attributes, or the skip reason."""
        for code in self.code, *self.dependencies:
            if difference := find_code_difference(code, component):
                return difference
        for condition in self.skip_conditions:
            is_evaluable = context is not None or not condition.needs_call
            if is_evaluable and condition.is_met(component, context):
                return condition.reason
        try:
            return self.factory(component, context)
        except UnsupportedError as error:
            return str(error)

    @cached_property
    def call_conditions(self) -> tuple[SkipCondition, ...]:
        """The conditions that `create_replacement` does not evaluate without a context."""
        return tuple(condition for condition in self.skip_conditions if condition.needs_call)


def specify_subclass(
    subclass: type, *conditions: SkipCondition, dependencies: tuple[StockCode, ...] = ()
) -> ReplacementSpec[type]:
    """Specify a stock class whose replacement is the methods that `subclass` overrides."""
    code = get_replaced_code(subclass)
    return ReplacementSpec(code, lambda head, context: subclass, conditions, dependencies)


def skip_if_overridden(cls: type, name: str) -> SkipCondition:
    """For a method of the stock class `cls` that the replacement does not call."""
    return SkipCondition(
        f'it overrides {name}', lambda component, _: not inherits_method(component, cls, name)
    )


def index_specs(*specs: ReplacementSpec[Replacement]) -> dict[type, ReplacementSpec[Replacement]]:
    return {spec.code.cls: spec for spec in specs}


def has_criterion(loss: nn.Module, *names: str) -> bool:
    """Whether `loss.cls_criterion` is one of the named functions of the loss's own module."""
    module = sys.modules[type(loss).__init__.__module__]
    return any(loss.cls_criterion is getattr(module, name, None) for name in names)


def to_constant(value: object) -> object:
    """Convert an option to hashable Python values."""
    if isinstance(value, (float, int, str)):  # the usual case, in each call of a replacement
        return value
    if getattr(value, 'requires_grad', False):
        raise UnsupportedError('it has a learnable option')
    value = value.tolist() if hasattr(value, 'tolist') else value
    return tuple(map(to_constant, value)) if isinstance(value, list | tuple) else value


def construct_replacement(cls: Callable[..., Replacement], **options: object) -> Replacement:
    """Return a cached `cls(**options)`. An option that `cls` rejects is a skip reason."""
    return _construct_cached(cls, **{name: to_constant(value) for name, value in options.items()})


@lru_cache(maxsize=256, typed=True)
def _construct_cached(cls: Callable[..., Replacement], **options: object) -> Replacement:
    try:
        return cls(**options)
    except ValueError as error:
        raise UnsupportedError(str(error).rstrip('.')) from None


TENSOR_LOSS_WEIGHT = SkipCondition(
    'its loss_weight is a tensor', lambda loss, _: isinstance(loss.loss_weight, Tensor)
)
