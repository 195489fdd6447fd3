"""Each replacement beside its stock class, on seeded random options and unusual inputs.

A sample is compared unless stock crashes or is not finite on it. tests/det/test_assigners.py does
the same for the assigners, and docs/accelerating.md lists the differences.
"""

import copy
import random
import warnings

import pytest
import torch
from mmdet.models import losses as det_losses
from mmdet.models.task_modules import AssignResult, PseudoSampler, assigners
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmloss_ext import accelerate
from mmloss_ext.det.replacements.components import SPECS
from mmloss_ext.kernels import eager
from mmloss_ext.seg.replacements.components import LOSS_SPECS
from tests.seg.helpers import build_head, run_step

SAMPLE_COUNT = 40
COMMON = dict(reduction=['mean', 'sum', 'none'], loss_weight=[1.0, 0.3, 0])
BOTH = [False, True]
DET_OPTIONS = {
    'CrossEntropyLoss': dict(
        use_sigmoid=[True],
        class_weight=[None, [0.5, 2, 0, 1]],
        avg_non_ignore=[False, False, True],
        ignore_index=[None, None, None, 1],
    ),
    'FocalLoss': dict(gamma=[2.0, 1.0, 1.5, 0.0], alpha=[0.25, 0.0, 1.0], activated=BOTH),
    'QualityFocalLoss': dict(beta=[2.0, 1.0, 1.5], activated=BOTH),
    'VarifocalLoss': dict(alpha=[0.75, 0.0], gamma=[2.0, 1.0, 1.5], iou_weighted=BOTH),
    'GaussianFocalLoss': dict(
        alpha=[2.0, 1.5], gamma=[4.0, 1.0], pos_weight=[1.0, 0.25], neg_weight=[1.0, 0.75]
    ),
    'DistributionFocalLoss': {},
    'DiceLoss': dict(activate=BOTH, naive_dice=BOTH, eps=[1e-3, 1.0]),
    'L1Loss': {},
    'MSELoss': {},
    'SmoothL1Loss': dict(beta=[1.0, 0.11]),
    'IoULoss': dict(mode=['linear', 'square', 'log'], eps=[1e-6, 0.01]),
    **{f'{kind}Loss': dict(eps=[1e-6, 0.01]) for kind in ('GIoU', 'DIoU', 'CIoU')},
}
CLASS_WEIGHTS = [None, [0.5, 2.0, 1.3], [1.0, 0.0, 3.0]]
SEG_OPTIONS = {
    'CrossEntropyLoss': dict(
        use_sigmoid=BOTH,
        class_weight=[*CLASS_WEIGHTS, None, [2.0]],
        avg_non_ignore=BOTH,
        reduction=['mean', 'sum'],
    ),
    'OhemCrossEntropy': dict(thres=[0.7, 0.05], min_kept=[1, 30, 999], class_weight=CLASS_WEIGHTS),
    'FocalLoss': dict(gamma=[2.0, 1.0], alpha=[0.5, 0.2], reduction=['mean', 'sum']),
    'DiceLoss': dict(
        use_sigmoid=BOTH,
        activate=BOTH,
        naive_dice=BOTH,
        eps=[1e-3, 2.0],
        ignore_index=[255, None, 0],
        reduction=['mean', 'sum'],
    ),
    'TverskyLoss': dict(smooth=[1, 9], class_weight=CLASS_WEIGHTS, ignore_index=[255, 255, 0]),
    'LovaszLoss': dict(
        loss_type=['multi_class', 'multi_class', 'binary'],
        classes=['present', 'all', [0, 2]],
        per_image=[True, True, False],
        class_weight=CLASS_WEIGHTS,
        reduction=['mean', 'sum', 'none'],
    ),
    'BoundaryLoss': {},
}
COST_OPTIONS = {
    'FocalLossCost': dict(alpha=[0.25, 0.6], gamma=[2, 1.5], eps=[1e-12, 1e-3], weight=[1.0, 2.0]),
    'BBoxL1Cost': dict(box_format=['xyxy', 'xywh'], weight=[1.0, 5.0]),
    'IoUCost': dict(iou_mode=['iou', 'giou', 'iof'], weight=[1.0, 2.0]),
}


