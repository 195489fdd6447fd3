"""The chunked mask losses of RTMDet-Ins, CondInst and SOLOv2, against the stock heads."""

import copy
import pickle
from functools import cache, partial

import numpy as np
import pytest
import torch
from mmdet.models import dense_heads
from mmdet.models.dense_heads.rtmdet_ins_head import RTMDetInsHead
from mmdet.structures.mask import BitmapMasks, PolygonMasks
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmloss_ext import accelerate
from mmloss_ext.benchmark import mask_heads
from mmloss_ext.benchmark.launch_counter import count_work
from mmloss_ext.det.replacements.heads.masks import dynamic_conv
from mmloss_ext.kernels import eager
from tests.det import helpers
from tests.seg.helpers import PRINT_LOG
from tests.test_budgets import needs_triton

DEVICE = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
SIZE = 128, 160
KINDS = list(mask_heads.MASK_HEADS)
# The stock method that a chunked loss never calls.
BYPASSED_METHODS = {
    'RTMDet-Ins': (RTMDetInsHead, 'parse_dynamic_params'),
    'CondInst': (dense_heads.CondInstMaskHead, 'forward_single'),
    'SOLOv2': (dense_heads.SOLOV2Head, '_get_targets_single'),
}
load_head_config = cache(mask_heads.load_head_config)


@pytest.fixture(autouse=True)
def _treat_torch_backend_as_fused(monkeypatch):
    """RTMDet is batched only on a fused backend, whose CPU kernels would take long to compile."""
    if DEVICE.type == 'cpu':
        monkeypatch.setenv('MMLOSS_BACKEND', 'torch')
        monkeypatch.setattr(eager, 'IS_FUSED', True)
    monkeypatch.setattr(torch.backends.cudnn, 'allow_tf32', False)


def build_head(kind, overrides=(), device=DEVICE):
    settings = copy.deepcopy(load_head_config(kind))
    helpers.shrink_config_in_place(settings._cfg_dict)
    settings.pop('share_conv', None)  # only the subclass with separate batch norms has it
    if kind == 'SOLOv2':
        settings.scale_ranges = (1, 20), (10, 30), (20, 40), (30, 400), (400, 800)
    settings.merge_from_dict(dict(overrides))
    return helpers.build_module(settings._cfg_dict).to(device)


def make_objects(count, seed, size=SIZE):
    """Overlapping boxes with noisy masks. The third mask is empty."""
    boxes = helpers.make_random_boxes(count, seed)
    masks = np.zeros((count, *size), dtype=np.uint8)
    generator = np.random.default_rng(seed)
    for mask, (left, top, right, bottom) in zip(masks, boxes.long().tolist(), strict=True):
        region = mask[top:bottom, left:right]
        region[:] = generator.random(region.shape) < 0.6
    masks[2:3] = 0
    labels = torch.arange(count) % helpers.CLASSES
    return InstanceData(bboxes=boxes, labels=labels, masks=BitmapMasks(masks, *size))


def make_inputs(kind, head, objects=(5, 0, 9), device=DEVICE):
    """Each of `objects` is an image's `InstanceData`, or a count of random objects."""
    instances = [make_objects(x, k) if isinstance(x, int) else x for k, x in enumerate(objects)]
    torch.manual_seed(0)
    return mask_heads.MASK_HEADS[kind][2](head, [x.to(device) for x in instances], SIZE)


def run_step(head, compute_losses, leaves):
    """Return the losses, the gradients of their weighted sum, and the RNG state."""
    torch.manual_seed(1)
    losses = compute_losses(head)
    total = helpers.sum_losses(losses) + 2 * losses['loss_mask']
    gradients = [None] * len(leaves)
    if total.requires_grad:
        gradients = torch.autograd.grad(total, leaves, allow_unused=True)
    pairs = zip(leaves, gradients, strict=True)
    gradients = [torch.zeros_like(x) if gradient is None else gradient for x, gradient in pairs]
    return losses, gradients, torch.get_rng_state()


