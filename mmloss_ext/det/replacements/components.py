"""The specifications of mmdet's losses, assigners, match costs and its pseudo sampler.

A component is patched with a mixin, so it keeps its attributes, hooks and type. Its specification
is evaluated again whenever an attribute has changed, and a skipped call runs stock's method.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import is_
from types import FunctionType, NoneType
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from mmdet.models import losses
from mmdet.models.task_modules import AssignResult, assigners, samplers
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.structures import InstanceData
from torch import Tensor

from ... import nn, ops
from ...core.options import Options
from ...integration import specification
from ...integration.patching import create_patched_class, get_unpatched_class
from ...integration.source_verification import StockCode
from ...integration.specification import ReplacementSpec, SkipCondition, has_criterion
from ...nn.base import Loss
from ..assigners import dynamic_k, max_iou, pairwise, top_k
from ..matching import get_box_corners
from . import formulas

Spec = ReplacementSpec[Callable]  # the replacement takes the arguments of the stock method


class Call(NamedTuple):
    args: tuple
    kwargs: dict

    def get_argument(self, index: int, name: str) -> InstanceData:
        return self.args[index] if index < len(self.args) else self.kwargs[name]


class _Resolution(NamedTuple):
    """The result of a specification, and the state of the component that it is valid for."""

    replacement: Callable | str
    attribute_count: int
    options: dict[str, object]  # the public attributes

    def is_current(self, attributes: dict[str, object]) -> bool:
        is_same = map(is_, self.options.values(), map(attributes.get, self.options))
        return self.attribute_count == len(attributes) and all(is_same)


_resolutions: WeakKeyDictionary[object, _Resolution] = WeakKeyDictionary()
_IMMUTABLE_TYPES = int, float, str, FunctionType, NoneType


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE_TYPES)


def get_replacement(component: object) -> Callable | str:
    """Return the method that replaces that of a component in `SPECS`, or the skip reason.

    The result is cached until an attribute is assigned. A replacement is not cached if an option
    can change in place, as a list can.
    """
    attributes = vars(component)
    cached = _resolutions.get(component)
    if cached and cached.is_current(attributes):
        return cached.replacement
    replacement = SPECS[get_unpatched_class(component)].create_replacement(component)
    options = {name: value for name, value in attributes.items() if not name.startswith('_')}
    has_tensors = attributes.get('_buffers') or attributes.get('_parameters')
    if isinstance(replacement, str) or (not has_tensors and _is_immutable((*options.values(),))):
        _resolutions[component] = _Resolution(replacement, len(attributes), options)
    return replacement


@torch.compiler.disable
def _dispatch_call(component: object, /, *args: object, **kwargs: object) -> object:
    spec, call = SPECS[get_unpatched_class(component)], Call(args, kwargs)
    if not isinstance(replacement := get_replacement(component), str):
        for condition in spec.call_conditions:
            if condition.is_met(component, call):
                break
        else:
            return replacement(*args, **kwargs)
    return getattr(spec.code.cls, spec.code.method_names[-1])(component, *args, **kwargs)


class PatchedLoss:
    forward = _dispatch_call


class PatchedAssigner:
    assign = _dispatch_call


class PatchedSampler:
    sample = _dispatch_call


class PatchedCost:
    __call__ = _dispatch_call


_MIXINS = PatchedLoss, PatchedAssigner, PatchedSampler, PatchedCost


def get_patched_class(cls: type) -> type:
    """Return the subclass that dispatches to the replacement of `cls`, or `cls` if it has none."""
    if cls not in SPECS:
        return cls
    method_name = SPECS[cls].code.method_names[-1]
    return create_patched_class(cls, next(x for x in _MIXINS if method_name in vars(x)))


def _specify_method(cls: type, name: str, factory: Callable, *conditions: SkipCondition) -> Spec:
    """The constructor is verified too, as it may select the functions that the method calls."""
    return ReplacementSpec(StockCode(cls, ('__init__', name)), factory, conditions)


def _delegate_method(cls: Callable, method_name: str, names: Sequence[str]) -> Callable:
    """Return a factory for the method of `cls`, with options from the attributes in `names`."""

    def create_method(component: object, call: Call | None) -> Callable:
        options = {name: getattr(component, name) for name in names}
        return getattr(specification.construct_replacement(cls, **options), method_name)

    return create_method


def _skip_call(reason: str, is_met: Callable[[Call], object]) -> SkipCondition:
    return SkipCondition(reason, lambda _, call: is_met(call), needs_call=True)


def _is_torch_backend(call: Call) -> bool:
    """For a loss, by the device of `pred`. For a match cost, by that of the labels."""
    first = call.get_argument(0, 'pred_instances')
    tensor = first if isinstance(first, Tensor) else call.get_argument(1, 'gt_instances').labels
    return not ops.get_backend(tensor).IS_FUSED


TORCH_BACKEND = _skip_call('the torch backend would be slower', _is_torch_backend)
AVG_FACTOR_EPSILON = torch.finfo(torch.float32).eps  # as in weight_reduce_loss
_LOSS_KEYWORDS = {'weight', 'avg_factor', 'reduction_override'}


def _create_loss(cls: Callable[..., Loss], **options: object) -> Loss:
    loss = cls(**options)
    vars(loss)['_avg_factor_epsilon'] = AVG_FACTOR_EPSILON
    return loss


def _specify_loss(
    cls: type,
    replacement: Callable,
    option_names: Sequence[str] = (),
    *conditions: SkipCondition,
    keywords: set[str] = _LOSS_KEYWORDS,
) -> Spec:
    """`option_names` are the attributes that `replacement` takes as options of the same name."""
    names = 'reduction', 'loss_weight', *option_names
    other_keywords = _skip_call(
        'a call has other keywords than weight, avg_factor and reduction_override',
        lambda call: len(call.args) < 2 or not call.kwargs.keys() <= keywords,
    )
    factory = _delegate_method(partial(_create_loss, replacement), 'forward', names)
    conditions = specification.TENSOR_LOSS_WEIGHT, other_keywords, *conditions, TORCH_BACKEND
    return _specify_method(cls, 'forward', factory, *conditions)


def _has_custom_iou_calculator(assigner: assigners.BaseAssigner, call: Call | None) -> bool:
    calculator = assigner.iou_calculator
    return type(calculator) is not assigners.BboxOverlaps2D or calculator.dtype is not None


def _has_rotated_priors(call: Call) -> bool:
    return not isinstance(call.get_argument(0, 'pred_instances').priors, Tensor | HorizontalBoxes)


def _specify_assigner(cls: type, replacement: type[Options], *conditions: SkipCondition) -> Spec:
    """`replacement` gets those of its options that the constructor of `cls` has too."""
    names = replacement.OPTIONS.keys() & inspect.signature(cls).parameters
    custom_iou = SkipCondition('it has a custom iou_calculator', _has_custom_iou_calculator)
    rotated_boxes = _skip_call('it gets rotated boxes', _has_rotated_priors)
    factory = _delegate_method(replacement, 'assign', sorted(names - {'iou_calculator'}))
    spec = _specify_method(cls, 'assign', factory, custom_iou, rotated_boxes, *conditions)
    return replace(spec, dependencies=(StockCode(assigners.BboxOverlaps2D, ('__call__',)),))


def _sample_all(
    assign_result: AssignResult,
    pred_instances: InstanceData,
    gt_instances: InstanceData,
    *args: object,
    **kwargs: object,
) -> samplers.SamplingResult:
    """`PseudoSampler` sorts the indices of all priors, which are in order already."""
    gt_indices = assign_result.gt_inds
    positives, negatives = (mask.nonzero()[:, 0] for mask in (gt_indices > 0, gt_indices == 0))
    gt_flags = gt_indices.new_zeros(len(gt_indices), dtype=torch.uint8)
    arguments = pred_instances.priors, gt_instances.bboxes, assign_result, gt_flags
    return samplers.SamplingResult(positives, negatives, *arguments, avg_factor_with_neg=False)


def _specify_cost(cls: type, compute_matrix: Callable, *conditions: SkipCondition) -> Spec:
    """`compute_matrix` returns a row for each ground-truth box, the fastest layout for a kernel."""

    def compute_cost(cost: object, *args: object, **kwargs: object) -> Tensor:
        get_argument = Call(args, {'img_meta': None} | kwargs).get_argument
        pred, gt = get_argument(0, 'pred_instances'), get_argument(1, 'gt_instances')
        return compute_matrix(cost, pred, gt, get_argument(2, 'img_meta')).T

    conditions = *conditions, TORCH_BACKEND
    return _specify_method(cls, '__call__', lambda x, _: partial(compute_cost, x), *conditions)


def _get_box_operands(pred: InstanceData, gt: InstanceData) -> tuple[ops.Columns, ops.Columns]:
    pred_boxes, gt_boxes = get_box_corners(pred.bboxes), get_box_corners(gt.bboxes)
    return pairwise.to_column_operand(pred_boxes), pairwise.to_row_operand(gt_boxes)


def _compute_focal_matrix(
    cost: assigners.FocalLossCost, pred: InstanceData, gt: InstanceData, meta: dict
) -> Tensor:
    operands = pairwise.gather_class_scores(pred.scores, gt.labels), cost.weight, cost.alpha
    return ops.map_formula(formulas.compute_focal_cost, *operands, gamma=cost.gamma, eps=cost.eps)


def _compute_l1_matrix(
    cost: assigners.BBoxL1Cost, pred: InstanceData, gt: InstanceData, meta: dict
) -> Tensor:
    height, width = meta['img_shape']
    operands = *_get_box_operands(pred, gt), cost.weight / width, cost.weight / height
    return ops.map_formula(formulas.compute_l1_cost, *operands, by_centre=cost.box_format == 'xywh')


def _compute_iou_matrix(
    cost: assigners.IoUCost, pred: InstanceData, gt: InstanceData, meta: dict
) -> Tensor:
    operands = *_get_box_operands(pred, gt), cost.weight
    return ops.map_formula(formulas.compute_iou_cost, *operands, kind=cost.iou_mode)


SPECS: dict[type, Spec] = specification.index_specs(
    _specify_loss(
        losses.CrossEntropyLoss,
        formulas.StockBinaryCrossEntropyLoss,
        ['class_weight'],
        SkipCondition('it has use_mask=True', lambda loss, _: loss.use_mask),
        SkipCondition('it is a softmax, which torch fuses', lambda loss, _: not loss.use_sigmoid),
        SkipCondition(
            'its cls_criterion is replaced',
            lambda loss, _: not has_criterion(loss, 'binary_cross_entropy'),
        ),
        SkipCondition(
            'it has an ignore_index or avg_non_ignore',
            lambda loss, _: loss.ignore_index is not None or loss.avg_non_ignore,
        ),
    ),
    _specify_loss(losses.FocalLoss, nn.ClsFocalLoss, ['gamma', 'alpha', 'activated']),
    _specify_loss(
        losses.QualityFocalLoss,
        nn.ClsQualityFocalLoss,
        ['beta', 'activated'],
        _skip_call('its input is no matrix', lambda call: call.args[0].ndim != 2),
    ),
    _specify_loss(losses.VarifocalLoss, nn.ClsVarifocalLoss, ['alpha', 'gamma', 'iou_weighted']),
    _specify_loss(
        losses.GaussianFocalLoss,
        formulas.StockGaussianFocalLoss,
        ['alpha', 'gamma', 'pos_weight', 'neg_weight'],
        _skip_call(
            'a call passes pos_inds by position, or with a weight',
            lambda call: len(call.args) > 2 or {'pos_inds', 'weight'} <= call.kwargs.keys(),
        ),
        keywords=_LOSS_KEYWORDS | {'pos_inds', 'pos_labels'},
    ),
    _specify_loss(losses.DistributionFocalLoss, nn.BoxDistributionFocalLoss),
    _specify_loss(
        losses.DiceLoss,
        lambda activate, **options: nn.MaskDiceLoss(activated=not activate, **options),
        ['naive_dice', 'eps', 'activate'],
        SkipCondition(
            'it has activate=True without use_sigmoid',
            lambda loss, _: loss.activate and not loss.use_sigmoid,
        ),
        _skip_call('a call passes reduction_override by position', lambda call: len(call.args) > 3),
    ),
    _specify_loss(losses.L1Loss, partial(nn.BoxCoordLoss, kind='l1')),
    _specify_loss(losses.MSELoss, partial(nn.BoxCoordLoss, kind='l2')),
    _specify_loss(losses.SmoothL1Loss, nn.BoxCoordLoss, ['beta']),
    _specify_loss(losses.IoULoss, formulas.StockIoULoss, ['mode', 'eps']),
    _specify_loss(losses.GIoULoss, partial(formulas.StockIoULoss, kind='giou'), ['eps']),
    _specify_loss(losses.DIoULoss, partial(formulas.StockIoULoss, kind='diou'), ['eps']),
    _specify_loss(losses.CIoULoss, partial(formulas.StockIoULoss, kind='ciou'), ['eps']),
    _specify_assigner(
        assigners.MaxIoUAssigner,
        max_iou.FusedMaxIoUAssigner,
        SkipCondition(
            'its neg_iou_thr is no float or tuple, so it finds no background',
            lambda assigner, _: not isinstance(assigner.neg_iou_thr, float | tuple),
        ),
        SkipCondition(
            'it has a perm_repeat_gt_cfg',
            lambda assigner, _: assigner.perm_repeat_gt_cfg is not None,
        ),
    ),
    _specify_assigner(assigners.ATSSAssigner, top_k.FusedATSSAssigner),
    _specify_assigner(assigners.TaskAlignedAssigner, top_k.FusedTaskAlignedAssigner),
    _specify_assigner(assigners.SimOTAAssigner, dynamic_k.FusedSimOTAAssigner),
    _specify_assigner(assigners.DynamicSoftLabelAssigner, dynamic_k.FusedDynamicSoftLabelAssigner),
    _specify_method(samplers.PseudoSampler, 'sample', lambda sampler, call: _sample_all),
    _specify_cost(
        assigners.FocalLossCost,
        _compute_focal_matrix,
        SkipCondition('it has binary_input=True', lambda cost, _: cost.binary_input),
    ),
    _specify_cost(assigners.BBoxL1Cost, _compute_l1_matrix),
    _specify_cost(
        assigners.IoUCost,
        _compute_iou_matrix,
        SkipCondition(
            "its iou_mode is 'iof'", lambda cost, _: cost.iou_mode not in ('iou', 'giou')
        ),
    ),
)
