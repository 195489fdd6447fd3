"""Each loss in each loss attribute of each head of both zoos is correct, or is rejected."""

import copy
import re
import warnings
from contextlib import suppress
from itertools import islice

import pytest
import torch
from mmengine.config import ConfigDict

from mmloss_ext import nn, stock_config
from mmloss_ext.check import synthetic
from mmloss_ext.check.config_tree import get_type_name
from mmloss_ext.check.dry_run import DryRun, isolate_message_hub
from mmloss_ext.check.head_builder import use_scope
from tests import zoo
from tests.det.helpers import shrink_config_in_place
from tests.det.test_heads import EQUIVALENTS

pytestmark = [pytest.mark.slow, pytest.mark.sweep, pytest.mark.usefixtures('torch_backend')]
CLASS_LOSSES = ['ClsCrossEntropyLoss', 'ClsFocalLoss', 'ClsGHMLoss', 'ClsOhemLoss']
LOSS_CONFIGS = [
    *(dict(type=name) for name in CLASS_LOSSES),
    *(dict(type='BoxIoULoss', kind=kind) for kind in ('giou', 'wiou', 'nwd')),
    dict(type='BoxIoULoss', kind='mpdiou', image_size=(256, 256)),
    *(dict(type='BoxCoordLoss', kind=kind) for kind in ('l1', 'ghm')),
    dict(type='BatchHardTripletLoss'),
    *(
        dict(type=name)
        for name in ('ClsGaussianFocalLoss', 'BoxDistributionFocalLoss', 'MaskDiceLoss')
    ),
    *(dict(type=name) for name in ('ClsQualityFocalLoss', 'ClsMALLoss')),
    dict(type='mmseg.PixelCrossEntropyLoss'),
]
COPIED_OPTIONS = 'beta', 'mode', 'gamma', 'alpha', 'naive_dice', 'pos_weight', 'neg_weight'
CONVENTIONS = 'reduction', 'use_sigmoid', 'activated', 'use_mask'


def get_head_signatures(model):
    return {
        (get_type_name(node), node.get('reg_decoded_bbox'), node.get('norm_on_bbox'))
        for _, node in zoo.list_heads(model)
    }


def run_recipe_step(cfg, registries):
    """Returns a dry run of the reduced config, and the recorded calls of all its losses."""
    if 'teacher_config' in cfg.model:
        cfg.model.teacher_config = stock_config('mmdet::gfl_r50_fpn_1x_coco')
    if 'language_model' in cfg.model or 'BoxInst' in cfg.model.type:
        return None, None  # they require additional packages
    narrow, shallow = (copy.deepcopy(cfg.model) for _ in range(2))
    shrink_config_in_place(narrow)
    shrink_config_in_place(shallow, widths=False)
    for model, attempt_count in (narrow, 1), (shallow, 1), (cfg.model, 2):
        for model_cfg, size in islice(synthetic.iter_model_configs(model), attempt_count):
            with suppress(Exception):
                dry_run = DryRun('model', copy.deepcopy(model_cfg), size, cfg, registries)
                dry_run.model_cfg = model_cfg  # the original: some heads mutate their config
                if 'YOLOX' in str(model_cfg):
                    dry_run.hook_names.add('YOLOXModeSwitchHook')
                dry_run.components = {
                    k: [x] for k, x in dry_run.modules.items() if 'loss' in k.rpartition('.')[2]
                }
                with dry_run.record_calls() as calls:
                    for is_late in dry_run.get_phases():
                        dry_run.run_step(is_late)
                return dry_run, calls
    return None, None


def infer_box_units(calls):
    """'pixels' or 'scaled' if the targets are the batch's boxes, and otherwise None."""
    rows = []
    for args, kwargs, _ in calls:
        target, weight = args[1], args[2] if len(args) > 2 else kwargs.get('weight')
        if not isinstance(target, torch.Tensor) or target.shape[-1:] != (4,):
            return None
        if weight is not None and len(target):
            target = target[weight.reshape(len(target), -1).any(1)]
        rows.append(target.detach().reshape(-1, 4))
    sides, gt_sides = (x[:, 2:] - x[:, :2] for x in (torch.cat(rows), synthetic._BOXES))
    scales = sides[:, None] / gt_sides
    is_box = (scales[..., 0] > 0) & scales[..., 0].isclose(scales[..., 1], 1e-3)
    if is_box.any(1).float().mean() < 0.7:  # CenterNet also learns from points outside a box
        return None
    return 'pixels' if (scales - 1).abs().lt(1e-3).all(2).any(1).all() else 'scaled'


def build_reference_call(config, stock, args, kwargs):
    """The `mmloss_ext.nn` module and its arguments, with the conventions of the `stock` loss."""
    options = {key: value for key, value in config.items() if key != 'type'}
    known = getattr(nn, config['type']).OPTIONS
    options |= {
        key: getattr(stock, key) for key in CONVENTIONS if key in known and hasattr(stock, key)
    }
    if getattr(stock, 'activated', False) or not getattr(stock, 'activate', True):
        options['activated'] = True  # which fails for a loss that does not accept probabilities
    if type(stock).__name__ == 'DiceLoss' and 'use_sigmoid' in known:
        options['use_sigmoid'] = True
        kwargs = kwargs | {'avg_factor': kwargs['avg_factor'] * args[1][0].numel()}
    if getattr(stock, 'use_mask', False):
        pred, target, labels = args
        args = pred[range(len(pred)), labels], target
        options |= {'use_sigmoid': True} if 'use_sigmoid' in known else {}
    if getattr(stock, 'ignore_index', None) is not None:
        kwargs = kwargs | dict(ignore_index=stock.ignore_index, avg_factor=args[1].numel())
    return getattr(nn, config['type'])(**options), args, kwargs


