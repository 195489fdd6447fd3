"""The conventions of detection heads for their losses and samplers."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_args

from ..integration.loss_spec import Family, LossSpec, format_incompatibility
from ..integration.stock import is_stock_class, is_stock_instance


class DetectionHeadSpec(NamedTuple):
    loss_specs: Mapping[str, LossSpec]  # by loss attribute
    always_decodes: bool = False  # regardless of `reg_decoded_bbox`
    uses_stride_units: bool = False  # the box loss does not receive pixel coordinates
    uses_focal_loss: bool = False  # in the stock configs, regardless of the default `loss_cls`
    selects_anchors_by_loss: bool = False  # the anchors of lowest loss become the positives
    avg_factor_counts_masks: bool = False  # that of `loss_mask` counts masks, not pixels
    background: str = ''  # the background column, 'first' or 'last', also present with a sigmoid
    uses_custom_activation: bool = False  # predicts by softmax, unless the loss has an activation
    required_sampler: str | None = None  # the only sampler that supports its RoI matching
    unpacks_neg_weights: bool = False  # expects (result, weights of negatives) from its sampler


def _require_stock(reason: str, class_name: str = 'loss') -> LossSpec:
    return LossSpec((), f"{reason}. Keep mmdet's {class_name} there.")


def _require_reduction(reduction: str, **specs: LossSpec) -> dict[str, LossSpec]:
    return {name: spec.require_options(reduction=reduction) for name, spec in specs.items()}


SCORES = LossSpec(('class',), 'receives class scores. Use a loss like mmdet.ClsCrossEntropyLoss.')
SIGMOID = SCORES.require_options(use_sigmoid=True)
SOFTMAX = SCORES.require_options(use_sigmoid=False)
MASKS = SIGMOID._replace(families=('class', 'dice'))
CLASS_MASKS = MASKS.require_options(use_mask=True)
WITH_QUALITY = SCORES._replace(families=('class', 'quality'))
BOXES = LossSpec(('iou', 'coordinate'), 'receives boxes. Use BoxIoULoss or BoxCoordLoss.')
COORDINATES = LossSpec(('coordinate',), 'requires a loss per coordinate. Use BoxCoordLoss.')
PER_BOX = LossSpec(('iou',), 'requires one loss per box. Use BoxIoULoss.')
EMBEDDING_SPEC = LossSpec(
    ('embedding',), 'receives embeddings. Use AMSoftmaxLoss or BatchHardTripletLoss.'
)
_QUALITY = LossSpec(('quality',), 'receives (label, score) targets. Use ClsQualityFocalLoss.')
_HEAT_MAP = LossSpec(('heat',), 'receives heat maps. Use ClsGaussianFocalLoss.')
_DICE = LossSpec(('dice',), 'requires one loss per mask. Use MaskDiceLoss.')
_ACTIVATED_DICE = _DICE.require_options(activated=True)
_BINS = LossSpec(('bins',), 'receives distance distributions. Use BoxDistributionFocalLoss.')
_UNUSED = _require_stock('is never called')
_MATCHES = _require_stock('receives instance matches')

# The spec of each loss attribute in all heads of mmdet, unless `HEAD_SPECS` overrides it.
_COMMON_SPECS = {
    'loss_cls': SCORES,
    'loss_mask': _DICE,
    'loss_dice': _DICE,
    'loss_point': CLASS_MASKS,
    'loss_seg': SOFTMAX._replace(defaults={'ignore_index': 255}),
    'loss_triplet': EMBEDDING_SPEC,
    'initial_loss_cls': SIGMOID.require_options(activated=True),
    **dict.fromkeys(['loss_centerness', 'loss_conf', 'loss_obj', 'loss_loc', 'loss_xy'], SIGMOID),
    **dict.fromkeys(['loss_bbox_cls', 'loss_grid', 'loss_segm'], SIGMOID),
    **dict.fromkeys(['loss_bbox', 'loss_iou', 'loss_shape'], BOXES),
    **dict.fromkeys(['loss_bbox_init', 'loss_bbox_refine'], BOXES),
    **dict.fromkeys(['loss_bbox_reg', 'loss_l1', 'loss_offset', 'loss_wh'], COORDINATES),
    **dict.fromkeys(['loss_centripetal_shift', 'loss_guiding_shift'], COORDINATES),
    **dict.fromkeys(['loss_heatmap', 'loss_center_heatmap'], _HEAT_MAP),
    'loss_dfl': _BINS,
    'loss_ld': _require_stock("receives a teacher's distributions"),
    **dict.fromkeys(['loss_embedding', 'loss_track', 'loss_track_aux'], _MATCHES),
}

# By class in mmdet.models. A head merges the rows of all its base classes; later rows override.
HEAD_SPECS: dict[str, Mapping[str, object]] = {
    'AnchorHead': dict(uses_focal_loss=True),
    'AutoAssignHead': dict(loss_cls=_UNUSED, loss_bbox=PER_BOX, loss_centerness=_UNUSED),
    'BBoxHead': dict(background='last', uses_custom_activation=True),
    'CenterNetUpdateHead': dict(loss_cls=_HEAT_MAP, loss_bbox=PER_BOX, uses_stride_units=True),
    'CondInstBboxHead': dict(loss_cls=SIGMOID),
    'DecoupledSOLOHead': dict(loss_mask=_ACTIVATED_DICE),
    'DDODHead': dict(loss_cls=SIGMOID, loss_iou=SIGMOID, always_decodes=True),
    'DETRHead': dict(
        loss_bbox=LossSpec(('coordinate',), 'receives cxcywh boxes. Set loss_iou instead.'),
        loss_cls=WITH_QUALITY,
        uses_focal_loss=True,
    ),
    'DIIHead': dict(loss_bbox=COORDINATES, uses_custom_activation=False, uses_focal_loss=True),
    'DynamicRoIHead': {'bbox_head.loss_bbox': _require_stock('has a dynamic beta', 'SmoothL1Loss')},
    'FCNMaskHead': dict(loss_mask=CLASS_MASKS),
    'roi_heads.mask_heads.dynamic_mask_head.DynamicMaskHead': dict(loss_mask=_ACTIVATED_DICE),
    'FoveaHead': dict(loss_bbox=COORDINATES),
    'FreeAnchorRetinaHead': dict(loss_cls=_UNUSED, loss_bbox=COORDINATES),
    'FSAFHead': _require_reduction('none', loss_cls=SIGMOID, loss_bbox=BOXES),
    'GFLHead': dict(loss_cls=_QUALITY, always_decodes=True, uses_stride_units=True),
    'GroundingDINOHead': dict(loss_cls=SIGMOID),
    'LinearReIDHead': dict(
        loss_cls=SOFTMAX._replace(hint="receives class scores. Use type='EmbeddingReIDHead'.")
    ),
    'MaskFormerHead': dict(loss_cls=SOFTMAX, loss_mask=SIGMOID, background='last'),
    'MaskIoUHead': dict(loss_iou=COORDINATES),
    'roi_heads.bbox_heads.multi_instance_bbox_head.MultiInstanceBBoxHead': dict(
        _require_reduction('none', loss_cls=SOFTMAX, loss_bbox=COORDINATES), background='first'
    ),
    'MultiInstanceRoIHead': dict(required_sampler='MultiInsRandomSampler'),
    'PAAHead': dict(loss_cls=SIGMOID, loss_bbox=PER_BOX, selects_anchors_by_loss=True),
    'PISARetinaHead': dict(loss_bbox=COORDINATES),
    'PISARoIHead': dict(unpacks_neg_weights=True),
    'RepPointsHead': dict(loss_bbox=_UNUSED, uses_stride_units=True),
    'GARPNHead': dict(uses_focal_loss=False),
    'RPNHead': dict(uses_focal_loss=False),
    'RTMDetHead': dict(loss_cls=_QUALITY, loss_centerness=_UNUSED, always_decodes=True),
    'dense_heads.rtmdet_ins_head.RTMDetInsHead': dict(
        loss_mask=MASKS, avg_factor_counts_masks=True
    ),
    'SABLHead': dict(loss_cls=SOFTMAX),
    'SOLOHead': dict(loss_cls=SIGMOID),
    'SparseRoIHead': dict(required_sampler='PseudoSampler'),
    'TOODHead': dict(
        loss_cls=_QUALITY.require_options(activated=True),
        loss_centerness=_UNUSED,
        always_decodes=True,
        uses_stride_units=True,
    ),
    'VFNetHead': dict(loss_cls=WITH_QUALITY.require_options(use_sigmoid=True)),
    'YOLACTHead': _require_reduction('none', loss_cls=SOFTMAX),
    'YOLOFHead': dict(loss_cls=SIGMOID, always_decodes=True),
    'YOLOV3Head': _require_reduction(
        'sum', loss_cls=SIGMOID, loss_conf=SIGMOID, loss_xy=SIGMOID, loss_wh=COORDINATES
    ),
    'YOLOXHead': _require_reduction(
        'sum', loss_cls=SIGMOID, loss_obj=SIGMOID, loss_bbox=BOXES, loss_l1=COORDINATES
    ),
}


# For heads outside mmdet: by a pattern for the class name of the constructor's default loss.
_SPECS_BY_DEFAULT_LOSS = {
    'CrossEntropyLoss|FocalLoss|VarifocalLoss': WITH_QUALITY,
    'QualityFocalLoss': _QUALITY,
    'GaussianFocalLoss': _HEAT_MAP,
    'DistributionFocalLoss': _BINS,
    '.*IoULoss': BOXES,
    'L1Loss|SmoothL1Loss|MSELoss': COORDINATES,
    '.*': LossSpec(get_args(Family), ''),
}


def _infer_loss_spec(head: object, name: str, config: Mapping[str, Any]) -> LossSpec:
    """The conventions that `config`, the default of the constructor parameter `name`, implies."""
    class_name = getattr(config['type'], '__name__', str(config['type'])).rpartition('.')[2]
    if config.get('return_iou') or config.get('bbox_format', 'xyxy') != 'xyxy':
        return LossSpec((), f'uses return_iou or bbox_format of {class_name}. Keep that loss.')
    spec = next(x for key, x in _SPECS_BY_DEFAULT_LOSS.items() if re.fullmatch(key, class_name))
    if spec is COORDINATES and hasattr(head, 'reg_decoded_bbox'):
        spec = BOXES
    head_reads_use_sigmoid = name == 'loss_cls' and hasattr(head, 'use_sigmoid_cls')
    if 'use_sigmoid' in config and not head_reads_use_sigmoid:
        spec = spec._replace(defaults={'use_sigmoid': config['use_sigmoid']})
    if config.get('reduction', 'mean') != 'mean':
        spec = spec.require_options(reduction=config['reduction'])
    return spec.require_options(**{x: True for x in ('activated', 'use_mask') if config.get(x)})


def _derives_from(head: object, package: str) -> bool:
    return any(cls.__module__.startswith(package) for cls in type(head).__mro__)


def _has_custom_loss_method(head: object) -> bool:
    names = (name for cls in type(head).__mro__ if not is_stock_class(cls) for name in vars(cls))
    return not hasattr(head, 'LOSS_SPECS') and any(name.startswith('loss') for name in names)


def _infer_loss_specs(head: object) -> dict[str, LossSpec]:
    """The specs of a head with a custom loss method (mmyolo's, mmrotate's or a user's).

    Such a head declares its conventions only in the default loss configs of its constructors.
    """
    if not _has_custom_loss_method(head) or _derives_from(head, 'mmseg.'):
        return {}
    defaults: dict[str, object] = {}
    for cls in reversed(type(head).__mro__):
        if not is_stock_class(cls) and inspect.isfunction(init := vars(cls).get('__init__')):
            defaults |= {k: x.default for k, x in inspect.signature(init).parameters.items()}
    configs = {k: x for k, x in defaults.items() if isinstance(x, Mapping) and 'type' in x}
    return {k: _infer_loss_spec(head, k, x) for k, x in configs.items() if k != 'loss_decode'}


def get_head_spec(head: object) -> DetectionHeadSpec:
    rows: list[Mapping[str, Any]] = []
    if _derives_from(head, 'mmdet.models.'):
        rows = [x for k, x in HEAD_SPECS.items() if is_stock_instance(head, f'mmdet.models.{k}')]
        rows = [_COMMON_SPECS, *rows, getattr(head, 'LOSS_SPECS', {})]
    rows.append(_infer_loss_specs(head))
    merged = {key: value for row in rows for key, value in row.items()}
    flags = {key: merged.pop(key) for key in DetectionHeadSpec._fields if key in merged}
    return DetectionHeadSpec(merged, **flags)


def _find_iou_loss_violations(
    head: object, name: str, loss: object, spec: DetectionHeadSpec
) -> Iterator[str]:
    if name == 'bbox_head.loss_bbox' and spec.unpacks_neg_weights:
        if (getattr(head, 'train_cfg', None) or {}).get('carl'):
            yield 'CARL requires a loss per coordinate. Use BoxCoordLoss, or remove train_cfg.carl.'
    elif '.' not in name and not getattr(loss, 'assume_decoded', False):
        decodes = getattr(head, 'reg_decoded_bbox', True) or spec.always_decodes
        if name == 'loss_bbox' and not decodes:
            yield 'loss_bbox would receive encoded deltas, not boxes. Set reg_decoded_bbox=True.'
        if (kind := getattr(loss, 'kind', None)) not in ('nwd', 'mpdiou'):
            return
        problem = f'kind={kind!r} requires pixel coordinates, but {name}'
        if spec.uses_stride_units or getattr(head, 'norm_on_bbox', False):
            yield f"{problem} receives stride units. Use a scale-invariant kind, such as 'diou'."
        elif name in _infer_loss_specs(head):
            yield f"{problem} has unknown units. Use kind='diou', or assume_decoded=True if pixels."


def find_incompatibilities(
    head: object, name: str, loss: object, family: Family | None
) -> list[str]:
    """The error messages for `loss`, fused or stock, as the attribute `name` of `head`."""
    spec = get_head_spec(head)
    reasons: list[str] = []
    enforced_specs = _infer_loss_specs(head) if _has_custom_loss_method(head) else spec.loss_specs
    if name in enforced_specs:
        reasons += enforced_specs[name].find_violations(name, loss, family)
    flag = {'loss_cls': 'with_cls', 'loss_bbox': 'with_reg'}.get(name)
    if flag and getattr(head, flag, True) is False:
        reasons.append(f'{name} is never called with {flag}=False. Remove {name}.')
    if family == 'iou':
        reasons += _find_iou_loss_violations(head, name, loss, spec)
    use_sigmoid = getattr(loss, 'use_sigmoid', None)
    is_class_loss = name == 'loss_cls' and family in ('class', 'quality')
    if is_class_loss and getattr(head, 'use_sigmoid_cls', use_sigmoid) != use_sigmoid:
        reasons.append(
            'the head reads use_sigmoid from the config, with the default False. '
            f'Set use_sigmoid={use_sigmoid} in loss_cls.'
        )
    return [format_incompatibility(loss, head, reason) for reason in reasons]
