"""Accelerated DETR, MaskFormer and Mask2Former heads against the stock ones."""

import copy
import pickle
from functools import partial

import pytest
import torch
from mmdet.models import dense_heads, losses
from mmdet.models.task_modules import assigners
from mmdet.registry import MODELS
from mmengine import Config, DefaultScope
from mmengine.structures import InstanceData, PixelData
from mmseg.registry import MODELS as SEG_MODELS
from mmseg.structures import SegDataSample
from torch.testing import assert_close

from mmloss_ext import accelerate, stock_config
from mmloss_ext.benchmark.launch_counter import count_work
from mmloss_ext.det.replacements import layer_losses, match_costs
from tests.det import helpers
from tests.det.test_accelerate import capture_log
from tests.det.test_accelerate import fused_torch_backend as fused_torch_backend
from tests.test_budgets import CPU, needs_triton

DEVICE = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
QUERIES = 12
TOKENS = 8
DETR_CONFIGS = {
    'DETR': 'detr_r50_8xb2-150e_coco',
    'Conditional': 'conditional-detr_r50_8xb2-50e_coco',
    'DAB': 'dab-detr_r50_8xb2-50e_coco',
    'Deformable': 'deformable-detr_r50_16xb2-50e_coco',
    'DINO': 'dino-4scale_r50_8xb2-12e_coco',
    'Grounding': 'grounding_dino_swin-t_finetune_16xb2_1x_coco',
}
MASK_CONFIGS = {
    'MaskFormer': 'maskformer_r50_ms-16xb1-75e_coco',
    'Mask2Former': 'mask2former_r50_8xb2-lsj-50e_coco-panoptic',
}
OBJECT_COUNTS = (3, 0, 5), (0, 0), (QUERIES + 2, 1)


def build_head(kind, costs=None, **options):
    model = helpers.load_model_config((DETR_CONFIGS | MASK_CONFIGS)[kind])
    head = model.get('bbox_head') or model.panoptic_head
    head.update(train_cfg=model.train_cfg)
    if costs:
        head.train_cfg.assigner.match_costs = costs
    if kind in MASK_CONFIGS:
        head.update(num_things_classes=2, num_stuff_classes=1, num_queries=QUERIES)
        head.loss_cls.class_weight = [1.0, 0.5, 2.0, 0.1]
    if kind == 'Grounding':
        head.contrastive_cfg.max_text_len = TOKENS
    for name, value in options.items():
        head[name] = value
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope('mmdet'):
        return MODELS.build(head)


def make_detr_inputs(head, counts, layer_count, device):
    torch.manual_seed(len(counts))
    is_grounding = isinstance(head, dense_heads.GroundingDINOHead)
    is_token = torch.arange(TOKENS) < TOKENS - 1 - torch.arange(len(counts))[:, None] % 3
    meta = {'num_denoising_groups': 2, 'num_denoising_queries': 4 * max(counts)}
    is_dino = isinstance(head, dense_heads.DINOHead)
    shapes = [(layer_count, len(counts), QUERIES + (4 * max(counts) if is_dino else 0))]
    if isinstance(head, dense_heads.DeformableDETRHead):
        shapes.append((len(counts), 20))
    outputs = []
    for shape in shapes:
        scores = torch.randn(*shape, TOKENS if is_grounding else head.cls_out_channels)
        if is_grounding:
            scores = scores.masked_fill(~is_token[:, None], -torch.inf)
        outputs += [scores, 0.1 + 0.6 * torch.rand(*shape, 4)]
    instances = [
        InstanceData(
            bboxes=helpers.make_random_boxes(count, seed=image),
            labels=torch.randint(helpers.CLASSES, (count,)),
            positive_maps=(torch.rand(count, TOKENS) < 0.3).float(),
            text_token_mask=is_token[image, :-1].repeat(count, 1),
        ).to(device)
        for image, count in enumerate(counts)
    ]
    head.text_masks = is_token[:, :-1].to(device)
    metas = [{'img_shape': (128 + 8 * image, 160 - 4 * image)} for image in range(len(counts))]
    outputs = [x.to(device).requires_grad_() for x in outputs]
    return outputs, (*outputs, instances, metas, *([meta] if is_dino else []))


