"""Checks that a detector reads the regions that `LoadIgnoreRegions` loads."""

import copy
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from mmengine.config import Config, ConfigDict
from mmengine.logging import MessageHub
from mmengine.registry import MODELS, TASK_UTILS
from mmengine.structures import InstanceData

from .config_tree import (
    Entry,
    get_option_name,
    get_type_name,
    list_unknown_nodes,
    resolve_class,
    resolve_package,
    walk_config,
)
from .data_sources import STOCK_PACKAGES
from .findings import Finding, make_error
from .isolation import isolate_data_loading

if TYPE_CHECKING:
    from mmdet.models.dense_heads.base_dense_head import BaseDenseHead

_REMOVAL_HINT = 'Remove LoadIgnoreRegions, and annotate the missing objects instead.'
_IMAGE_SIZE = 128
_THRESHOLD = 0.5
_ASSIGNERS_WITHOUT_THRESHOLD = 'CenterRegionAssigner', 'MultiInstanceAssigner'  # always read them


def _list_region_loaders(key: str, node: object) -> list[Entry]:
    return [x for x in walk_config(key, node) if get_type_name(x[1]) == 'LoadIgnoreRegions']


def _accepts_threshold(node: dict) -> bool:
    cls = resolve_class(node, TASK_UTILS)
    return cls is not None and 'ignore_iof_thr' in inspect.signature(cls).parameters


def _get_required_options(assigner: dict) -> dict | None:
    """The options that `assigner` lacks to read the regions, or None if no option would do."""
    if _accepts_threshold(assigner):
        threshold = assigner.get('ignore_iof_thr', -1)
        is_disabled = isinstance(threshold, int | float) and threshold <= 0
        return {'ignore_iof_thr': _THRESHOLD} if is_disabled else {}
    is_stock = resolve_package(assigner, TASK_UTILS) in STOCK_PACKAGES
    if not is_stock or get_type_name(assigner) in _ASSIGNERS_WITHOUT_THRESHOLD:
        return {}
    replacement = {'type': f'Fused{get_type_name(assigner)}', 'ignore_iof_thr': _THRESHOLD}
    return replacement if _accepts_threshold(replacement) else None


def _list_assigners(key: str, node: object) -> list[Entry]:
    entries = walk_config(key, node)
    return [x for x in entries if get_option_name(x[0]).endswith('assigner') and 'type' in x[1]]


def _compute_head_loss(head: 'BaseDenseHead', region: list[float] | None) -> float:
    from mmdet.structures import DetDataSample

    torch.default_generator.manual_seed(0)
    strides = [stride[0] for stride in head.prior_generator.strides]
    channels = head.in_channels
    channels = [channels] * len(strides) if isinstance(channels, int) else channels
    sizes = [-(-_IMAGE_SIZE // stride) for stride in strides]
    features = [torch.randn(1, c, size, size) for c, size in zip(channels, sizes, strict=True)]
    shape = _IMAGE_SIZE, _IMAGE_SIZE
    sample = DetDataSample(metainfo={'img_shape': shape, 'pad_shape': shape})
    box = torch.tensor([[8.0, 8.0, 48.0, 48.0]])
    sample.gt_instances = InstanceData(bboxes=box, labels=torch.tensor([0]))
    sample.ignored_instances = InstanceData(bboxes=torch.tensor(region or []).view(-1, 4))
    losses = head.loss(tuple(features), [sample]).values()
    return sum(float(x.sum()) for loss in losses for x in (loss if type(loss) is list else [loss]))


def _is_unaffected_by_regions(model: dict) -> bool:
    """Whether a one-stage head's loss ignores a region, even with the required options set."""
    train_cfg = ConfigDict(copy.deepcopy(model.get('train_cfg') or {}))
    for _, assigner in _list_assigners('', train_cfg):
        assigner.update(_get_required_options(assigner) or {})
    region = [56.0, -1e4, 1e4, 1e4]  # to the right of the object
    try:
        with torch.no_grad():
            MessageHub.get_current_instance().update_info_dict({'epoch': 0, 'iter': 0})
            options = copy.deepcopy(dict(model['bbox_head'])) | {'train_cfg': train_cfg}
            head = MODELS.build(ConfigDict(options)).eval()
            losses = [_compute_head_loss(copy.deepcopy(head), x) for x in (None, region)]
    except Exception:  # the head needs other inputs, or the dry run reports the cause
        return False
    return losses[0] == losses[1]


def _check_model(key: str, model: dict) -> Iterator[Finding]:
    """`key` is that of the `LoadIgnoreRegions`."""
    assigners = _list_assigners('model', model)
    has_unknown_class = bool(list_unknown_nodes(model))  # which may read the regions itself
    model = model.get('detector') or model  # of a semi-supervised model
    options_by_key = {name: _get_required_options(node) for name, node in assigners}
    unsupported = [x for x in assigners if options_by_key[x[0]] is None and '.rpn' not in x[0]]
    head = model.get('bbox_head') or model.get('roi_head') or model
    lacks_assigner = not assigners and resolve_package(head, MODELS) in STOCK_PACKAGES
    if lacks_assigner or unsupported or _is_unaffected_by_regions(model):
        name = get_type_name(unsupported[0][1] if unsupported else head)
        message = f'{name} cannot read ignore regions. {_REMOVAL_HINT}'
        yield Finding(key, message, is_fault=not has_unknown_class)
        return
    for assigner_key, options in options_by_key.items():
        if options:
            settings = ' and '.join(f'{name}={value!r}' for name, value in options.items())
            message = f'the ignore regions count as background here. Set {settings}.'
            # The RoI head, which classifies the proposals, can read them without the RPN.
            is_proposal_stage = '.rpn' in assigner_key and 'roi_head' in model
            yield Finding(
                assigner_key, message, is_fault=not (is_proposal_stage or has_unknown_class)
            )


def check_ignore_regions(cfg: Config) -> list[Finding]:
    """The assigners and the later pipelines that would train on the regions as background."""
    if not (loaders := _list_region_loaders('train_dataloader', cfg.get('train_dataloader'))):
        return []
    with isolate_data_loading(cfg):
        findings = list(_check_model(loaders[0][0], cfg.model))
    for key, hook in walk_config('custom_hooks', cfg.get('custom_hooks')):
        if 'switch_pipeline' in hook and not _list_region_loaders('', hook['switch_pipeline']):
            problem = 'this pipeline does not load the ignore regions.'
            hint = 'Add LoadIgnoreRegions to it, before LoadAnnotations.'
            findings.append(make_error(f'{key}.switch_pipeline', f'{problem} {hint}'))
    return findings