def assert_chunked_equals_stock(kind, stock, inputs, monkeypatch):
    head = accelerate(copy.deepcopy(stock))
    expected = run_step(stock, *inputs)
    with monkeypatch.context() as patch:
        cls, name = BYPASSED_METHODS[kind]
        patch.setattr(cls, name, lambda *args, **kwargs: pytest.fail(f'{name} was called'))
        actual = run_step(head, *inputs)
    assert list(actual[0]) == list(expected[0])
    assert_close(actual, expected, rtol=2e-4, atol=2e-6)


@pytest.mark.parametrize('objects', [(5, 0, 9), (0, 0), (1,), (0, 30)], ids=str)
@pytest.mark.parametrize('kind', KINDS)
def test_step_equals_stock(kind, objects, monkeypatch):
    stock = build_head(kind)
    assert_chunked_equals_stock(kind, stock, make_inputs(kind, stock, objects), monkeypatch)


@pytest.mark.parametrize('kind', KINDS)
def test_small_chunks_equal_stock(kind, monkeypatch):
    monkeypatch.setattr(dynamic_conv, '_MAX_CHUNK_SIZE', 1 << 13)
    stock = build_head(kind)
    assert_chunked_equals_stock(kind, stock, make_inputs(kind, stock), monkeypatch)


@pytest.mark.parametrize(
    ('kind', 'overrides'),
    [
        ('RTMDet-Ins', dict(num_dyconvs=4, dyconv_channels=5, num_prototypes=3)),
        ('RTMDet-Ins', dict(type='RTMDetInsHead', num_dyconvs=2, mask_loss_stride=2)),
        ('RTMDet-Ins', {'mask_loss_stride': 8, 'loss_mask.naive_dice': True}),
        ('RTMDet-Ins', {'train_cfg.allowed_border': 0, 'anchor_generator.offset': 0.5}),
        ('CondInst', dict(max_masks_to_train=50, size_of_interest=3, num_layers=4)),
        ('CondInst', dict(max_masks_to_train=-1, topk_masks_per_img=20, mask_out_stride=2)),
        ('CondInst', dict(max_masks_to_train=50, topk_masks_per_img=3, mask_out_stride=8)),
        ('CondInst', {'mask_out_stride': 1, 'loss_mask.reduction': 'sum'}),
        ('SOLOv2', dict(pos_scale=1.5, num_grids=[10, 7, 5, 3, 1])),
        ('SOLOv2', {'mask_feature_head.mask_stride': 8, 'loss_mask.eps': 0.5}),
        ('SOLOv2', {'mask_feature_head.mask_stride': 3}),
        *[(kind, dict(loss_mask=dict(_delete_=True, type='MaskDiceLoss'))) for kind in KINDS],
    ],
    ids=str,
)
def test_options_equal_stock(kind, overrides, monkeypatch):
    stock = build_head(kind, overrides)
    assert_chunked_equals_stock(kind, stock, make_inputs(kind, stock), monkeypatch)


def test_solov2_centres_on_cell_borders_equal_stock(monkeypatch):
    corners = torch.cartesian_prod(torch.arange(0, 140, 20), torch.arange(0, 100, 16))
    boxes = torch.cat([corners, corners + torch.tensor([20, 20])], 1)
    masks = np.zeros((len(boxes), *SIZE), dtype=np.uint8)
    for mask, (left, top, _, _) in zip(masks, boxes.tolist(), strict=True):
        mask[top : top + 33, left : left + 41] = 255
    labels = torch.arange(len(boxes)) % helpers.CLASSES
    objects = InstanceData(bboxes=boxes.float(), labels=labels, masks=BitmapMasks(masks, *SIZE))
    stock = build_head('SOLOv2', dict(pos_scale=0.4))
    inputs = make_inputs('SOLOv2', stock, [objects])
    assert_chunked_equals_stock('SOLOv2', stock, inputs, monkeypatch)


