"""Options that are declared once, as the fields of a class.

    class PolyLoss(PixelLoss):
        epsilon: Scheduled[float] = option(2.0, 'Weight of the term 1 - p.', at_least=-1)

The field determines the constructor's signature, the docstring, the validation of each assigned
value, and the symbol that represents the option in a formula.
"""

import inspect
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from inspect import Parameter
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar, get_args, get_origin

import torch
from torch import Tensor
from typing_extensions import dataclass_transform

from ..kernels import expr
from .option_types import Bounds, UnionMembers, get_union_members, validate_value
from .schedules import Schedule, read_schedule

T = TypeVar('T')
_REQUIRED = Parameter.empty
# Attributes of a loss that are not methods, and that an option must not shadow.
_RESERVED_NAMES = 'training', 'explicit_options', 'observer', 'is_stateful', 'sync_across_ranks'
# What torch and other libraries call `class_weight`.
_CLASS_WEIGHT_ALIASES = 'weight', 'weights', 'class_weights', 'pos_weight'
_RENAMED_ATTRIBUTES = {
    'given': 'explicit_options',
    'keeps_state': 'is_stateful',
    'picks_anchors': 'selects_anchors_by_loss',
    'averages_ignored_too': 'mean_includes_ignored',
    'counts_masks': 'avg_factor_counts_masks',
}


class Scheduled(Generic[T]):
    """The type of an option that accepts a `Schedule`, and reads as its current value."""

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type | None = None) -> T: ...
        def __set__(self, instance: object, value: T | Schedule | Mapping[str, object]) -> None: ...


class UnknownOptionError(TypeError, ValueError):
    """An unknown keyword: a `TypeError` for a caller, and a `ValueError` for a config's reader."""


@dataclass(frozen=True)
class Option:
    """The declaration of one option, and its descriptor."""

    default: Any
    doc: str = ''
    bounds: Bounds = Bounds()  # noqa: RUF009
    name: str = ''
    annotation: object = None

    def __get__(self, instance: 'Options | None', owner: type | None = None) -> object:
        """Evaluate the option's schedule. A plain value is in the instance, and takes priority."""
        if instance is None:
            return self
        return instance.evaluate_schedule(self.name, instance.explicit_options[self.name])

    @cached_property
    def types(self) -> UnionMembers:
        return get_union_members(self.annotation)

    def validate(self, value: object) -> object:
        """Return the normalized `value`, or raise `ValueError`."""
        name = self.name
        if Schedule not in self.types or not isinstance(value, Mapping | Schedule):
            return validate_value(name, value, self.types, self.bounds)
        try:
            schedule = value if isinstance(value, Schedule) else Schedule(**value)
        except (TypeError, ValueError) as error:
            keys = ', '.join(Schedule.__annotations__)
            raise ValueError(f'{name}={value} must be a schedule of {keys}: {error}') from None
        number_types: UnionMembers = {kind: () for kind in (int, float) if kind in self.types}
        first, last = schedule.first, schedule.last
        for endpoint in first, last:
            validate_value(name, endpoint, number_types, self.bounds)
        if len(number_types) > 1 and isinstance(first, int) != isinstance(last, int):
            raise ValueError(f'In {name}, {first=} and {last=} must both be ints or both floats.')
        return schedule

    def to_parameter(self) -> Parameter:
        is_required = self.default is _REQUIRED
        kind = Parameter.POSITIONAL_OR_KEYWORD if is_required else Parameter.KEYWORD_ONLY
        return Parameter(self.name, kind, default=self.default, annotation=self.annotation)


def option(
    default: object,
    doc: str = '',
    *,
    at_least: float = -math.inf,
    above: float | None = None,
    at_most: float = math.inf,
) -> Any:
    """Declare an option's default, description and range. A list's range applies to each item."""
    bounds = Bounds(at_least if above is None else above, at_most, above is not None)
    return Option(default, doc, bounds)


