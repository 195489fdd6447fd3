"""Identifies the classes of mmseg and mmdet, without importing them."""

import sys
from functools import cache
from typing import Any

from torch import nn


def get_stock_class(path: str) -> type | None:
    """Return the class at a path such as 'mmdet.models.PAAHead', or None if it is not imported."""
    module, _, name = path.rpartition('.')
    return getattr(sys.modules.get(module), name, None)


def is_stock_instance(instance: object, *paths: str) -> bool:
    return isinstance(instance, tuple(filter(None, map(get_stock_class, paths))))


def is_stock_class(cls: type) -> bool:
    return cls.__module__.partition('.')[0] in ('mmdet', 'mmengine', 'mmseg')


@cache
def _add_stock_base(cls: Any) -> type:
    return type(cls.__name__, (cls, cls.get_stock_base()), {'__module__': cls.__module__})


class WithStockBase:
    """Its instances also derive from `get_stock_base()`, which is imported on construction."""

    def __new__(cls: type, *args: object, **kwargs: object) -> Any:
        return object.__new__(_add_stock_base(cls))

    def __reduce__(self) -> tuple:
        importable_class = type(self).__bases__[0]
        state = getattr(self, '__getstate__', self.__dict__.copy)()
        return WithStockBase.__new__, (importable_class,), state


def inherits_method(instance: object, base: type, name: str) -> bool:
    """Whether `instance.<name>` is the method of `base`, with no override or wrapper."""
    return getattr(getattr(instance, name, None), '__func__', None) is getattr(base, name)


def unwrap_model(model: object) -> nn.Module:
    """Return the module in `runner.model`, which DDP, DeepSpeed or ColossalAI may have wrapped."""
    # mmengine's wrappers for DeepSpeed and ColossalAI are no modules.
    module: nn.Module = model if isinstance(model, nn.Module) else vars(model)['model']
    return getattr(module, 'module', module)
