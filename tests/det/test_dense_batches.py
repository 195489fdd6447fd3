"""Dense heads that handle all images and levels at once, against the stock heads."""

import copy
import pickle
from functools import cache, partial
from math import ceil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from mmdet.models import losses as stock_losses
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from mmengine import Config, MessageHub
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmloss_ext import accelerate, ops, stock_config
from mmloss_ext.benchmark.det_heads import DETECTORS
from mmloss_ext.benchmark.launch_counter import count_work
from mmloss_ext.kernels import eager
from tests.det import helpers
from tests.seg.helpers import PRINT_LOG
from tests.test_budgets import needs_triton

DEVICE = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
HEIGHT, WIDTH, CLASSES = 128, 160, 3
KINDS = ['RPN', 'RetinaNet', 'ATSS', 'GFL', 'TOOD initial', 'TOOD', 'RTMDet', 'YOLOX', 'YOLOX L1']
LOOP_METHODS = {'_get_targets_single', 'loss_by_feat_single'}


@pytest.fixture(autouse=True)
def _treat_torch_backend_as_fused(monkeypatch):
    """Losses are batched only on a fused backend, whose CPU kernels would take long to compile."""
    if DEVICE.type == 'cpu':
        monkeypatch.setenv('MMLOSS_BACKEND', 'torch')
        monkeypatch.setattr(eager, 'IS_FUSED', True)


def get_detector(kind):
    return DETECTORS[kind.split()[0]]


@cache
def load_head_config(name, attribute):
    model = Config.fromfile(stock_config(f'mmdet::{name}')).model
    settings = Config(dict(model[attribute], train_cfg=model.train_cfg.get('rpn', model.train_cfg)))
    settings.merge_from_dict(dict(in_channels=32, feat_channels=32))
    if 'num_classes' in settings:
        settings.merge_from_dict(dict(num_classes=CLASSES, stacked_convs=1))
    return settings


def build_head(kind, overrides=(), device=DEVICE):
    settings = copy.deepcopy(load_head_config(get_detector(kind).config, get_detector(kind).head))
    for key, value in dict(overrides).items():
        if isinstance(value, dict):
            settings[key] = value
        else:
            settings.merge_from_dict({key: value})
    head = helpers.build_module(settings._cfg_dict).to(device)
    head.use_l1 = kind == 'YOLOX L1'
    MessageHub.get_current_instance().update_info('epoch', 0 if 'initial' in kind else 10)
    return head


def make_instances(count, seed, classes):
    boxes = helpers.make_random_boxes(count, seed)
    return InstanceData(bboxes=boxes, labels=(torch.arange(count) + seed) % classes)


def make_inputs(kind, head, box_counts=(5, 0, 9), is_padded=True):
    """Return the head's outputs, and the other arguments of `loss_by_feat`."""
    torch.manual_seed(0)
    device, outputs = next(head.parameters()).device, []
    for index, (channels, make_values) in enumerate(get_detector(kind).outputs):
        channels = (
            channels if index else head.cls_out_channels * getattr(head, 'num_base_priors', 1)
        )
        levels = [
            make_values((len(box_counts), channels, ceil(HEIGHT / x), ceil(WIDTH / x)), x)
            for x, _ in head.prior_generator.strides
        ]
        outputs.append([x.to(device).requires_grad_() for x in levels])
    instances = [
        make_instances(n, k, head.num_classes).to(device) for k, n in enumerate(box_counts)
    ]
    shapes = [(HEIGHT, WIDTH)] * len(box_counts)
    shapes[0] = (96, 128) if is_padded else shapes[0]
    ignored = [make_instances(k % 3, 50 + k, 1).to(device) for k in range(len(box_counts))]
    return outputs, (instances, [{'img_shape': x, 'pad_shape': x} for x in shapes], ignored)


def run_step(head, outputs, annotations):
    """Return the losses, the gradients of their unevenly weighted sum, and the RNG state."""
    torch.manual_seed(1)
    losses = head.loss_by_feat(*outputs, *annotations)
    terms = [
        x for value in losses.values() for x in (value if isinstance(value, list) else [value])
    ]
    total = sum((1 + index) * x for index, x in enumerate(terms))
    gradients = torch.autograd.grad(total, [x for levels in outputs for x in levels])
    return losses, gradients, torch.get_rng_state()