@pytest.fixture(autouse=True)
def fused_torch_backend(torch_backend, monkeypatch):
    """Replacements run only on a fused backend, whose kernels would take long to compile."""
    monkeypatch.setattr(eager, 'IS_FUSED', True)
    monkeypatch.setattr('mmloss_ext.integration.patching.print_log', lambda line, logger: None)
    # Otherwise each `accelerate` would parse the stock sources again.
    monkeypatch.setattr('mmloss_ext.seg.patching.verify_code.cache_clear', lambda: None)


def sample_options(choices):
    return {name: random.choice(values) for name, values in choices.items()}


def assert_equal_on_samples(create_sample, min_fraction=0.5):
    """`create_sample` returns a stock module, a function that runs one, and a description."""
    failures, compared_count = [], 0
    for seed in range(SAMPLE_COUNT):
        random.seed(seed)
        torch.manual_seed(seed)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter('ignore')
                stock, run_module, description = create_sample()
                expected = run_module(copy.deepcopy(stock))
        except (AssertionError, AttributeError, IndexError, RuntimeError, ValueError):
            continue
        if not all(tensor.isfinite().all() for tensor in expected):
            continue
        compared_count += 1
        try:
            assert_close(run_module(accelerate(stock)), expected, rtol=2e-4, atol=2e-5)
        except Exception as error:
            failures.append(f'seed {seed}, {description}: {error!r:.260}')
    assert not failures, '\n'.join(failures)
    assert compared_count >= min_fraction * SAMPLE_COUNT


def sample_boxes(count, kind):
    corners = 40 * torch.rand(count, 2)
    boxes = torch.cat([corners, corners + 1 + 30 * torch.rand(count, 2)], 1)
    if kind == 'whole numbers':
        return (boxes / 8).round() * 8
    if kind == 'no area':
        boxes[::2, 2] = boxes[::2, 0]
    return boxes.roll(2, 1) if kind == 'swapped corners' else boxes


def sample_det_inputs(name, loss, count):
    """Returns the prediction, the target, the shapes that a weight may have, and a description."""
    if 'IoU' in name:
        kind = random.choice(['plain', 'whole numbers', 'no area', 'swapped corners', 'equal'])
        pred = sample_boxes(count, kind)
        target_kind = 'plain' if kind == 'swapped corners' else kind
        target = pred.clone() if kind == 'equal' else sample_boxes(count, target_kind)
        return pred, target, [(count,), (count, 4)], kind
    scale = random.choice([0, 1, 1, 12, 150])
    pred, uniform = scale * torch.randn(count, 4), torch.rand(count, 4)
    takes_scores = getattr(loss, 'activated', not getattr(loss, 'activate', True))
    pred = pred.sigmoid() if takes_scores or name == 'GaussianFocalLoss' else pred
    labels, soft = torch.randint(5, (count,)), uniform.round(decimals=1) * (uniform > 0.5)
    by_row, by_element = [(count,)], [(count, 4), (count, 1)]
    targets = {
        'CrossEntropyLoss': [
            ('labels', labels, by_row),
            ('negative labels', labels - 2, by_row),
            ('soft', soft, by_element),
            ('negative soft', soft - (uniform < 0.2) * 100, by_element),
        ],
        'FocalLoss': [('labels', labels, by_row + by_element), ('soft', soft, by_element)],
        'QualityFocalLoss': [('labels', (labels, soft[:, 0]), by_row), ('soft', soft, by_row)],
        'DistributionFocalLoss': [
            ('between bins', 2.9 * uniform[:, 0], by_row),
            ('on a bin', (labels % 3).float(), by_row),
        ],
        'DiceLoss': [('soft', soft, by_row), ('empty masks', 0 * soft, by_row)],
    }
    default = [('soft', soft, by_element), ('zeros', 0 * soft, by_element)]
    kind, target, weight_shapes = random.choice(targets.get(name, default))
    return pred, target, weight_shapes, f'{kind} at scale {scale}'


