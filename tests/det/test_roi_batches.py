"""The batched steps of RoI heads against stock's loops over the images."""

import copy
import pickle

import numpy as np
import pytest
import torch
from mmcv.ops import batched_nms
from mmdet.models import Shared2FCBBoxHead
from mmdet.models.task_modules import RandomSampler, SamplingResult
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks, PolygonMasks
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmloss_ext import accelerate, set_step
from mmloss_ext.benchmark.launch_counter import count_work
from mmloss_ext.det.assigners import batch, pairwise
from mmloss_ext.det.replacements.heads.roi import mask_head
from mmloss_ext.det.roi_nms import compute_overlap_bits, suppress_overlaps
from mmloss_ext.functional import select_rois
from tests.det import helpers
from tests.det.helpers import CLASSES, GT_BOXES, build_roi_head
from tests.det.test_accelerate import capture_log
from tests.test_budgets import needs_triton

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'
MASK_RCNN = '_base_/models/mask-rcnn_r50_fpn.py'
CASCADE = '_base_/models/cascade-mask-rcnn_r50_fpn.py'
GT_LIST = GT_BOXES, GT_BOXES[:0], GT_BOXES[1:] + 0.37
RANDOM = dict(type='RandomSampler', num=16, pos_fraction=0.25)

pytestmark = pytest.mark.usefixtures('torch_backend')