def assert_equal_steps(stock, inputs, head=None, forbidden_methods=()):
    """The accelerated `head` must not call `forbidden_methods`, in any of its classes."""
    head = head or accelerate(copy.deepcopy(stock))
    expected = run_step(stock, *inputs)
    with pytest.MonkeyPatch.context() as patch:
        for cls in type(head).__mro__:
            for name in vars(cls).keys() & forbidden_methods:
                patch.setattr(cls, name, None)
        actual = run_step(head, *inputs)
    assert list(actual[0]) == list(expected[0])
    assert_close(actual, expected, rtol=2e-4, atol=2e-5)
    assert_close(head.state_dict(), stock.state_dict())


@pytest.mark.parametrize('box_counts', [(5, 0, 9), (0, 0), (1,)], ids=str)
@pytest.mark.parametrize('kind', KINDS)
def test_batch_equals_stock(kind, box_counts):
    stock = build_head(kind)
    inputs = make_inputs(kind, stock, box_counts, is_padded=len(box_counts) > 1)
    assert_equal_steps(stock, inputs, forbidden_methods=LOOP_METHODS)


def configure_loss(type_name, **options):
    return dict(type=type_name, **options)


BORDER = {'train_cfg.allowed_border': 24, 'train_cfg.pos_weight': 2}
IGNORE = {'train_cfg.assigner.ignore_iof_thr': 0.3}
SHIFTED_CODER = {
    'bbox_coder.target_means': [0.1, -0.1, 0.2, 0],
    'bbox_coder.target_stds': [9, 3, 4, 5],
}
DECODED = {'reg_decoded_bbox': True, 'loss_bbox': configure_loss('DIoULoss', loss_weight=3.0)}
SOFTMAX = configure_loss('ClsCrossEntropyLoss', use_sigmoid=False, class_weight=[1, 2, 3, 0.5])


@pytest.mark.parametrize(
    ('kind', 'overrides'),
    [
        ('RPN', BORDER | {'train_cfg.sampler.num': 8, 'train_cfg.sampler.neg_pos_ub': 1}),
        ('RetinaNet', BORDER | IGNORE | SHIFTED_CODER | {'loss_cls.loss_weight': 0.3}),
        ('RetinaNet', DECODED | SHIFTED_CODER),
        ('RetinaNet', DECODED | SHIFTED_CODER | {'bbox_coder.add_ctr_clamp': True}),
        ('RetinaNet', {'loss_cls': SOFTMAX, 'loss_bbox': configure_loss('BoxCoordLoss', beta=0.2)}),
        ('RetinaNet', {'loss_cls': configure_loss('ClsFocalLoss', use_sigmoid=False)}),
        ('ATSS', BORDER | IGNORE | {'loss_centerness': configure_loss('ClsCrossEntropyLoss')}),
        ('GFL', BORDER | {'loss_bbox': configure_loss('BoxIoULoss', kind='siou')}),
        ('GFL', {'loss_dfl': configure_loss('BoxDistributionFocalLoss', loss_weight=2)}),
        ('TOOD initial', BORDER),
        ('TOOD', BORDER | {'train_cfg.alpha': 2, 'train_cfg.beta': 3}),
        (
            'RTMDet',
            {'train_cfg.pos_weight': 2, 'loss_cls': configure_loss('ClsMALLoss', use_sigmoid=True)},
        ),
        (
            'YOLOX L1',
            {'loss_cls': configure_loss('ClsFocalLoss'), 'loss_bbox': configure_loss('BoxIoULoss')},
        ),
    ],
)
def test_batch_equals_stock_with_other_options(kind, overrides):
    stock = build_head(kind, overrides)
    assert_equal_steps(stock, make_inputs(kind, stock), forbidden_methods=LOOP_METHODS)


WISE_IOU = {'loss_bbox': configure_loss('BoxIoULoss', kind='wiou', momentum=0.5)}