def make_mask_inputs(head, counts, layer_count, device):
    torch.manual_seed(len(counts))
    shape = layer_count, len(counts), QUERIES
    outputs = [torch.randn(*shape, *x).to(device).requires_grad_() for x in ((4,), (6, 9))]
    instances = [
        InstanceData(labels=torch.randint(3, (count,)), masks=torch.randint(2, (count, 22, 36)))
        for count in counts
    ]
    layers = map(list, outputs) if isinstance(head, dense_heads.Mask2FormerHead) else outputs
    return outputs, (*layers, [x.to(device) for x in instances], [{}] * len(counts))


def create_step(head, counts, layer_count=3, device=DEVICE):
    """The step returns the losses, the gradients and the next random numbers."""
    is_detr = isinstance(head, dense_heads.DETRHead)
    make_inputs = make_detr_inputs if is_detr else make_mask_inputs
    outputs, arguments = make_inputs(head.to(device), counts, layer_count, device)

    def run_step():
        torch.manual_seed(0)
        values = head.loss_by_feat(*arguments)
        terms = torch.stack([x.reshape(()) for x in values.values()])
        total = (terms * torch.linspace(1, 2, len(terms), device=device)).sum()
        gradients = torch.autograd.grad(total, outputs, retain_graph=True)
        return list(values), terms.detach(), gradients, torch.rand(3, device=device)

    return run_step


def assert_equals_stock(stock, object_counts=OBJECT_COUNTS, device=DEVICE):
    accelerated = pickle.loads(pickle.dumps(accelerate(copy.deepcopy(stock))))
    assert accelerated.is_fused
    for counts in object_counts:
        names, *expected = create_step(stock, counts, device=device)()
        actual_names, *actual = create_step(accelerated, counts, device=device)()
        assert actual_names == names
        assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert_close(accelerated.state_dict(), stock.state_dict())


@pytest.mark.parametrize('kind', DETR_CONFIGS | MASK_CONFIGS)
def test_recipe_equals_stock(kind, fused_torch_backend):
    assert_equals_stock(build_head(kind))


@pytest.mark.parametrize('kind', ['DINO', *MASK_CONFIGS])
def test_unfused_backend_equals_stock(kind, torch_backend):
    assert_equals_stock(build_head(kind))


@pytest.mark.slow
@pytest.mark.parametrize('kind', MASK_CONFIGS)
def test_compiled_kernels_equal_stock(kind):
    assert_equals_stock(build_head(kind), OBJECT_COUNTS[:1])


BOX_COSTS = [
    dict(type='FocalLossCost', alpha=0.4, gamma=1.5, weight=3.0),
    dict(type='ClassificationCost', weight=2.0),
    dict(type='BBoxL1Cost', box_format='xyxy', weight=2.0),
    dict(type='IoUCost', iou_mode='iof'),
    dict(type='BoxIoUCost', kind='diou', weight=2.0),
]
MASK_COSTS = [
    dict(type='FocalLossCost', weight=0.2),
    dict(type='FocalLossCost', binary_input=True, alpha=0.6, gamma=1, weight=9.0),
    dict(type='CrossEntropyLossCost', weight=3.0),
    dict(type='DiceCost', pred_act=False, naive_dice=False, eps=0.5, weight=4.0),
]
RUNNING_GHM = dict(type='ClsGHMLoss', use_sigmoid=True, momentum=0.5)
VARIANTS = [
    ('Deformable', dict(costs=BOX_COSTS, loss_bbox=dict(type='SmoothL1Loss', beta=0.1))),
    ('DINO', dict(loss_cls=dict(type='QualityFocalLoss'), loss_iou=dict(type='EIoULoss'))),
    ('DINO', dict(loss_cls=dict(type='ClsMALLoss'), loss_iou=dict(type='BoxIoULoss'))),
    ('DINO', dict(loss_cls=RUNNING_GHM, loss_iou=dict(type='BoxIoULoss', kind='wiou'))),
    ('DAB', dict(loss_iou=dict(type='FocalEIoULoss'), loss_bbox=dict(type='BoxCoordLoss'))),
    ('Grounding', dict(loss_cls=RUNNING_GHM)),
    ('MaskFormer', dict(costs=MASK_COSTS, loss_mask=RUNNING_GHM)),
    ('Mask2Former', dict(costs=MASK_COSTS, loss_mask=RUNNING_GHM)),
    ('Mask2Former', dict(loss_cls=dict(type='ClsCrossEntropyLoss', class_weight=[1, 2, 1, 0.1]))),
]