@pytest.mark.parametrize('name', DET_OPTIONS)
def test_detection_loss_equals_stock(name):
    def create_sample():
        options = sample_options(COMMON | DET_OPTIONS[name])
        loss = getattr(det_losses, name)(**options)
        count = random.choice([0, 1, 4, 9, 9, 9])
        pred, target, weight_shapes, kind = sample_det_inputs(name, loss, count)
        weight = torch.rand(random.choice(weight_shapes)).round(decimals=1)
        call = sample_options(
            dict(
                weight=[None, weight, weight, 0 * weight],
                avg_factor=[None, None, None, 7, 0, torch.tensor(2.5), torch.tensor(1e-7)],
                reduction_override=[None, 'none', 'mean'],
            )
        )
        if (call['reduction_override'] or options['reduction']) == 'sum':
            call['avg_factor'] = None

        def run_module(holder):
            leaf = pred.clone().requires_grad_()
            value = holder.loss(leaf, target, **call)
            if not count or (call['weight'] is not None and not call['weight'].any()):
                value = value.sum()  # a listed difference: some stock losses then return a scalar
            if kind == 'whole numbers':  # a listed difference: the subgradient where edges touch
                return [value]
            return value, *torch.autograd.grad(value.sum(), leaf)

        return torch.nn.ModuleDict({'loss': loss}), run_module, f'{count} {kind} {options} {call}'

    assert_equal_on_samples(create_sample)


@pytest.mark.parametrize('name', COST_OPTIONS)
def test_match_cost_equals_stock(name):
    def create_sample():
        options = sample_options(COST_OPTIONS[name])
        holder = torch.nn.Module()
        holder.assigner = assigners.HungarianAssigner(
            dict(type=getattr(assigners, name), **options)
        )
        kind = random.choice(['plain', 'whole numbers', 'no area'])
        count, scale = random.choice([0, 1, 5]), random.choice([0, 1, 4, 150])
        pred = InstanceData(bboxes=sample_boxes(7, kind), scores=scale * torch.randn(7, 3))
        gt = InstanceData(bboxes=sample_boxes(count, kind), labels=torch.randint(3, (count,)))

        def run_module(holder):
            return [holder.assigner.match_costs[0](pred, gt, img_meta={'img_shape': (60, 80)})]

        return holder, run_module, f'{count} {kind} at scale {scale} {options}'

    assert_equal_on_samples(create_sample)


def test_pseudo_sampler_equals_stock():
    def create_sample():
        holder = torch.nn.Module()
        holder.sampler = PseudoSampler()
        count = random.choice([0, 1, 5])
        gt_indices = torch.randint(-1, count + 1, (random.choice([0, 12]),))
        assigned = AssignResult(count, gt_indices, None, gt_indices % 3)
        pred = InstanceData(priors=sample_boxes(len(gt_indices), 'plain'))
        gt = InstanceData(bboxes=sample_boxes(count, 'plain'))

        def run_module(holder):
            result = vars(holder.sampler.sample(assigned, pred, gt))
            return [torch.as_tensor(result[key]) for key in sorted(result)]

        return holder, run_module, f'{count} boxes'

    assert_equal_on_samples(create_sample)


def sample_labels(num_classes, ignore_index):
    labels = torch.randint(num_classes, (2, 11, 13))
    kind = random.choice(['plain', 'ignored pixels', 'ignored image', 'one class'])
    if kind == 'ignored pixels':
        labels[torch.rand(labels.shape) < 0.3] = ignore_index
    elif kind == 'ignored image':
        labels[0] = ignore_index
    elif kind == 'one class':
        labels[:] = 1
    return labels, kind