@pytest.mark.parametrize('kind', KINDS)
def test_polygon_masks_equal_stock(kind, monkeypatch):
    objects = make_objects(4, 0)
    triangles = objects.bboxes[:, [0, 1, 2, 1, 2, 3]].double().numpy()
    objects.masks = PolygonMasks([[x] for x in triangles], *SIZE)
    stock = build_head(kind)
    assert_chunked_equals_stock(kind, stock, make_inputs(kind, stock, [objects]), monkeypatch)


@pytest.mark.parametrize('kind', ['CondInst', 'SOLOv2'])
def test_masks_smaller_than_the_batch_equal_stock(kind, monkeypatch):
    stock = build_head(kind)
    inputs = make_inputs(kind, stock, [make_objects(6, 0, (101, 118)), 3])
    assert_chunked_equals_stock(kind, stock, inputs, monkeypatch)


@pytest.mark.parametrize('is_batched', [True, False])
def test_rtmdet_padded_batch_equals_stock(is_batched, monkeypatch):
    stock = build_head('RTMDet-Ins')
    _, leaves = make_inputs('RTMDet-Ins', stock)

    def compute_padded_losses(head):
        metas = [{'img_shape': x, 'pad_shape': x} for x in ((96, 96), SIZE, (128, 128))]
        instances = [make_objects(n, k).to(DEVICE) for k, n in enumerate((5, 0, 9))]
        if not is_batched:  # a hook makes stock's `loss_by_feat` run
            head.loss_cls.register_forward_hook(lambda *args: None)
        outputs = leaves[:3], leaves[3:6], leaves[6:9], leaves[9]
        return head.loss_by_feat(*outputs, instances, metas)

    assert_chunked_equals_stock('RTMDet-Ins', stock, (compute_padded_losses, leaves), monkeypatch)


def test_rtmdet_mask_loss_of_stock_sampling_results_equals_stock(monkeypatch):
    stock = build_head('RTMDet-Ins')
    stock.assigner = type('CustomAssigner', (type(stock.assigner),), {})(topk=5)
    assert_chunked_equals_stock('RTMDet-Ins', stock, make_inputs('RTMDet-Ins', stock), monkeypatch)


def test_rtmdet_divisors_are_averaged_across_ranks_as_in_stock(monkeypatch):
    stock = build_head('RTMDet-Ins')
    monkeypatch.setattr(torch.distributed, 'is_initialized', lambda: True)
    monkeypatch.setattr(torch.distributed, 'get_world_size', lambda *args: 2)
    monkeypatch.setattr(torch.distributed, 'get_rank', lambda *args: 0)
    monkeypatch.setattr(torch.distributed, 'all_reduce', lambda tensor, op: tensor.add_(7))
    monkeypatch.setattr(PRINT_LOG, lambda line, logger: None)
    assert_chunked_equals_stock('RTMDet-Ins', stock, make_inputs('RTMDet-Ins', stock), monkeypatch)


def _add_loss_hook(head):
    head.loss_mask.register_forward_hook(lambda module, inputs, output: 2 * output)


def _subclass_loss(head):
    head.loss_mask.__class__ = type('CustomLoss', (type(head.loss_mask),), {})


@pytest.mark.parametrize(
    ('edit', 'reason'),
    [(_add_loss_hook, 'its loss_mask has a hook'), (_subclass_loss, 'its loss_mask is not fused')],
)
@pytest.mark.parametrize('kind', KINDS)
def test_custom_loss_falls_back_and_is_logged(kind, edit, reason, monkeypatch):
    stock, lines = build_head(kind), []
    edit(stock)
    monkeypatch.setattr(PRINT_LOG, lambda line, logger: lines.append(line))
    inputs = make_inputs(kind, stock)
    head = accelerate(copy.deepcopy(stock))
    assert_close(run_step(head, *inputs), run_step(stock, *inputs), rtol=2e-4, atol=2e-6)
    assert f'({reason})' in lines[0]