@pytest.fixture(params=[False, True], ids=['host', 'padded'])
def each_path(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(batch, 'is_launch_bound', lambda _: True)


def make_inputs(gt_list=GT_LIST, device=DEVICE):
    """The images have different numbers of proposals, and the first has an ignore region."""
    feats = [x.detach().to(device).requires_grad_() for x in helpers.make_features(len(gt_list))]
    boxes = helpers.make_proposals().to(device)
    proposals = [InstanceData(bboxes=boxes[k:] + k) for k in range(len(gt_list))]
    samples = [helpers.make_data_sample(x) for x in gt_list]
    samples[0].ignored_instances = InstanceData(bboxes=torch.tensor([[0.0, 0, 50, 50]]))
    return feats, proposals, [sample.to(device) for sample in samples]


def run_step(head, inputs=None):
    """The losses, the gradients, the sampling results and the next random number."""
    inputs, results, bbox_loss = inputs or make_inputs(), [], head.bbox_loss

    def record_results(*args, **kwargs):
        results.extend(kwargs.get('sampling_results', args[-1] if args else None))
        return bbox_loss(*args, **kwargs)

    vars(head)['bbox_loss'] = record_results
    torch.manual_seed(1)
    losses = head.to(DEVICE).loss(*inputs)
    del head.bbox_loss
    variables = *inputs[0], *head.parameters()
    gradients = torch.autograd.grad(helpers.sum_losses(losses), variables, allow_unused=True)
    assert all(type(result) is SamplingResult for result in results)
    fields = [{k: v for k, v in vars(x).items() if k != 'mining'} for x in results]
    return losses, gradients, fields, torch.rand(1)


def assert_equals_stock(stock, create_inputs=make_inputs, **tolerances):
    actual = run_step(accelerate(copy.deepcopy(stock)), create_inputs())
    expected = run_step(stock, create_inputs())
    assert list(actual[0]) == list(expected[0])
    assert_close(actual, expected, **tolerances or dict(rtol=2e-3, atol=2e-4))


@pytest.mark.parametrize(
    'name',
    [
        MASK_RCNN,
        CASCADE,
        'htc/htc_r50_fpn_1x_coco.py',
        'ms_rcnn/ms-rcnn_r50_fpn_1x_coco.py',
        'point_rend/point-rend_r50-caffe_fpn_ms-1x_coco.py',
        'sabl/sabl-faster-rcnn_r50_fpn_1x_coco.py',
        'dynamic_rcnn/dynamic-rcnn_r50_fpn_1x_coco.py',
    ],
)
def test_head_equals_stock(name):
    assert_equals_stock(build_roi_head(name, RANDOM))


@pytest.mark.parametrize(
    ('sampler', 'options'),
    [
        (dict(add_gt_as_proposals=False, neg_pos_ub=2), dict(reg_class_agnostic=True)),
        (dict(num=512), dict(reg_decoded_bbox=True, loss_bbox=dict(type='GIoULoss'))),
        (dict(), dict(loss_cls=dict(type='SeesawLoss', num_classes=CLASSES))),
        (dict(), dict(loss_bbox=dict(type='BoxCoordLoss', kind='ghm'))),
        (dict(type='InstanceBalancedPosSampler', num=512), dict()),
    ],
    ids=str,
)
def test_options_equal_stock(each_path, sampler, options):
    head = build_roi_head(sampler=RANDOM | sampler, **options)
    head.train_cfg.pos_weight = 2.5
    vars(head.bbox_assigner).update(ignore_iof_thr=0.5, match_low_quality=True, pos_iou_thr=0.7)
    assert_equals_stock(head)


def test_batch_without_objects_equals_stock(each_path):
    assert_equals_stock(build_roi_head(MASK_RCNN, RANDOM), lambda: make_inputs([GT_BOXES[:0]] * 2))


def test_background_label_and_image_without_proposals_equal_stock(each_path):
    def create_inputs():
        feats, proposals, samples = make_inputs()
        samples[0].gt_instances.labels[1] = CLASSES
        return feats, [proposals[0], proposals[1][:0], proposals[2][:0]], samples

    assert_equals_stock(build_roi_head(sampler=RANDOM), create_inputs)


def test_autocast_step_equals_stock():
    with torch.autocast(DEVICE, torch.bfloat16 if DEVICE == 'cpu' else torch.float16):
        assert_equals_stock(build_roi_head(sampler=RANDOM), rtol=2e-2, atol=2e-2)


def test_logs_and_runs_overridden_methods(monkeypatch):
    class CustomSampler(RandomSampler):
        def _sample_neg(self, *args, **kwargs):
            return super()._sample_neg(*args, **kwargs)[:3]

    class CustomHead(Shared2FCBBoxHead):
        def loss(self, *args, **kwargs):
            return {'loss_sum': helpers.sum_losses(super().loss(*args, **kwargs))}

    head = build_roi_head()
    head.bbox_sampler, head.bbox_head.__class__ = CustomSampler(8, 0.5), CustomHead
    assert_equals_stock(head)
    log = '\n'.join(capture_log(head, monkeypatch))
    assert 'loss (its bbox_sampler is no RandomSampler)' in log
    assert 'loss_and_target (it overrides loss)' in log


def count_head_work(head, image_count):
    feats, proposals, samples = make_inputs([GT_BOXES] * image_count, 'cpu')

    def run_loss():
        losses = head.loss(feats, [InstanceData(bboxes=x.bboxes) for x in proposals], samples)
        helpers.sum_losses(losses).backward()

    work = count_work(run_loss, triton=True)
    return work.launches, work.syncs


@needs_triton
@pytest.mark.parametrize(
    ('sampler', 'sync_count'),
    [
        (dict(RANDOM, num=512), 1),
        (dict(type='HardRoISampler', num=512), 2),
        (dict(type='StratifiedHardRoISampler', num=512), 2),
    ],
    ids=['random', 'hard', 'stratified'],
)
def test_work_is_independent_of_batch_size(sampler, sync_count):
    set_step(5, 10)
    head = accelerate(build_roi_head(MASK_RCNN, sampler))
    small, large = (count_head_work(head, count) for count in (2, 3))
    extractor_sync_count = 2 * 4  # stock's box and mask extractors, for each level
    assert small == large and large[1] == sync_count + extractor_sync_count


@needs_triton
def test_work_of_cascade_is_independent_of_batch_size():
    head = accelerate(build_roi_head(CASCADE, dict(RANDOM, num=512)))
    assert count_head_work(head, 2) == count_head_work(head, 3)


MINERS = [
    dict(type='HardRoISampler', num=12, pos_fraction=0.5, negatives_only=True),
    dict(type='StratifiedHardRoISampler', num=12, beta=1, noisy_labels=True, warm_up=(0, 0)),
]


@pytest.mark.parametrize('sampler', MINERS, ids=['hard', 'stratified'])
@pytest.mark.parametrize('loss_cls', ['CrossEntropyLoss', 'ClsGHMLoss'])
def test_mining_a_batch_equals_mining_each_image(sampler, loss_cls):
    set_step(5, 10)
    head = build_roi_head(sampler=sampler, loss_cls=dict(type=loss_cls))
    single = copy.deepcopy(head)
    sample = single.bbox_sampler.sample
    vars(single.bbox_sampler)['sample'] = lambda *args, feats: sample(
        *args, feats=[x.clone() for x in feats]
    )
    expected = run_step(single)
    for batched in accelerate(copy.deepcopy(head)), head:
        calls = []
        batched.bbox_head.register_forward_hook(lambda *_, calls=calls: calls.append(None))
        assert_close(run_step(batched), expected, rtol=2e-3, atol=2e-4)
        assert len(calls) == 2  # one scoring pass and the training pass


def sample_image(head, feats, index, box_type=torch.clone):
    gt = helpers.make_data_sample().gt_instances
    gt.bboxes = box_type(gt.bboxes)
    rois = InstanceData(priors=box_type(helpers.make_proposals()))
    assigned = head.bbox_assigner.assign(rois, gt)
    return head.bbox_sampler.sample(assigned, rois, gt, feats=[x[index][None] for x in feats])


def test_miner_supports_any_order_of_images_and_box_types():
    head, feats = (
        build_roi_head(sampler=dict(type='HardRoISampler', num=9)),
        helpers.make_features(3),
    )
    expected = [sample_image(head, feats, index).priors for index in range(3)]
    results = {index: sample_image(head, feats, index, HorizontalBoxes) for index in (1, 0, 2)}
    assert not torch.equal(expected[0], expected[1])
    assert_close([results[index].priors.tensor for index in range(3)], expected)
    assert isinstance(results[0].pos_gt_bboxes, HorizontalBoxes)
    assert pickle.loads(pickle.dumps(head.bbox_sampler)).num == 9


@needs_triton
def test_unaccelerated_miner_synchronizes_twice():
    head, feats = build_roi_head(sampler=dict(type='HardRoISampler')), helpers.make_features(4)
    gt, rois = (
        helpers.make_data_sample().gt_instances,
        InstanceData(priors=helpers.make_proposals()),
    )
    assigned = head.bbox_assigner.assign(rois, gt)

    def sample_batch():
        for k in range(4):
            head.bbox_sampler.sample(copy.copy(assigned), rois, gt, [x[k][None] for x in feats])

    assert count_work(sample_batch, triton=True).syncs == 2


def make_mask_inputs():
    """Images of two sizes. Integer boxes give targets of exactly 0.5. Some boxes are outside."""
    rng, results, gt_list = np.random.default_rng(0), [], []
    for count, size, dtype in (5, (70, 90), bool), (0, (8, 8), bool), *[(3, (99, 61), 'u1')] * 2:
        masks = BitmapMasks((rng.random((count, *size)) < 0.5).astype(dtype), *size)
        boxes = 1.3 * helpers.make_random_boxes(6 * count, seed=len(results)) - 15
        boxes[::3] = boxes[::3].round()
        boxes[:1] = torch.tensor([2.0, 4, 30, 32])
        indices = torch.from_numpy(rng.integers(max(count, 1), size=len(boxes)))
        fields = dict(pos_priors=boxes.to(DEVICE), pos_assigned_gt_inds=indices.to(DEVICE))
        results.append(ConfigDict(fields))
        gt_list.append(InstanceData(masks=masks))
    return results, gt_list


@pytest.mark.parametrize('is_soft', [False, True])
@pytest.mark.parametrize('chunk_size', [1 << 26, 15_000])
def test_mask_targets_equal_stock(each_path, is_soft, chunk_size, monkeypatch):
    stock = build_roi_head(MASK_RCNN).mask_head
    cfg = ConfigDict(mask_size=(14, 7), soft_mask_target=is_soft)
    expected = stock.get_targets(*make_mask_inputs(), cfg)
    monkeypatch.setattr(mask_head, '_MAX_CHUNK_SIZE', chunk_size)
    accelerate(stock)
    monkeypatch.setattr(BitmapMasks, 'crop_and_resize', None)
    assert_close(stock.get_targets(*make_mask_inputs(), cfg), expected, rtol=0, atol=1e-5)


def test_polygon_targets_equal_stock():
    stock, (results, _) = build_roi_head(MASK_RCNN).mask_head, make_mask_inputs()
    masks = PolygonMasks([[np.array([3.0, 5, 60, 9, 20, 66])]] * 5, 70, 90)
    inputs = results[:1], [InstanceData(masks=masks)], ConfigDict(mask_size=7)
    expected = stock.get_targets(*inputs)
    assert expected.any() and torch.equal(accelerate(stock).get_targets(*inputs), expected)


@pytest.mark.parametrize('is_agnostic', [False, True])
def test_two_step_nms_equals_mmcv(is_agnostic, monkeypatch):
    monkeypatch.setitem(pairwise._MAX_MATRIX_SIZE, 'torch', 50_000)  # several chunks of rows
    torch.manual_seed(0)
    boxes = helpers.make_random_boxes(600).view(2, 300, 4)
    labels, scores = torch.randint(3, (2, 300)), torch.rand(2, 300)
    bits = compute_overlap_bits(boxes.to(DEVICE), None if is_agnostic else labels.to(DEVICE), 0.4)
    for k, order in enumerate(scores.argsort(descending=True)):
        expected = batched_nms(boxes[k], scores[k], labels[k], dict(iou_threshold=0.4), is_agnostic)
        kept = order[suppress_overlaps(bits[k].cpu().numpy(), order.numpy())]
        assert len(kept) < 300 and torch.equal(kept, expected[1])


@pytest.mark.parametrize('create_mask', [torch.tensor, np.array])
def test_select_rois_takes_preferred_rois_first(create_mask):
    foreground, preferred = (create_mask([x == '1' for x in y]) for y in ('110100', '010011'))
    options = dict(num=4, preferred=preferred)
    assert select_rois(foreground, **options).tolist() == [1, 1, 0, 0, 1, 1]
    kept = select_rois(foreground, pos_fraction=0.25, neg_pos_ub=1, **options)
    assert kept.tolist() == [0, 1, 0, 0, 1, 0]


def test_sparse_rcnn_refines_boxes_as_stock():
    config = helpers.load_model_config('sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco.py')
    stock, images = helpers.build_module(config).eval(), torch.randn(2, 3, 128, 128)
    stock.rpn_head.init_weights()  # the initial proposals
    with torch.no_grad():
        actual, expected = (
            [
                x.pred_instances.bboxes
                for x in model.predict(images, make_inputs(GT_LIST[:2], 'cpu')[2])
            ]
            for model in (accelerate(copy.deepcopy(stock)), stock)
        )
    assert_close(actual, expected)