@pytest.mark.parametrize('name', [*SEG_OPTIONS, 'OHEMPixelSampler'])
def test_segmentation_component_equals_stock(name):
    def create_sample():
        loss_name = 'CrossEntropyLoss' if name == 'OHEMPixelSampler' else name
        loss = sample_options(
            SEG_OPTIONS[loss_name] | dict(type=[loss_name], loss_weight=[1.0, 0.4])
        )
        options = sample_options(dict(align_corners=BOTH, ignore_index=[255, 255, 255, 0, -1]))
        is_binary = loss.get('loss_type') == 'binary' or random.random() < 0.2
        if name == 'OHEMPixelSampler':
            mining = dict(type=[name], thresh=[None, 0.7, 0.1], min_kept=[2, 30, 999])
            options['sampler'] = sample_options(mining)
        # Saturated scores tie, and a tie in a ranking is a listed difference.
        is_ranked = name in ('OhemCrossEntropy', 'OHEMPixelSampler', 'LovaszLoss')
        scale = random.choice([0.5, 2] if is_ranked else [1, 12, 150])
        if name in ('OhemCrossEntropy', 'BoundaryLoss'):  # an ordinary head cannot call them
            ohem = loss if name == 'OhemCrossEntropy' else 'OhemCrossEntropy'
            boundary = loss if name == 'BoundaryLoss' else 'BoundaryLoss'
            head = build_head('CrossEntropyLoss', ohem, boundary, ohem, type='PIDHead', **options)
            logits = (*2 * torch.randn(2, 2, 3, 7, 8), scale * torch.randn(2, 1, 7, 8) + 1)
        else:
            options |= dict(num_classes=2, out_channels=1, threshold=0.5) if is_binary else {}
            head = build_head(loss, **options)
            logits = scale * torch.randn(2, head.out_channels, 7, 8)
        labels, kind = sample_labels(head.num_classes, head.ignore_index)

        def run_module(head):
            results, gradients = run_step(head, logits, labels)
            return [*(results[key] for key in sorted(results)), *gradients]

        return head, run_module, f'{kind} at scale {scale} {loss} {options}'

    # mmseg's FocalLoss runs on a CPU only in some releases.
    assert_equal_on_samples(create_sample, min_fraction=0 if name == 'FocalLoss' else 0.3)


def test_every_replaced_loss_and_cost_has_samples():
    det_names = {cls.__name__ for cls in SPECS if not cls.__name__.endswith('Assigner')}
    assert det_names == {*DET_OPTIONS, *COST_OPTIONS, 'PseudoSampler'}
    assert {cls.__name__ for cls in LOSS_SPECS} == SEG_OPTIONS.keys()


@pytest.mark.parametrize('calculator', [dict(dtype='fp16', scale=512.0), dict(type='BoxOverlaps')])
def test_assigner_with_custom_iou_calculator_is_skipped(calculator):
    holder = torch.nn.Module()
    holder.assigner = assigners.MaxIoUAssigner(
        0.5, 0.4, iou_calculator=dict(type='BboxOverlaps2D') | calculator
    )
    assert type(accelerate(holder).assigner) is assigners.MaxIoUAssigner


@pytest.mark.parametrize('option', [dict(avg_non_ignore=True), dict(ignore_index=1)], ids=str)
def test_cross_entropy_keeps_options_for_ignored_labels(option):
    stock = det_losses.CrossEntropyLoss(use_sigmoid=True, **option)
    accelerated = accelerate(torch.nn.ModuleDict({'loss': copy.deepcopy(stock)})).loss
    logits, labels = torch.linspace(-2, 3, 12).reshape(4, 3), torch.tensor([0, -1, 1, 2])
    assert_close(accelerated(logits, labels), stock(logits, labels))
