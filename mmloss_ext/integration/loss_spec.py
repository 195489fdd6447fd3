"""Binds a loss to the head that holds it: the loss takes the head's conventions, or is rejected.

A head passes no context to its losses. torch's module registration hook reports each new
submodule, under any training script.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..nn import BoxDistributionFocalLoss, ClsGaussianFocalLoss, MaskDiceLoss
from ..nn.base import EmbeddingLoss, Loss
from ..nn.box_coord import BoxCoordLoss
from ..nn.box_iou import BoxFormulaLoss
from ..nn.classification import ClassificationLoss
from ..nn.pixel.base import PixelLoss
from ..nn.quality import QualityLoss

Family = Literal[
    'class', 'quality', 'heat', 'dice', 'bins', 'coordinate', 'iou', 'embedding', 'pixel'
]
_FAMILIES: dict[type, Family] = {
    QualityLoss: 'quality',
    ClassificationLoss: 'class',
    ClsGaussianFocalLoss: 'heat',
    MaskDiceLoss: 'dice',
    BoxDistributionFocalLoss: 'bins',
    BoxCoordLoss: 'coordinate',
    BoxFormulaLoss: 'iou',
    EmbeddingLoss: 'embedding',
    PixelLoss: 'pixel',
}
_CONTAINERS = nn.ModuleList, nn.ModuleDict  # Dynamo in torch 2.1 cannot trace a union
# The parent (as a weak reference) and the attribute name of each container.
_parents: weakref.WeakKeyDictionary[nn.Module, tuple[Callable, str]] = weakref.WeakKeyDictionary()

# Each framework's `bind_loss(head, attribute_name, loss)`.
LOSS_BINDERS: list[Callable[[nn.Module, str, Loss], None]] = []


class LossSpec(NamedTuple):
    """The requirements of a head on one of its loss attributes."""

    families: tuple[Family, ...]
    hint: str  # follows the attribute's name in the error for another family
    required_options: Mapping[str, object] = MappingProxyType({})  # others give a wrong result
    defaults: Mapping[str, object] = MappingProxyType({})  # options that the user may override

    def require_options(self, **options: object) -> 'LossSpec':
        return self._replace(required_options={**self.required_options, **options})

    def apply_defaults(self, loss: Loss) -> None:
        """Sets the options of `loss` that the user has not set explicitly."""
        options = {**self.defaults, **self.required_options}
        unset_names = options.keys() & loss.OPTIONS.keys() - loss.explicit_options.keys()
        if get_loss_family(loss) in self.families and unset_names:
            loss.set_options(**{name: options[name] for name in unset_names})

    def find_violations(self, name: str, loss: object, family: Family | None) -> Iterator[str]:
        if family not in self.families:
            yield f'{name} {self.hint}'
        for option, expected in self.required_options.items():
            requirement = f'{name} requires {option}={expected!r}'
            if not hasattr(loss, option):
                yield f'{requirement}. Use a loss that has this option.'
            elif (actual := getattr(loss, option)) != expected:
                yield f'{requirement}, got {actual!r}. Set that value, or omit the key.'


def get_loss_family(loss: object) -> Family | None:
    return next((name for cls, name in _FAMILIES.items() if isinstance(loss, cls)), None)


def format_incompatibility(loss: object, head: object, reason: str) -> str:
    return f'{type(loss).__name__} is incompatible with {type(head).__name__}: {reason}'


def _bind_losses(head: nn.Module, name: str, child: nn.Module | None) -> None:
    for module in child.children() if isinstance(child, _CONTAINERS) else [child]:
        if isinstance(module, Loss):
            for bind_loss in LOSS_BINDERS:
                bind_loss(head, name, module)


def _on_module_registered(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == '_orig_mod':  # torch.compile's wrapper, whose attribute lookup fails at this point
        return
    if not isinstance(parent, _CONTAINERS):
        _bind_losses(parent, name, child)
    elif parent in _parents and (head := _parents[parent][0]()) is not None:
        _bind_losses(head, _parents[parent][1], child)
    if isinstance(child, _CONTAINERS):  # it may be filled later
        _parents[child] = weakref.ref(parent), name
    elif child is not None:
        # Bind again in the fully constructed head, because some set their flags after their losses.
        for attribute, module in list(child._modules.items()):
            _bind_losses(child, attribute, module)
            _bind_losses(parent, f'{name}.{attribute}', module)


register_module_module_registration_hook(_on_module_registered)
