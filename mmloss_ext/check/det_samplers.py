"""Rules for the compatibility of a detector's heads and the samplers in its `train_cfg`."""

from collections.abc import Iterator

from mmengine.model import BaseModule
from mmengine.registry import MODELS

from ..det.roi_scoring import RoIScorer
from ..integration.stock import is_stock_class
from .config_tree import Entry, get_type_name, is_stock, list_entries, resolve_class, walk_config
from .det_losses import find_iou_incompatibility
from .findings import Finding, make_error
from .head_builder import build_head

_ROI_MINING_SAMPLERS = (
    'HardRoISampler',
    'OHEMSampler',
    'ScoreHLRSampler',
    'StratifiedHardRoISampler',
)
MINING_SAMPLERS = 'HardPixelSampler', 'OHEMPixelSampler', *_ROI_MINING_SAMPLERS


def _find_ohem_incompatibility(roi_head: BaseModule, bbox_head: BaseModule) -> str | None:
    """Why the stock OHEMSampler cannot rank the RoIs of `roi_head` with `bbox_head`."""
    loss = getattr(bbox_head, 'loss_cls', None)
    is_sigmoid = getattr(loss, 'use_sigmoid', False)
    if is_stock(roi_head, 'PISARoIHead'):
        return 'OHEMSampler crashes in PISARoIHead.'
    if is_stock(roi_head, 'SCNetRoIHead') and bbox_head is not roi_head.bbox_head[-1]:
        return "in SCNet, OHEMSampler ranks this stage's RoIs with the last stage's bbox_head."
    if is_stock(loss, 'SeesawLoss'):
        return 'OHEMSampler crashes with SeesawLoss, or inflates its class counts.'
    if is_sigmoid and is_stock(loss, 'FocalLoss', 'CrossEntropyLoss', 'CrossEntropyCustomLoss'):
        return f'with a sigmoid {type(loss).__name__}, OHEMSampler ranks classes instead of RoIs.'
    return None


def _check_roi_head(head_key: str, head: BaseModule, samplers: list[Entry]) -> Iterator[Finding]:
    is_stock_head = is_stock_class(type(head))
    stage_samplers = getattr(head, 'bbox_sampler', [])
    if not isinstance(stage_samplers, list):
        stage_samplers = [stage_samplers]
    for (key, _), sampler in zip(samplers, stage_samplers, strict=False):
        is_ohem = is_stock(sampler, 'OHEMSampler')
        if is_ohem and (problem := _find_ohem_incompatibility(head, sampler.bbox_head)):
            yield Finding(key, f'{problem} Use HardRoISampler.', is_fault=is_stock_head)
    loss = getattr(getattr(head, 'bbox_head', None), 'loss_bbox', None)
    if problem := find_iou_incompatibility(head, 'bbox_head.loss_bbox', loss):
        yield Finding(f'{head_key}.bbox_head.loss_bbox', problem, is_fault=is_stock_head)


def _check_roi_support(node: dict, samplers: list[Entry]) -> Iterator[Finding]:
    """Report each sampler that mines RoIs, unless the head `node` can score RoIs."""
    cls = resolve_class(node, MODELS)
    for key, sampler in samplers:
        if cls and get_type_name(sampler) in _ROI_MINING_SAMPLERS:
            try:
                RoIScorer(object.__new__(cls), get_type_name(sampler))
            except ValueError as error:
                yield Finding(key, str(error), is_fault=is_stock_class(cls))


def _check_head(
    key: str, node: dict, train_cfg: tuple[str, object], head_findings: list[Finding]
) -> list[Finding]:
    samplers = [
        sampler
        for stage_key, stage in list_entries(*train_cfg)
        for sampler in list_entries(f'{stage_key}.sampler', stage.get('sampler'))
    ]
    if not samplers:
        return []
    if findings := list(_check_roi_support(node, samplers)):
        return findings
    if key.endswith('rpn_head'):
        node = {**node, 'num_classes': 1}  # as the detector sets it
    head = build_head(key, {**node, 'test_cfg': None}, train_cfg)
    if isinstance(head, Finding):
        is_reported = any(finding.key.startswith(key) for finding in head_findings)
        return [] if is_reported and head.key.startswith(key) else [head]
    return list(_check_roi_head(key, head, samplers)) if key.endswith('roi_head') else []


def check_mask_former_samplers(key: str, model: dict) -> Iterator[Finding]:
    """A MaskFormer head matches queries to masks, so no sampler that mines can work in it."""
    head = model.get('decode_head') or model.get('panoptic_head')
    cls = resolve_class(head, MODELS) if isinstance(head, dict) else None
    if not (cls and is_stock_class(cls) and cls.__name__ in ('MaskFormerHead', 'Mask2FormerHead')):
        return
    train_cfg_key = f'{key}.decode_head.train_cfg' if 'decode_head' in model else f'{key}.train_cfg'
    for sampler_key, node in walk_config(key, model):
        if (name := get_type_name(node)) in MINING_SAMPLERS and 'auxiliary_head' not in sampler_key:
            is_read = sampler_key == f'{train_cfg_key}.sampler'
            hint = "Set it to dict(type='mmdet.MaskPseudoSampler')." if is_read else 'Remove it.'
            yield make_error(
                sampler_key,
                f'{cls.__name__} matches queries to masks, and cannot use {name}. {hint} To '
                "emphasize hard pixels, set the head's loss_mask.type='mmdet.ClsFocalLoss'.",
            )


def check_samplers(key: str, model: dict, head_findings: list[Finding]) -> Iterator[Finding]:
    """`head_findings` are those of the model's heads without samplers. They are not repeated."""
    train_cfg = model.get('train_cfg')
    if not isinstance(train_cfg, dict):
        return
    train_cfg_by_head = {
        'rpn_head': (f'{key}.train_cfg.rpn', train_cfg.get('rpn')),
        'roi_head': (f'{key}.train_cfg.rcnn', train_cfg.get('rcnn')),
        'bbox_head': (f'{key}.train_cfg', train_cfg),
    }
    for name, head_train_cfg in train_cfg_by_head.items():
        if isinstance(model.get(name), dict):
            yield from _check_head(f'{key}.{name}', model[name], head_train_cfg, head_findings)