@pytest.mark.parametrize('kind', KINDS)
def test_overridden_method_is_called(kind, monkeypatch):
    (cls, name), calls, lines = BYPASSED_METHODS[kind], [], []

    def record_call(*args, **kwargs):
        calls.append(name)
        return getattr(cls, name)(*args, **kwargs)

    head = build_head(kind)
    head.__class__ = type('CustomHead', (type(head),), {name: record_call})
    monkeypatch.setattr(PRINT_LOG, lambda line, logger: lines.append(line))
    run_step(accelerate(head), *make_inputs(kind, head))
    assert calls and f'(it overrides {name})' in lines[0]


@pytest.mark.parametrize('kind', KINDS)
def test_pickled_head_computes_losses_without_gradients(kind):
    stock = build_head(kind)
    compute_losses, _ = make_inputs(kind, stock)
    head = pickle.loads(pickle.dumps(accelerate(copy.deepcopy(stock))))
    with torch.inference_mode():
        assert_close(compute_losses(head), compute_losses(stock), rtol=2e-4, atol=2e-6)


@pytest.mark.parametrize('kind', KINDS)
def test_compiled_step_equals_stock(kind):
    stock = build_head(kind)
    compute_losses, leaves = make_inputs(kind, stock, (4,))
    compiled = torch.compile(compute_losses, backend='eager')
    actual = run_step(accelerate(copy.deepcopy(stock)), compiled, leaves)
    assert_close(actual, run_step(stock, compute_losses, leaves), rtol=2e-4, atol=2e-6)


@pytest.mark.parametrize(
    'name',
    [
        'rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py',
        'condinst/condinst_r50_fpn_ms-poly-90k_coco_instance.py',
        'solov2/solov2_r50_fpn_1x_coco.py',
    ],
)
def test_detector_equals_stock_and_trains_under_autocast(name):
    settings = helpers.load_model_config(name)
    settings.backbone.init_cfg = None
    stock = helpers.build_module(settings)
    model = accelerate(copy.deepcopy(stock))
    expected = helpers.run_detector_step(stock)
    assert_close(helpers.run_detector_step(model), expected, rtol=2e-4, atol=2e-5)
    assert_close(model.state_dict(), stock.state_dict())
    model.zero_grad()
    images = torch.randn(2, 3, helpers.IMAGE_SIZE, helpers.IMAGE_SIZE)
    with torch.autocast('cpu', dtype=torch.bfloat16):
        losses = model.loss(images, [helpers.make_data_sample() for _ in images])
    helpers.sum_losses(losses).backward()
    assert losses['loss_mask'].dtype == torch.float32
    assert all(x.grad.isfinite().all() for x in model.parameters() if x.grad is not None)


def test_boxinst_keeps_its_own_loss(monkeypatch):
    lines = []
    monkeypatch.setattr(PRINT_LOG, lambda line, logger: lines.append(line))
    monkeypatch.setattr(
        dense_heads.BoxInstMaskHead, 'loss_by_feat', lambda *args, **kwargs: {'own_loss': 1}
    )
    head = build_head('CondInst', dict(type='BoxInstMaskHead'))
    compute_losses, _ = make_inputs('CondInst', head)
    assert compute_losses(accelerate(head)) == {'own_loss': 1}
    assert 'loss (it overrides loss_by_feat)' in lines[0]


@needs_triton
@pytest.mark.parametrize(
    ('kind', 'max_launches', 'syncs'),
    [('RTMDet-Ins', 190, 2), ('CondInst', 125, 0), ('SOLOv2', 72, 1)],
)
def test_launch_count_is_independent_of_objects(kind, max_launches, syncs):
    head = accelerate(build_head(kind, device='cpu'))

    def run_backward(compute_losses, leaves):
        total = compute_losses(head)['loss_mask']
        torch.autograd.grad(total, leaves, allow_unused=True)

    for objects in (4, 7), (20, 30):
        inputs = make_inputs(kind, head, objects, device='cpu')
        work = count_work(partial(run_backward, *inputs), triton=True)
        assert work.launches <= max_launches and work.syncs == syncs, work