def required_option(doc: str, *, kw_only: bool, **bounds: float) -> Any:
    """Declare an option without a default. Type checkers read `kw_only`, which must be False."""
    return option(_REQUIRED, doc, **bounds)


def _collect_options(cls: type, inherited: dict[str, Option]) -> dict[str, Option]:
    """Return the options in the body of `cls`. An inherited one may get only a new default."""
    annotations = inspect.get_annotations(cls, eval_str=True)
    options = {}
    for name, value in vars(cls).items():
        annotation = annotations.get(name)
        is_field = annotation is not None and ClassVar not in (annotation, get_origin(annotation))
        entry = value if isinstance(value, Option) else Option(value)
        if name in inherited and not entry.doc:
            options[name] = replace(inherited[name], default=entry.default)
        elif name in inherited or (is_field and not name.startswith('_')):
            if name in _RESERVED_NAMES or any(callable(getattr(x, name, 0)) for x in cls.__bases__):
                raise TypeError(
                    f'Option {name!r} of {cls.__name__} would shadow the attribute {name!r} of a '
                    'base class. Rename the option.'
                )
            if get_origin(annotation) is Scheduled:
                annotation = get_args(annotation)[0] | Schedule
            elif annotation is float:
                annotation = float | Schedule
            options[name] = replace(entry, name=name, annotation=annotation)
        elif isinstance(value, Option):
            raise TypeError(f'{cls.__name__}.{name} needs an annotation: `{name}: float = ...`.')
    return options


def format_docstring(description: str, options: Mapping[str, Option], inputs: str = '') -> str:
    """Insert `inputs` and an `Args:` section into `description`, ahead of any `Shape:` section."""
    introduction, heading, sections = description.partition('\nShape:')
    lines = (f'    {name}: {entry.doc}'.rstrip(': ') for name, entry in options.items())
    paragraphs = introduction, inputs, '\n'.join(['Args:', *lines]), heading + sections
    return '\n\n'.join(paragraph.strip() for paragraph in paragraphs if paragraph)


def _create_constructor(cls: 'type[Options]') -> Callable[..., None]:
    """Return an `__init__` whose signature lists the options of `cls`."""

    def __init__(self: 'Options', *args: object, **options: object) -> None:
        super(cls, self).__init__(*args, **options)  # type: ignore[arg-type]

    parameters = [Parameter('self', Parameter.POSITIONAL_ONLY)]
    parameters += sorted((x.to_parameter() for x in cls.OPTIONS.values()), key=lambda x: x.kind)
    vars(__init__)['__signature__'] = inspect.Signature(parameters, return_annotation=None)
    return __init__


def _describe_unknown_option(cls: 'type[Options]', name: str) -> str:
    problem = f'{cls.__name__} has no option {name!r}.'
    if name in _CLASS_WEIGHT_ALIASES and 'class_weight' in cls.OPTIONS:
        return f'{problem} Use class_weight, which takes one weight per class.'
    message = f'{problem} Expected one of {", ".join(sorted(cls.OPTIONS))}.'
    if name not in _CLASS_WEIGHT_ALIASES and 'mmengine' in sys.modules:
        message += ' If the key comes from a base config, add _delete_=True beside the type.'
    return message


def _is_formula_constant(cls: type, name: str) -> bool:
    """Whether `name` is a plain class attribute that a user's subclass adds beside a formula."""
    if not isinstance(getattr(cls, name, None), int | float | str | tuple | list):
        return False
    owners = [base for base in cls.__mro__ if name in vars(base)]
    is_builtin = any(base.__module__.startswith(('mmloss_ext.', 'torch.')) for base in owners)
    return hasattr(cls, 'formula') and not is_builtin


class _Symbol(NamedTuple):
    """A hashable recipe for the expression `factory(argument)`."""

    factory: Callable[..., expr.Expr]
    argument: float


