"""A `PixelData` whose tensor is computed when it is first read.

Only the containers are lazy. What a caller reads from them is an ordinary tensor.
"""

from collections import UserDict
from collections.abc import Callable
from functools import cached_property

from mmengine.structures import PixelData
from torch import Tensor


class _LazyDict(UserDict, dict):  # type: ignore[misc]
    """The result of `to_dict()`, which an evaluator calls whether or not a metric reads it.

    `UserDict` routes every method through `data`. `dict` is a base for `isinstance` only.
    """

    load: Callable[[], dict]

    @classmethod
    def defer(cls, load: Callable[[], dict]) -> '_LazyDict':
        """The constructor keeps the signature of `dict`, because callers use `type(x)(...)`."""
        fields = cls.__new__(cls)
        fields.load = load
        return fields

    @cached_property
    def data(self) -> dict:  # type: ignore[override]
        return self.load()

    def copy(self) -> '_LazyDict':
        return _LazyDict(self.data)

    __copy__ = copy

    def __reduce_ex__(self, protocol: object) -> tuple:
        return dict, (self.data,)

    def __ne__(self, other: object) -> bool:
        return self.data != other


class LazyPixelData(PixelData):
    """Becomes a plain `PixelData(data=compute())` at any attribute access other than `to_dict`.

    So copies and pickles hold no class of this package.
    """

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        object.__setattr__(self, '_compute', compute)

    def __getattribute__(self, name: str) -> object:
        if name == '__class__':  # `isinstance` reads it
            return PixelData
        if name == 'to_dict':
            return lambda: _LazyDict.defer(lambda: PixelData.to_dict(self))
        state = vars(PixelData(data=object.__getattribute__(self, '_compute')()))
        object.__setattr__(self, '__dict__', state)
        object.__setattr__(self, '__class__', PixelData)
        return getattr(self, name)
