"""Changes the class of one instance, so that our methods run in place of a stock class's."""

from functools import cache

from mmengine.logging import print_log
from torch import nn

from .stock import is_stock_class


@cache
def create_patched_class(original: type, override: type) -> type:
    """Return a subclass of `original` with `override` in its MRO. No stock class changes.

    An `override` that extends a stock class comes directly before that class, so that a user's
    own overrides still run, and their `super()` reaches it. A mixin comes first.
    """
    if issubclass(override, original):
        bases: tuple[type, ...] = (override,)
    elif any(map(is_stock_class, override.__mro__)):
        bases = original, override
    else:
        bases = override, original

    def reduce_instance(instance: object, protocol: int) -> tuple:
        return create_patched_instance, (original, override), vars(instance)

    members = {
        '__module__': __name__,
        '__reduce_ex__': reduce_instance,  # pickle cannot import this class
        'is_fused': True,
        'unfused_class': original,
    }
    return type(original.__name__, bases, members)


def create_patched_instance(original: type, override: type) -> object:
    """Pickles name this function."""
    return object.__new__(create_patched_class(original, override))


def get_unpatched_class(instance: object) -> type:
    return getattr(type(instance), 'unfused_class', type(instance))


def patch_instance(instance: object, override: type) -> None:
    instance.__class__ = create_patched_class(get_unpatched_class(instance), override)


def format_component(name: str, skip_reason: str | None) -> str:
    return f'{name} ({skip_reason})' if skip_reason else name


def format_head(name: str, head: nn.Module) -> str:
    return f'{name or "head"} ({type(head).__name__})'


def record_outcome(head: object, framework: str, outcome: str) -> bool:
    """Store what acceleration did to the head's components. Return whether that has changed."""
    outcomes = vars(head).setdefault('_acceleration_outcomes', {})
    is_changed = outcomes.get(framework) != outcome
    outcomes[framework] = outcome
    return is_changed


def log_line(line: str) -> None:
    print_log(line, logger='current')
