"""What a batch requires of a head and its components. Each function raises `UnsupportedError`."""

from collections.abc import Iterable, Sequence
from functools import cache

import torch
from mmdet.models.dense_heads import ATSSHead
from mmdet.models.dense_heads.gfl_head import Integral
from mmdet.models.task_modules import (
    AnchorGenerator,
    DeltaXYWHBBoxCoder,
    DistancePointBBoxCoder,
    MlvlPointGenerator,
    PseudoSampler,
    RandomSampler,
    SamplingResult,
)
from mmengine.structures import InstanceData
from torch import Tensor

from ..... import ops
from .....integration.patching import get_unpatched_class
from .....integration.source_verification import StockCode, find_code_difference
from .....integration.specification import UnsupportedError
from .....nn.base import Loss
from ....assigners.pairwise import Assigner
from ... import components
from ...loss_traits import has_hooks, is_plugin_component, is_row_wise

SAMPLING_RESULT = StockCode(SamplingResult, ('__init__',))
PSEUDO_SAMPLER = StockCode(PseudoSampler, ('sample',))
RANDOM_SAMPLER = StockCode(RandomSampler, ('sample', '_sample_pos', '_sample_neg'))
ANCHOR_GENERATOR = StockCode(AnchorGenerator, ('grid_priors', 'valid_flags'))
POINT_GENERATOR = StockCode(MlvlPointGenerator, ('grid_priors', 'valid_flags'))
DELTA_CODER = StockCode(DeltaXYWHBBoxCoder, ('encode', 'decode'))
DISTANCE_CODER = StockCode(DistancePointBBoxCoder, ('encode', 'decode'))
INTEGRAL = StockCode(Integral, ('forward',))
ATSS_TARGETS = StockCode(ATSSHead, ('_get_targets_single',))


@cache
def _get_replacement_class(cls: type) -> type:
    return next(x for x in cls.__mro__ if x.__module__.startswith(__name__.rpartition('.')[0]))


def require_methods(head: torch.nn.Module, names: Iterable[str]) -> None:
    """Neither a subclass nor the instance may override the methods that a batch bypasses."""
    cls: type = type(head)
    replacement_class = _get_replacement_class(cls)
    for name in names:
        if name in vars(head) or getattr(cls, name) is not getattr(replacement_class, name):
            raise UnsupportedError(f'it overrides {name}')


def require_stock(head: object, name: str, code: StockCode) -> None:
    """The attribute `name` must be an instance of exactly `code.cls`, for plain tensors."""
    component = getattr(head, name, None)
    if get_unpatched_class(component) is not code.cls:
        raise UnsupportedError(f'its {name} is no {code.cls.__name__}')
    if difference := find_code_difference(code, component):
        raise UnsupportedError(f'in its {name}, {difference}')
    if vars(component).get('use_box_type'):
        raise UnsupportedError(f'its {name} has use_box_type=True')


def require_generator(head: torch.nn.Module, code: StockCode) -> None:
    require_stock(head, 'prior_generator', code)
    if any(width != height for width, height in head.prior_generator.strides):  # type: ignore[union-attr]
        raise UnsupportedError('its strides differ between the axes')


def require_sampler(head: torch.nn.Module) -> None:
    sampler = getattr(head, 'sampler', None)
    if not isinstance(sampler, RandomSampler):
        return require_stock(head, 'sampler', PSEUDO_SAMPLER)
    require_stock(head, 'sampler', RANDOM_SAMPLER)
    if sampler.add_gt_as_proposals:
        raise UnsupportedError('its sampler has add_gt_as_proposals=True')
    if sampler.pos_sampler is not sampler or sampler.neg_sampler is not sampler:
        raise UnsupportedError('its sampler delegates to another sampler')


def require_decoded_boxes(head: torch.nn.Module) -> None:
    if not getattr(head, 'reg_decoded_bbox', False):
        raise UnsupportedError('it has reg_decoded_bbox=False')


def require_plain_boxes(batch_gt_instances: Sequence[InstanceData]) -> None:
    for instances in batch_gt_instances:
        boxes = instances.bboxes
        if not isinstance(boxes, Tensor) or boxes.dtype != torch.float32 or boxes.shape[-1] != 4:
            raise UnsupportedError('its ground truth is no float32 tensor of horizontal boxes')


def _get_fused_component(head: object, name: str) -> object:
    """Return the mmloss_ext object that computes the attribute `name`, or None if none does."""
    component = getattr(head, name, None)
    cls = get_unpatched_class(component)
    if cls in components.SPECS:
        return getattr(components.get_replacement(component), '__self__', None)
    if not is_plugin_component(component):
        return None
    return None if vars(component).keys() & {'forward', 'assign'} else component


def get_assigner(head: object, name: str, *classes: type[Assigner]) -> Assigner:
    assigner = _get_fused_component(head, name)
    if not isinstance(assigner, classes):
        raise UnsupportedError(f'its {name} cannot assign a batch')
    return assigner


def get_loss(head: torch.nn.Module, name: str, reduction: str = 'mean', base: type = Loss) -> Loss:
    """Return a loss that may get all priors in one call, in place of the attribute `name`."""
    loss, module = _get_fused_component(head, name), getattr(head, name, None)
    if not isinstance(loss, Loss) or not isinstance(module, torch.nn.Module):
        raise UnsupportedError(f'its {name} is not fused')
    if not isinstance(loss, base):
        raise UnsupportedError(f'its {name} is no {base.__name__}')
    if not is_row_wise(loss):
        raise UnsupportedError(f'its {name} depends on the set of rows in a call')
    if loss.reduction != reduction:
        raise UnsupportedError(f'its {name} has reduction={loss.reduction!r}')
    if has_hooks(module):
        raise UnsupportedError(f'its {name} has a hook')
    return loss


def require_fused_backend(scores: Tensor) -> None:
    """Without fused kernels, the formulas of the background priors would not be skipped."""
    if not ops.get_backend(scores).IS_FUSED:
        raise UnsupportedError(components.TORCH_BACKEND.reason)