@pytest.mark.parametrize(
    ('kind', 'overrides'),
    [
        ('RPN', BORDER | {'loss_cls': configure_loss('ClsOhemLoss', use_sigmoid=True)}),
        ('RetinaNet', {'loss_cls': configure_loss('ClsGHMLoss', use_sigmoid=True, momentum=0.5)}),
        ('RetinaNet', {'loss_bbox': configure_loss('BoxCoordLoss', kind='ghm')}),
        ('RetinaNet', {'loss_bbox': configure_loss('GHMR', momentum=0.5)}),
        ('ATSS', {'loss_bbox': configure_loss('FocalEIoULoss')}),
        *((kind, WISE_IOU) for kind in KINDS[3:]),
    ],
)
def test_loss_of_row_sets_gets_stock_calls_after_batched_targets(kind, overrides):
    stock = build_head(kind, overrides)
    assert_equal_steps(stock, make_inputs(kind, stock), forbidden_methods={'_get_targets_single'})


@pytest.mark.parametrize('kind', ['RetinaNet', 'ATSS', 'YOLOX'])
def test_loss_hook_sees_stock_calls(kind):
    stock, calls = build_head(kind), []
    inputs = make_inputs(kind, stock)
    for head in stock, accelerate(copy.deepcopy(stock)):
        calls.append([])
        head.loss_bbox.register_forward_pre_hook(
            lambda *x: calls[-1].append(x[1:]), with_kwargs=True
        )
        run_step(head, *inputs)
    assert calls[0]
    assert_close(*calls, rtol=1e-4, atol=1e-4)


class ScaledCoder(DeltaXYWHBBoxCoder):
    def encode(self, bboxes, gt_bboxes):
        return 2 * super().encode(bboxes, gt_bboxes)


class ScaledLoss(stock_losses.L1Loss):
    def forward(self, pred, *args, **kwargs):
        return len(pred) * super().forward(pred, *args, **kwargs)


def halve_anchors(head):
    class CustomHead(type(head)):
        def get_anchors(self, *args, **kwargs):
            anchors, flags = super().get_anchors(*args, **kwargs)
            return [[x / (1 + k) for x in levels] for k, levels in enumerate(anchors)], flags

    head.__class__ = CustomHead


@pytest.mark.parametrize(
    ('edit', 'reason'),
    [
        (
            lambda x: setattr(x, 'bbox_coder', ScaledCoder()),
            'its bbox_coder is no DeltaXYWHBBoxCoder',
        ),
        (lambda x: setattr(x, 'loss_bbox', ScaledLoss()), 'its loss_bbox is not fused'),
        (
            lambda x: setattr(x.assigner, 'neg_iou_thr', [0, 0.3]),
            'its assigner cannot assign a batch',
        ),
        (halve_anchors, 'it overrides get_anchors'),
    ],
)
def test_custom_component_falls_back_and_is_logged(edit, reason, monkeypatch):
    stock, lines = build_head('RPN'), []
    edit(stock)
    monkeypatch.setattr(PRINT_LOG, lambda line, logger: lines.append(line))
    assert_equal_steps(stock, make_inputs('RPN', stock))
    assert f'loss_by_feat ({reason})' in lines[0]


