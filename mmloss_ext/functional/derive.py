"""Derives a function from a class of `nn`, with its options in the signature and the types."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ParamSpec, Protocol

import torch
from torch import Tensor

from ..core.options import UnknownOptionError, format_docstring
from ..core.reduction import Divisor

P = ParamSpec('P')
_CACHEABLE_TYPES = int, float, str, type(None), tuple
_STATEFUL_OPTIONS = {'momentum', 'noisy_labels', 'warm_up'}


class PixelFunction(Protocol[P]):
    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        weight: Tensor | None = None,
        avg_factor: Divisor | None = None,
        *args: P.args,
        **options: P.kwargs,
    ) -> Tensor: ...


class DetectionFunction(Protocol[P]):
    def __call__(
        self,
        pred: Tensor,
        target: Tensor | tuple[Tensor, Tensor],
        weight: Tensor | None = None,
        avg_factor: Divisor | None = None,
        *args: P.args,
        **options: P.kwargs,
    ) -> Tensor: ...


class LabelFunction(Protocol[P]):
    def __call__(
        self, values: Tensor, labels: Tensor, /, *args: P.args, **options: P.kwargs
    ) -> Tensor: ...


class CentresFunction(Protocol[P]):
    def __call__(
        self,
        embeddings: Tensor,
        labels: Tensor,
        centres: Tensor,
        *args: P.args,
        **options: P.kwargs,
    ) -> Tensor: ...


def _create_function(cls: Any, name: str) -> Callable[..., Tensor]:
    options = {key: entry for key, entry in cls.OPTIONS.items() if key not in _STATEFUL_OPTIONS}
    parameters = inspect.signature(cls.forward).parameters
    input_names = [key for key in parameters if key not in ('self', 'reduction_override', *options)]

    @lru_cache(maxsize=64, typed=True)  # validating the options again would slow down small calls
    def create_forward(**kwargs: object) -> Callable[..., Tensor]:
        if stateful := sorted(_STATEFUL_OPTIONS & kwargs.keys() & cls.OPTIONS.keys()):
            is_module = issubclass(cls, torch.nn.Module)
            owner = f'nn.{cls.__name__}' if is_module else 'seg.HardPixelSampler'
            raise UnknownOptionError(
                f'{stateful[0]}={kwargs[stateful[0]]!r} requires running statistics, which {name} '
                f'does not keep. Use {owner}.'
            )
        module = cls(**kwargs)
        module.is_stateful = False
        return module.forward

    @torch.compiler.disable
    def compute_result(*args: object, **kwargs: object) -> Tensor:
        inputs = {key: kwargs.pop(key) for key in input_names if key in kwargs}
        kwargs = {key: tuple(x) if isinstance(x, list) else x for key, x in kwargs.items()}
        is_cacheable = all(isinstance(value, _CACHEABLE_TYPES) for value in kwargs.values())
        factory = create_forward if is_cacheable else create_forward.__wrapped__
        return factory(**kwargs)(*args, **inputs)

    signature = [parameters[key] for key in input_names]
    signature += [entry.to_parameter() for entry in options.values()]
    vars(compute_result)['__signature__'] = inspect.Signature(signature, return_annotation=Tensor)
    compute_result.__name__ = compute_result.__qualname__ = name
    compute_result.__module__ = __package__
    inputs_doc = inspect.cleandoc(cls.forward.__doc__ or '')
    compute_result.__doc__ = format_docstring(cls.DESCRIPTION, options, inputs_doc)
    return compute_result


def wrap_pixel_loss(cls: Callable[P, object], name: str) -> PixelFunction[P]:
    return _create_function(cls, name)


def wrap_det_loss(cls: Callable[P, object], name: str) -> DetectionFunction[P]:
    return _create_function(cls, name)


def wrap_label_loss(cls: Callable[P, object], name: str) -> LabelFunction[P]:
    return _create_function(cls, name)


def wrap_centres_loss(cls: Callable[P, object], name: str) -> CentresFunction[P]:
    return _create_function(cls, name)