def assert_loss_is_correct(loss, config, stock, calls, is_replacement):
    assert calls, 'the head never calls the loss'
    is_box = 'IoU' in type(stock).__name__ or type(stock).__name__.endswith(
        ('L1Loss', 'MSELoss', 'GHMR')
    )
    assert is_box == (config['type'] in ('BoxIoULoss', 'BoxCoordLoss')), 'the loss family differs'
    if config['type'] == 'BoxIoULoss':
        units = infer_box_units(calls)
        assert units, 'the targets are not boxes'
        assert units == 'pixels' or config['kind'] not in ('nwd', 'mpdiou'), 'not pixel units'
    for args, kwargs, result in calls:
        actual = loss.eval()(*args, **kwargs)
        assert actual.isfinite().all()
        # Only FSAF accepts both a loss per box and a loss per coordinate.
        is_either = kwargs.get('avg_factor') and stock.reduction == 'none' and is_box
        assert is_either or actual.numel() == result.numel() or not result.any(), 'shape mismatch'
        reference, *call = build_reference_call(config, stock, args, kwargs)
        is_ranking = getattr(loss, 'selects_anchors_by_loss', False) and kwargs.get(
            'reduction_override'
        )
        if not is_ranking and getattr(loss, 'background', None) is None:
            torch.testing.assert_close(actual, reference.eval()(*call[0], **call[1]))
        if is_replacement and actual.numel() == result.numel():
            actual = actual.reshape(result.shape) * stock.loss_weight
            torch.testing.assert_close(actual, result, rtol=2e-3, atol=1e-4)


def check_head_losses(key, node, dry_run, calls, registries, errors):
    """Returns the counts of rejected and of accepted losses. Appends to `errors`."""
    counts = [0, 0]
    for attribute, stock in dry_run.modules[key].named_children():
        if f'{key}.{attribute}' not in dry_run.components or attribute == 'loss_decode':
            continue
        stock_config_node = node.get(attribute) or {}
        read_by_head = {
            key: stock_config_node[key] for key in stock_config_node.keys() & {'bg_cls_weight'}
        }
        if attribute == 'initial_loss_cls':
            node = {**node, 'train_cfg': dry_run.model_cfg.train_cfg}
        replacement = EQUIVALENTS.get(type(stock).__name__)
        for config in [*LOSS_CONFIGS, replacement] if replacement else LOSS_CONFIGS:
            copied_options = COPIED_OPTIONS if config is replacement else ()
            config = config | {k: getattr(stock, k) for k in copied_options if hasattr(stock, k)}
            config |= {'eps': stock.eps} if copied_options and 'Dice' in config['type'] else {}
            if (
                'use_sigmoid' in getattr(getattr(nn, config['type'], None), 'OPTIONS', ())
                and attribute == 'loss_cls'
            ):
                config |= {
                    k: stock_config_node[k]
                    for k in stock_config_node.keys() & {'use_sigmoid', 'class_weight'}
                }
            scoped = config | {
                'type': config['type'] if '.' in config['type'] else f'mmdet.{config["type"]}'
            }
            try:
                head = registries.MODELS.build(
                    copy.deepcopy(ConfigDict({**node, attribute: scoped | read_by_head}))
                )
            except Exception as error:
                counts[0] += 1
                if not re.search(
                    f"incompatible|argument '{attribute}'|class_weight|bg_cls|use_sigmoid=False",
                    str(error),
                ):
                    errors.append(f'{node["type"]}.{attribute} {config["type"]}: {error!r}')
                continue
            try:
                if type(loss := getattr(head, attribute)).__module__.startswith('mmloss_ext'):
                    config |= (
                        {'class_weight': loss.class_weight} if 'class_weight' in config else {}
                    )
                    assert_loss_is_correct(
                        loss, config, stock, calls[id(stock)], bool(copied_options)
                    )
                    counts[1] += 1
            except Exception as error:
                reason = str(error).partition('\n')[0]
                errors.append(f'{node["type"]}.{attribute} {config}: {reason}')
    return counts


@pytest.mark.parametrize(('framework', 'shard'), [('mmseg', None), ('mmdet', 0), ('mmdet', 1)])
def test_each_loss_is_correct_or_rejected(framework, shard):
    seen, errors, not_run, counts, selected = set(), [], [], torch.zeros(2), []
    for name, cfg in zoo.load_zoo_configs(framework).items():
        new = get_head_signatures(cfg.model) - seen if 'backbone' in cfg.model else set()
        if new and (framework == 'mmdet' or 'Former' in str(new)):
            selected.append((name, cfg, new))
            seen |= new
    with use_scope(framework) as registries, isolate_message_hub(), warnings.catch_warnings():
        warnings.simplefilter('ignore')
        for name, cfg, new in selected if shard is None else selected[shard::2]:
            dry_run, calls = run_recipe_step(cfg, registries)
            if dry_run is None:
                not_run.append(name.partition('/')[0])
                continue
            for key, node in zoo.list_heads(dry_run.model_cfg):
                if key in dry_run.modules and get_head_signatures({'head': node}) & new:
                    counts += torch.tensor(
                        check_head_losses(key, node, dry_run, calls, registries, errors)
                    )
    print(f'{framework}: {counts.tolist()} rejected and accepted. Not run: {not_run}')
    assert not errors, '\n'.join(errors)
    assert counts.min() > 8