@pytest.mark.parametrize(('kind', 'options'), VARIANTS)
def test_other_costs_and_losses_equal_stock(kind, options, fused_torch_backend):
    assert_equals_stock(build_head(kind, **options))


@pytest.mark.parametrize('ratio', [0, 1])
def test_importance_sample_ratio_equals_stock(ratio, fused_torch_backend):
    head = build_head('Mask2Former')
    head.importance_sample_ratio, head.oversample_ratio = ratio, 1.5
    assert_equals_stock(head, OBJECT_COUNTS[:1])


@pytest.mark.parametrize('kind', ['Deformable', 'Grounding'])
def test_chunked_costs_equal_stock(kind, fused_torch_backend, monkeypatch):
    monkeypatch.setattr(match_costs, '_MAX_CHUNK_SIZE', 120)
    assert_equals_stock(build_head(kind), OBJECT_COUNTS[:1])


@pytest.mark.parametrize('kind', ['Deformable', 'DINO', 'Mask2Former'])
def test_counts_are_averaged_across_ranks(kind, fused_torch_backend, monkeypatch):
    def average_with_other_rank(counts):
        return (counts + 1) / 2

    stock_modules = dense_heads.detr_head, dense_heads.dino_head, dense_heads.mask2former_head
    stock = build_head(kind)
    stock.sync_cls_avg_factor = kind == 'DINO'
    accelerated = accelerate(copy.deepcopy(stock))
    monkeypatch.setattr(layer_losses, 'get_world_size', lambda: 2)
    monkeypatch.setattr(layer_losses, 'reduce_mean', average_with_other_rank)
    actual = [create_step(accelerated, counts)()[1:] for counts in OBJECT_COUNTS]
    for module in stock_modules:
        monkeypatch.setattr(module, 'reduce_mean', average_with_other_rank)
    expected = [create_step(stock, counts)()[1:] for counts in OBJECT_COUNTS]
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize('kind', ['DETR', 'DINO', *MASK_CONFIGS])
def test_half_precision_outputs_equal_float32(kind, fused_torch_backend):
    head = accelerate(build_head(kind)).to(DEVICE)
    make_inputs = make_mask_inputs if kind in MASK_CONFIGS else make_detr_inputs
    outputs, arguments = make_inputs(head, (3, 2), 2, DEVICE)
    halves = [x.bfloat16() for x in outputs]
    torch.manual_seed(0)
    expected = head.loss_by_feat(*(x.float() for x in halves), *arguments[len(outputs) :])
    torch.manual_seed(0)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        actual = head.loss_by_feat(*halves, *arguments[len(outputs) :])
    assert_close(actual, expected, rtol=0.02, atol=1e-3)
    assert all(x.isfinite().all() for x in torch.autograd.grad(sum(actual.values()), outputs))


@pytest.mark.parametrize('kind', ['DINO', 'Mask2Former'])
def test_loss_of_a_layer_can_be_scaled_in_place(kind, fused_torch_backend):
    stock, results = build_head(kind).to(DEVICE), []
    make_inputs = make_mask_inputs if kind in MASK_CONFIGS else make_detr_inputs
    for head in stock, accelerate(copy.deepcopy(stock)):
        outputs, arguments = make_inputs(head, (3, 2), 2, DEVICE)
        torch.manual_seed(0)
        values = head.loss_by_feat(*arguments)
        for factor, name in enumerate(values, 2):
            values[name] *= factor
        total = sum(x.sum() for x in values.values())
        results.append((total, torch.autograd.grad(total, outputs)))
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_ddq_denoising_equals_stock(fused_torch_backend):
    stock, results = build_head('DINO'), []
    stock.__class__ = dense_heads.DDQDETRHead
    (scores, boxes, *_), (*_, instances, metas, meta) = make_detr_inputs(stock, (3, 5), 2, DEVICE)
    for head in stock, accelerate(copy.deepcopy(stock)):
        results.append(head.loss_dn(scores[:, :, :20], boxes[:, :, :20], instances, metas, meta))
    assert head.is_fused
    assert_close(*([[x.sum() for x in terms] for terms in result] for result in results))