def _to_expression(value: object) -> object:
    if isinstance(value, _Symbol):
        return value.factory(value.argument)
    return tuple(map(_to_expression, value)) if isinstance(value, tuple) else value


@cache
def _create_symbolic_proxy(cls: type, *values: tuple[str, object]) -> object:
    """Return an instance of `cls` that holds only `values`. Kernels are cached by its identity."""
    proxy: object = object.__new__(cls)
    vars(proxy).update({name: _to_expression(value) for name, value in values})
    return proxy


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(required_option,))
class Options:
    """Base of the classes with options. Each option is an attribute that can be reassigned."""

    OPTIONS: ClassVar[dict[str, Option]] = {}
    DESCRIPTION: ClassVar[str] = ''  # the docstring without the `Args:` section
    explicit_options: dict[str, Any]  # the options that were set, with schedules unevaluated
    _symbols: dict[str, Any] | None  # cache of `get_formula_kwargs`

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        names = [name for base in cls.__bases__ for name in getattr(base, 'OPTIONS', ())]
        inherited = {name: getattr(super(cls, cls), name) for name in names}
        declared = _collect_options(cls, inherited)
        for name, entry in declared.items():
            setattr(cls, name, entry)
        cls.OPTIONS = declared | inherited | declared  # this class's options are listed first
        # An adapter without a docstring inherits that of its base class of the same name.
        source = next((base for base in cls.__mro__[1:] if base.__name__ == cls.__name__), cls)
        cls.DESCRIPTION = inspect.cleandoc(cls.__doc__ or getattr(source, 'DESCRIPTION', ''))
        cls.__doc__ = format_docstring(cls.DESCRIPTION, cls.OPTIONS)
        if cls.__init__ is Options.__init__ or hasattr(cls.__init__, '__signature__'):
            cls.__init__ = _create_constructor(cls)  # type: ignore[method-assign]

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__()
        defaults = {name: entry.default for name, entry in self.OPTIONS.items()}
        required = [name for name, default in defaults.items() if default is _REQUIRED]
        if len(args) > len(required) or set(required[len(args) :]) - options.keys():
            usage = ', '.join([*required, 'option=value, ...'])
            raise TypeError(
                f'Expected {type(self).__name__}({usage}), got {len(args)} positional arguments '
                f'and the keywords {list(options)}.'
            )
        vars(self).update(defaults, explicit_options={})
        self.set_options(**dict(zip(required, args, strict=False)), **options)

    if not TYPE_CHECKING:  # otherwise a type checker accepts any attribute

        def __setattr__(self, name: str, value: object) -> None:
            if name in self.OPTIONS:
                self.set_options(**{name: value})
            elif _is_formula_constant(type(self), name):
                raise AttributeError(
                    f'Cannot assign {name}={value!r}: {type(self).__name__}.{name} is a class '
                    'constant, which is compiled into the formula. To make it an option, annotate '
                    f'it with its type, as in `{name}: float = ...`.'
                )
            else:
                super().__setattr__(name, value)

    def set_options(self, **options: object) -> None:
        """Set several options atomically, as is required where one depends on another."""
        if unknown := sorted(options.keys() - self.OPTIONS.keys()):
            raise UnknownOptionError(_describe_unknown_option(type(self), unknown[0]))
        validated = {name: self.OPTIONS[name].validate(value) for name, value in options.items()}
        explicit = self.explicit_options | validated
        schedules = {name: value for name, value in explicit.items() if isinstance(value, Schedule)}
        for endpoint in ('first', 'last') if schedules else ('last',):
            candidate = object.__new__(type(self))
            values = {name: getattr(schedule, endpoint) for name, schedule in schedules.items()}
            vars(candidate).update(vars(self) | explicit | values, explicit_options=explicit)
            candidate.check()
        vars(self).update(explicit, explicit_options=explicit, _symbols=None)
        for name in schedules:
            del vars(self)[name]  # exposes `Option.__get__`
        self.on_options_changed()

    def check(self) -> None:
        """Raise `ValueError` if the options are inconsistent."""

    def on_options_changed(self) -> None:
        """Update the state that depends on the options."""

    def is_changed(self, name: str) -> bool:
        """Whether the option was set to a value other than its default."""
        value = self.explicit_options.get(name, _REQUIRED)
        default = self.OPTIONS[name].default
        return value is not _REQUIRED and (isinstance(value, Tensor) or value != default)

    def is_enabled(self, name: str) -> bool:
        """Whether a numeric option is nonzero, or has a schedule and so may become nonzero."""
        return bool(self.explicit_options.get(name, self.OPTIONS[name].default))

    def reject_options_unless(self, applies: object, use: str, *names: str) -> None:
        """In `check`, reject non-default values of `names` unless the condition `applies` holds.

        `use` describes that condition in the error message.
        """
        if not applies and (name := next(filter(self.is_changed, names), None)):
            raise ValueError(
                f'{name}={self.explicit_options[name]!r} would do nothing: the option is valid '
                f'only for {use}. Remove {name}.'
            )

    def require_at_most(self, name: str, high: float) -> None:
        """In `check`, lower the upper bound of an option to `high`."""
        entry = self.OPTIONS[name]
        validate_value(name, getattr(self, name), entry.types, entry.bounds._replace(high=high))

    def require_in_order(self, name: str) -> None:
        """In `check`, require that an option `(begin, end)` has begin <= end."""
        begin, end = interval = getattr(self, name)
        if begin > end:
            raise ValueError(f'{name}={interval} ends before it begins. Expected begin <= end.')

    def is_training(self) -> bool:
        return getattr(self, 'training', True) and torch.is_grad_enabled()

    def evaluate_schedule(self, name: str, schedule: Schedule) -> float:
        """Return the current value of `schedule`, which is option `name` or is derived from it."""
        value = self.explicit_options[name]
        has_int_endpoints = isinstance(schedule.first + schedule.last, int)
        is_count = has_int_endpoints and int in self.OPTIONS[name].types and schedule is value
        return read_schedule(schedule, f'{name}={value}', self.is_training(), is_count)

    def get_formula_kwargs(self) -> dict[str, Any]:
        """Return the keywords for a formula that takes `options`, a symbolic proxy of this object.

        In the proxy, a number at its default is a compile-time constant, and any other number is
        a kernel argument. So further changes of that number compile nothing.
        """
        if self._symbols is not None:
            return self._symbols
        scalars: list[float | Tensor] = []

        def create_symbol(value: object, is_argument: bool) -> object:
            if isinstance(value, tuple):
                return tuple(create_symbol(item, is_argument) for item in value)
            if isinstance(value, Tensor) or (is_argument and isinstance(value, int | float)):
                scalars.append(value)
                return _Symbol(expr.create_scalar, len(scalars) - 1)
            return _Symbol(expr.as_expr, value) if isinstance(value, int | float) else value

        values = {}
        for name, entry in self.OPTIONS.items():
            if Tensor not in entry.types and entry.annotation not in (Any, object):
                value = getattr(self, name)
                is_numeric = Schedule in entry.types or isinstance(value, tuple)
                values[name] = create_symbol(value, self.is_changed(name)) if is_numeric else value
        cls: type = type(self)
        proxy = _create_symbolic_proxy(cls, *values.items())
        kwargs = {'options': proxy, 'numbers': tuple(scalars)}
        if not any(isinstance(value, Schedule) for value in self.explicit_options.values()):
            self._symbols = kwargs
        return kwargs

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {'_symbols': None}

    def __setstate__(self, state: dict[str, object]) -> None:
        if 'given' in state and 'explicit_options' not in state:  # pickled by release 0.3
            state = {_RENAMED_ATTRIBUTES.get(name, name): value for name, value in state.items()}
            state.pop('_attribute_names', None)
        getattr(super(), '__setstate__', vars(self).update)(state)