@pytest.mark.parametrize('kind', KINDS)
def test_divisors_are_averaged_across_ranks_as_in_stock(kind, monkeypatch):
    messages = []

    def add_other_rank(tensor, op):
        messages.append(tensor.clone())
        tensor += 7

    two_ranks = Mock(get_world_size=lambda: 2, all_reduce=add_other_rank)
    monkeypatch.setattr('mmdet.utils.dist_utils.dist', two_ranks)
    stock = build_head(kind)
    assert_equal_steps(stock, make_inputs(kind, stock), forbidden_methods=LOOP_METHODS)
    assert_close(messages[: len(messages) // 2], messages[len(messages) // 2 :], rtol=1e-4, atol=0)


def test_changes_between_steps_take_effect():
    stock = build_head('RetinaNet')
    head, inputs = accelerate(copy.deepcopy(stock)), make_inputs('RetinaNet', stock)
    assert_equal_steps(stock, inputs, head)
    for x in stock, head:
        x.prior_generator.base_anchors[0].mul_(0.8)
        x.loss_cls.gamma, x.loss_bbox.loss_weight, x.assigner.pos_iou_thr = 1.0, 4.0, 0.45
    assert_equal_steps(stock, inputs, head)


def test_prior_cache_survives_inference_mode():
    stock = build_head('GFL')
    head, inputs = accelerate(copy.deepcopy(stock)), make_inputs('GFL', stock)
    with torch.inference_mode():
        head.loss_by_feat(*inputs[0], *inputs[1])
    assert_equal_steps(stock, inputs, head)


def test_class_weight_changed_in_place_takes_effect():
    stock = stock_losses.CrossEntropyLoss(use_sigmoid=True, class_weight=[1.0, 2.0])
    accelerated = accelerate(torch.nn.ModuleDict({'loss': copy.deepcopy(stock)})).loss
    inputs = torch.rand(2, 5, 2)
    for weight in 3.0, 4.0:
        stock.class_weight[0] = accelerated.class_weight[0] = weight
        assert_close(accelerated(*inputs), stock(*inputs))


def test_sampling_results_equal_stock():
    stock = build_head('RPN', BORDER | {'train_cfg.sampler.num': 16})
    inputs, results = make_inputs('RPN', stock), []
    for head in stock, accelerate(copy.deepcopy(stock)):
        run_step(head, *inputs)
        results.append([vars(x) for x in head._raw_positive_infos['sampling_results']])
    assert_close(*results)
    assert_equal_steps(stock, inputs, pickle.loads(pickle.dumps(head)))


@pytest.mark.parametrize('kind', KINDS)
def test_half_precision_outputs_are_computed_in_float32(kind):
    stock = build_head(kind)
    outputs, annotations = make_inputs(kind, stock)
    halves = [[x.detach().half().requires_grad_() for x in levels] for levels in outputs]
    expected = run_step(stock, [[x.float() for x in levels] for levels in halves], annotations)
    losses, gradients, _ = run_step(accelerate(stock), halves, annotations)
    assert_close(losses, expected[0], rtol=5e-3, atol=1e-3)
    assert_close(gradients, expected[1], rtol=2e-2, atol=5e-3, check_dtype=False)


def test_loss_of_a_level_can_be_scaled_in_place():
    head = accelerate(build_head('RTMDet'))
    outputs, annotations = make_inputs('RTMDet', head)
    loss = head.loss_by_feat(*outputs, *annotations)['loss_cls'][0]
    (expected,) = torch.autograd.grad(2 * loss, outputs[0][0], retain_graph=True)
    assert_close(torch.autograd.grad(loss.mul_(2), outputs[0][0])[0], expected)


def test_rejects_image_without_a_prior_inside():
    head = accelerate(build_head('RetinaNet', {'train_cfg.allowed_border': 0}))
    outputs, annotations = make_inputs('RetinaNet', head)
    annotations[1][1]['img_shape'] = (8, 8)
    with pytest.raises(ValueError, match='allowed_border=0'):
        head.loss_by_feat(*outputs, *annotations)
        ops.finish_checks()


def count_step_work(kind, box_counts, overrides=()):
    head = accelerate(build_head(kind, overrides, torch.device('cpu')))
    outputs, annotations = make_inputs(kind, head, box_counts)
    inputs, one = [x for levels in outputs for x in levels], torch.ones(())

    def step():
        losses = head.loss_by_feat(*outputs, *annotations).values()
        terms = [x for value in losses for x in (value if isinstance(value, list) else [value])]
        torch.autograd.grad(terms, inputs, [one] * len(terms))

    work = count_work(step, triton=True)
    return work.launches, work.syncs


@needs_triton
@pytest.mark.parametrize('kind', KINDS)
def test_launch_count_is_independent_of_images_and_levels(kind, monkeypatch):
    # The sampler draws its permutations on the host, which the counter would take for launches.
    monkeypatch.setattr(torch, 'randperm', lambda count: torch.from_numpy(np.arange(count)))
    count = partial(count_step_work, kind)
    strides_key = 'strides' if 'YOLOX' in kind else 'anchor_generator.strides'
    launches, syncs = count((4, 7, 0, 1))
    assert launches <= 80 and syncs == (kind == 'RPN')
    assert count((4, 0, 9, 30, 2, 5, 5, 1), {strides_key: [8, 16]}) == (launches, syncs)