def test_custom_cost_and_hooked_loss_get_stock_calls(fused_torch_backend):
    def record_cost(calls, pred_instances, gt_instances, img_meta):
        calls.append((pred_instances.bboxes.detach(), gt_instances.labels, img_meta['img_shape']))
        return pred_instances.scores[:, gt_instances.labels]

    def record_loss(calls, module, args, kwargs):
        calls.append((args, kwargs))

    stock, records = build_head('Deformable'), []
    for head in stock, accelerate(copy.deepcopy(stock)):
        cost_calls, loss_calls = [], []
        head.assigner.match_costs.append(partial(record_cost, cost_calls))
        head.loss_iou.register_forward_pre_hook(partial(record_loss, loss_calls), with_kwargs=True)
        records.append((create_step(head, (3, 0, 5))()[1:], cost_calls, loss_calls))
    assert (len(cost_calls), len(loss_calls)) == (8, 4)
    assert_close(*records, rtol=1e-4, atol=1e-5)


class ReversedAssigner(assigners.HungarianAssigner):
    def assign(self, pred_instances, gt_instances, **kwargs):
        result = super().assign(pred_instances, gt_instances, **kwargs)
        result.gt_inds = result.gt_inds.flip(0)
        return result


@pytest.mark.parametrize('kind', ['Deformable', 'Grounding', *MASK_CONFIGS])
def test_assigner_replaced_after_acceleration_is_called(kind, fused_torch_backend):
    stock, results = build_head(kind), []
    for head in stock, accelerate(copy.deepcopy(stock)):
        head.assigner.__class__ = ReversedAssigner
        results.append(create_step(head, (3, 1))()[1:])
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_logs_why_a_head_is_skipped(fused_torch_backend, monkeypatch):
    class CustomHead(dense_heads.DINOHead):
        def get_targets(self): ...

    class CustomLoss(losses.DiceLoss): ...

    dino, mask_head = build_head('DINO'), build_head('Mask2Former')
    dino.__class__, mask_head.loss_dice = CustomHead, CustomLoss()
    assert 'loss_by_feat (it overrides loss_by_feat_single, ' in capture_log(dino, monkeypatch)[0]
    assert 'loss_by_feat (it has a custom loss)' in capture_log(mask_head, monkeypatch)[0]
    assert not hasattr(dino, 'is_fused') and not hasattr(mask_head, 'is_fused')


@pytest.mark.parametrize(
    'name',
    ['maskformer_r50-d32_8xb2-160k_ade20k-512x512', 'mask2former_r50_8xb2-160k_ade20k-512x512'],
)
def test_mmseg_head_equals_stock(name, fused_torch_backend):
    config = Config.fromfile(stock_config(f'mmseg::{name}')).model.decode_head
    helpers.shrink_config_in_place(config)
    config.in_channels, config.loss_cls.class_weight = [helpers.CHANNELS] * 4, [1, 1, 1, 0.1]
    with DefaultScope.overwrite_default_scope('mmseg'):
        stock = SEG_MODELS.build(config)
    labels = torch.randint(3, (2, 1, 8, 8)).repeat_interleave(16, 2).repeat_interleave(16, 3)
    labels[0, :, :40] = labels[1] = 255
    samples = [
        SegDataSample(gt_sem_seg=PixelData(data=x), metainfo={'img_shape': (128, 128)})
        for x in labels
    ]
    results = []
    for head in stock, accelerate(copy.deepcopy(stock)):
        torch.manual_seed(0)
        values = head.loss(helpers.make_features(2)[:4], samples, None)
        sum(values.values()).backward()
        results.append(([x.sum() for x in values.values()], head.mask_embed[0].weight.grad))
    assert head.is_fused
    assert_close(*results, rtol=1e-4, atol=1e-4)


@needs_triton
@pytest.mark.parametrize(
    ('kind', 'max_launches'),
    [('DETR', 100), ('Deformable', 160), ('DINO', 240), ('Grounding', 300)],
)
def test_detr_work_is_independent_of_images_and_layers(kind, max_launches):
    head = accelerate(build_head(kind))
    small, large = (
        count_work(create_step(head, counts, layer_count, CPU), triton=True)
        for counts, layer_count in (((3, 2), 2), ((3, 2, 0, 5, 1, 4), 6))
    )
    assert small.syncs == large.syncs == 1
    assert small.launches == large.launches <= max_launches


@needs_triton
@pytest.mark.parametrize('kind', MASK_CONFIGS)
def test_mask_head_synchronizes_once(kind):
    stock = build_head(kind)
    work = count_work(create_step(accelerate(copy.deepcopy(stock)), (3, 2), 6, CPU), triton=True)
    assert work.syncs == 1
    assert work.launches < count_work(create_step(stock, (3, 2), 6, CPU)).launches / 3
