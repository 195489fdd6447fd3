"""The plugin's losses in stock detectors, and in heads defined outside mmdet."""

import pickle

import pytest
import torch
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmengine import Config, ConfigDict, MessageHub
from mmengine.model import revert_sync_batchnorm
from torch.testing import assert_close

from mmloss_ext import accelerate, stock_config
from tests.det import helpers
from tests.det.helpers import (
    FASTER_RCNN,
    GT_BOXES,
    RETINANET,
    build_module,
    load_model_config,
    run_detector_step,
)

pytestmark = pytest.mark.usefixtures('torch_backend')

EQUIVALENTS = {
    'CrossEntropyLoss': dict(type='ClsCrossEntropyLoss'),
    'FocalLoss': dict(type='ClsFocalLoss'),
    'L1Loss': dict(type='BoxCoordLoss', kind='l1'),
    'MSELoss': dict(type='BoxCoordLoss', kind='l2'),
    'SmoothL1Loss': dict(type='BoxCoordLoss', kind='smooth_l1'),
    'IoULoss': dict(type='BoxIoULoss', kind='iou', mode='log'),
    'GIoULoss': dict(type='BoxIoULoss', kind='giou'),
    'QualityFocalLoss': dict(type='ClsQualityFocalLoss'),
    'VarifocalLoss': dict(type='ClsVarifocalLoss'),
    'GaussianFocalLoss': dict(type='ClsGaussianFocalLoss'),
    'DistributionFocalLoss': dict(type='BoxDistributionFocalLoss'),
    'DiceLoss': dict(type='MaskDiceLoss'),
}
ATSS = 'atss/atss_r50_fpn_1x_coco.py'
CENTERNET = 'centernet/centernet-update_r50-caffe_fpn_ms-1x_coco.py'
CROWDDET = 'crowddet/crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman.py'
DETR = 'detr/detr_r50_8xb2-150e_coco.py'
FCOS = 'fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py'
FREE_ANCHOR = 'free_anchor/freeanchor_r50_fpn_1x_coco.py'
MASK2FORMER = 'mask2former/mask2former_r50_8xb2-lsj-50e_coco-panoptic.py'
MASKFORMER = 'maskformer/maskformer_r50_ms-16xb1-75e_coco.py'
PAA = 'paa/paa_r50_fpn_1x_coco.py'
PISA = 'pisa/faster-rcnn_r50_fpn_pisa_1x_coco.py'
REPPOINTS = 'reppoints/reppoints-moment_r50_fpn_1x_coco.py'
SABL = 'sabl/sabl-faster-rcnn_r50_fpn_1x_coco.py'
TOOD = 'tood/tood_r50_fpn_1x_coco.py'
YOLOX = 'yolox/yolox_nano_8xb8-300e_coco.py'
DETECTORS = [
    FASTER_RCNN,
    RETINANET,
    ATSS,
    CENTERNET,
    CROWDDET,
    DETR,
    FCOS,
    FREE_ANCHOR,
    MASK2FORMER,
    MASKFORMER,
    PAA,
    PISA,
    REPPOINTS,
    SABL,
    'autoassign/autoassign_r50-caffe_fpn_1x_coco.py',
    'condinst/condinst_r50_fpn_ms-poly-90k_coco_instance.py',
    'ddod/ddod_r50_fpn_1x_coco.py',
    'foveabox/fovea_r50_fpn_4xb4-1x_coco.py',
    'fsaf/fsaf_r50_fpn_1x_coco.py',
    'gfl/gfl_r50_fpn_1x_coco.py',
    'guided_anchoring/ga-retinanet_r50_fpn_1x_coco.py',
    'htc/htc_r50_fpn_1x_coco.py',
    'panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco.py',
    'sabl/sabl-retinanet_r50_fpn_1x_coco.py',
    'solo/solo_r50_fpn_1x_coco.py',
    'sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco.py',
    TOOD,
    'vfnet/vfnet_r50_fpn_1x_coco.py',
    'yolact/yolact_r50_1xb8-55e_coco.py',
    'yolo/yolov3_mobilenetv2_8xb24-ms-416-300e_coco.py',
    'yolof/yolof_r50-c5_8xb8-1x_coco.py',
    YOLOX,
]


def replace_losses(node):
    """Replaces each stock loss config, without the keys that the head sets. Returns the count."""
    if isinstance(node, dict) and node.get('type') == 'FreeAnchorRetinaHead':
        return replace_losses(node['loss_bbox'])
    if isinstance(node, dict) and node.get('type') in EQUIVALENTS:
        node.update(EQUIVALENTS[node['type']] | {k: v for k, v in node.items() if k != 'type'})
        for key in 'reduction', 'activate', 'activated', 'use_mask', 'ignore_index':
            node.pop(key, None)
        return 1
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else []
    return sum(map(replace_losses, children))


@pytest.mark.parametrize('name', DETECTORS)
def test_losses_and_gradients_match_stock_detector(name):
    MessageHub.get_current_instance().update_info('epoch', 0)  # TOOD reads it
    fused_config = load_model_config(name)
    assert replace_losses(fused_config)
    results = []
    for cfg in (load_model_config(name), fused_config):
        model = build_module(cfg)
        if 'sparse' in name:  # its proposals are parameters, and random ones are invalid boxes
            model.rpn_head.init_weights()
        torch.manual_seed(1)
        losses = {k: helpers.sum_losses({k: v}) for k, v in run_detector_step(model).items()}
        gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        results.append((losses, gradient))
    (expected, expected_gradient), (losses, gradient) = results
    assert_close(losses, expected, rtol=1e-4, atol=1e-5)
    assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


CLS_LOSSES = ['ClsCrossEntropyLoss', 'ClsFocalLoss', 'ClsGHMLoss', 'ClsOhemLoss']


@pytest.mark.parametrize('kind', CLS_LOSSES)
class TestEveryClassificationLoss:
    @pytest.mark.parametrize('name', [RETINANET, FCOS, PAA, 'fsaf/fsaf_r50_fpn_1x_coco.py'])
    def test_trains_dense_head(self, kind, name):
        cfg = load_model_config(name)
        reduction = cfg.bbox_head.loss_cls.get('reduction', 'mean')
        cfg.bbox_head.loss_cls = dict(type=kind, use_sigmoid=True, reduction=reduction)
        model = build_module(cfg)
        losses = run_detector_step(model, [GT_BOXES, GT_BOXES[:0]])
        helpers.assert_trains(model.bbox_head, losses)
        assert helpers.sum_losses({'loss': losses['loss_cls']}) > 0

    @pytest.mark.parametrize('name', [MASKFORMER, MASK2FORMER])
    def test_trains_transformer_mask_head(self, kind, name):
        cfg = load_model_config(name)
        cfg.panoptic_head.loss_mask = dict(type=kind, use_sigmoid=True)
        model = build_module(cfg)
        losses = run_detector_step(model)
        helpers.assert_trains(model.panoptic_head, losses)
        assert losses['loss_mask'] > 0

    def test_trains_crowddet(self, kind):
        cfg = load_model_config(CROWDDET)
        cfg.roi_head.bbox_head.loss_cls = dict(type=kind, use_sigmoid=False, reduction='none')
        model = build_module(cfg)
        helpers.assert_trains(model.roi_head, run_detector_step(model))

    @pytest.mark.parametrize('sampler', ['OHEMSampler', 'ScoreHLRSampler'])
    def test_scores_rois_for_stock_sampler(self, kind, sampler):
        head = helpers.build_roi_head(
            PISA if sampler == 'ScoreHLRSampler' else FASTER_RCNN,
            sampler=dict(type=sampler, num=12, pos_fraction=0.25),
            loss_cls=dict(type=kind, use_sigmoid=False),
        )
        helpers.assert_trains(head, helpers.run_roi_step(head))

    @pytest.mark.parametrize('use_sigmoid', [True, False])
    @pytest.mark.parametrize('sampler', ['HardRoISampler', 'StratifiedHardRoISampler'])
    def test_trains_roi_head_with_hard_sampler(self, kind, use_sigmoid, sampler):
        head = helpers.build_roi_head(
            sampler=dict(type=sampler, num=12),
            loss_cls=dict(type=kind, use_sigmoid=use_sigmoid),
            loss_bbox=dict(type='FocalEIoULoss'),
            reg_decoded_bbox=True,
        )
        helpers.assert_trains(head, helpers.run_roi_step(head, [GT_BOXES, GT_BOXES[:0]]))

    @pytest.mark.parametrize(('use_sigmoid', 'score'), [(True, 0.0024726), (False, 0.25)])
    def test_roi_head_predicts_with_training_activation(self, kind, use_sigmoid, score):
        head = helpers.build_roi_head(loss_cls=dict(type=kind, use_sigmoid=use_sigmoid)).bbox_head
        logits = torch.tensor([[-6.0, -6, -6, -6], [-6, -6, 6, -6]])
        rois = torch.tensor([[0.0, 0, 0, 9, 9], [0, 20, 20, 40, 40]])
        inputs = [rois], [logits], [torch.zeros(2, 12)], [dict(img_shape=(99, 99))]
        assert_close(head.predict_by_feat(*inputs)[0].scores[0], torch.full((4,), score))
        cfg = ConfigDict(score_thr=0.5, nms=dict(iou_threshold=0.5), max_per_img=9)
        assert head.predict_by_feat(*inputs, cfg)[0].labels.tolist() == [2]


def test_accelerate_preserves_detector_losses():
    model = build_module(load_model_config(RETINANET))
    expected = run_detector_step(model)
    assert accelerate(model) is model
    assert_close(run_detector_step(model), expected)


@pytest.mark.parametrize('kind', ['ClsQualityFocalLoss', 'ClsVarifocalLoss', 'ClsMALLoss'])
@pytest.mark.parametrize('name', [DETR, 'dino/dino-4scale_r50_8xb2-12e_coco.py'])
def test_detr_passes_quality_targets(name, kind):
    results = []
    for loss in 'QualityFocalLoss', kind:
        cfg = load_model_config(name)
        if name != DETR:  # its width is fixed
            full_config = Config.fromfile(stock_config(f'mmdet::{name}')).model
            full_config.update(backbone=cfg.backbone, num_queries=10)
            full_config.neck.in_channels = cfg.neck.in_channels
            full_config.encoder.num_layers = full_config.decoder.num_layers = 1
            cfg = full_config
        cfg.bbox_head.loss_cls = dict(type=loss, use_sigmoid=True)
        cfg.train_cfg.assigner.match_costs[0] = dict(type='FocalLossCost')
        model, targets = pickle.loads(pickle.dumps(build_module(cfg))), []
        model.bbox_head.loss_cls.register_forward_pre_hook(
            lambda _, x, recorded=targets: recorded.append(x[1])
        )
        torch.manual_seed(0)
        results.append(run_detector_step(model)['loss_cls'])
        assert targets and all(isinstance(target, tuple) for target in targets)
    assert results[0].isclose(results[1], 1e-4) == (kind == 'ClsQualityFocalLoss')


@pytest.mark.parametrize('kind', [*CLS_LOSSES, 'MaskDiceLoss'])
@pytest.mark.parametrize(
    'name', ['_base_/models/mask-rcnn_r50_fpn.py', 'rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py']
)
def test_mask_loss_averages_over_masks_and_pixels(name, kind):
    cfg = (
        Config.fromfile(stock_config(f'mmdet::{name}')).model
        if 'rtm' in name
        else load_model_config(name)
    )
    cfg.backbone.init_cfg = None
    (cfg.bbox_head if 'rtm' in name else cfg.roi_head.mask_head).loss_mask = dict(type=kind)
    model = revert_sync_batchnorm(build_module(cfg))
    losses = run_detector_step(model)
    assert 0.01 < losses['loss_mask'] < 3
    assert any(
        p.grad.any() for k, p in model.named_parameters() if 'mask_head' in k and p.grad is not None
    )


def test_dense_head_predictions_match_stock():
    fused_config = load_model_config(RETINANET)
    replace_losses(fused_config)
    images, samples = torch.randn(1, 3, 128, 128), [helpers.make_data_sample()]
    expected, actual = (
        build_module(cfg).eval().predict(images, samples)[0].pred_instances.scores
        for cfg in (load_model_config(RETINANET), fused_config)
    )
    assert len(actual) and torch.equal(actual, expected)


def test_ohem_loss_selects_rpn_negatives():
    cfg = load_model_config(FASTER_RCNN)
    cfg.rpn_head.loss_cls = dict(type='ClsOhemLoss', use_sigmoid=True, min_neg=0)
    cfg.train_cfg.rpn.sampler = dict(type='PseudoSampler')
    model, calls = build_module(cfg), []

    def record_inputs(_, inputs):
        inputs[0].retain_grad()
        calls.append(inputs)

    model.rpn_head.loss_cls.register_forward_pre_hook(record_inputs)
    run_detector_step(model)
    logits, labels, _ = calls[1]
    assert 0 < 4 * (labels == 0).sum() == logits.grad.count_nonzero() < len(labels)


def test_ohem_infers_background_index_of_sigmoid_roi_head():
    loss_cls = dict(type='ClsOhemLoss', use_sigmoid=True, neg_pos_ratio=1, min_neg=0)
    loss = helpers.build_roi_head(loss_cls=loss_cls).bbox_head.loss_cls
    losses = loss(torch.zeros(5, 4), torch.tensor([0, 3, 3, 3, 3]), reduction_override='none')
    assert losses.any(1).sum() == 2


def test_ohem_infers_background_index_of_crowddet():
    loss_cls = dict(type='ClsOhemLoss', neg_pos_ratio=1, min_neg=0, reduction='none')
    loss = helpers.build_roi_head(CROWDDET, loss_cls=loss_cls).bbox_head.loss_cls
    losses = loss(torch.zeros(5, 2), torch.tensor([1, 0, 0, 0, 0]))
    assert losses[0] > 0 and losses.count_nonzero() == 2


def test_ghm_counts_each_pisa_roi_once():
    head = helpers.build_roi_head(
        PISA, loss_cls=dict(type='ClsGHMLoss', use_sigmoid=False, momentum=0.5)
    )
    loss, calls = head.bbox_head.loss_cls, []
    loss.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    helpers.run_roi_step(head)
    assert len(calls) == 3  # the sampler, the re-weighting of the positives, and the training
    assert_close(loss.running.counts.sum(), calls[-1][2].sum())


@pytest.mark.parametrize(
    ('key', 'loss', 'unweighted'),
    [
        ('loss_cls', dict(type='ClsGHMLoss', momentum=0.5), dict(type='ClsCrossEntropyLoss')),
        ('loss_cls', dict(type='ClsOhemLoss', num=2), dict(type='ClsCrossEntropyLoss')),
        ('loss_bbox', dict(type='FocalEIoULoss'), dict(type='EfficientIoULoss')),
        (
            'loss_bbox',
            dict(type='BoxIoULoss', kind='wiou'),
            dict(type='BoxIoULoss', kind='wiou', version=1),
        ),
    ],
)
def test_paa_selects_anchors_by_unweighted_loss(key, loss, unweighted):
    def build_head(loss):
        cfg = load_model_config(PAA).bbox_head
        cfg[key] = dict(loss, use_sigmoid=True) if key == 'loss_cls' else loss
        return build_module(cfg)

    anchors, weights = helpers.make_random_boxes(9), torch.ones(9, 4)
    logits = torch.linspace(-4, 4, 27).view(9, 3).requires_grad_()
    labels, gt_boxes = torch.arange(9) % 3, GT_BOXES.repeat(3, 1)
    inputs = (
        [anchors],
        logits,
        0 * weights,
        labels,
        weights[:, 0],
        gt_boxes,
        weights,
        torch.arange(9),
    )
    head = build_head(loss)
    assert_close(head.get_pos_loss(*inputs), build_head(unweighted).get_pos_loss(*inputs))
    assert_close(getattr(head, key).state_dict(), getattr(build_head(loss), key).state_dict())


IOU = dict(type='BoxIoULoss')


def test_reppoints_accepts_iou_loss_without_reg_decoded_bbox():
    cfg = load_model_config(REPPOINTS)
    cfg.bbox_head.loss_bbox_init = cfg.bbox_head.loss_bbox_refine = IOU
    model = build_module(cfg)
    losses = run_detector_step(model)
    helpers.assert_trains(model.bbox_head, losses)
    assert sum(losses['loss_pts_init']) > 0


@pytest.mark.parametrize(
    ('name', 'key', 'loss', 'message'),
    [
        (FASTER_RCNN, 'roi_head.bbox_head.loss_bbox', IOU, 'reg_decoded_bbox=True'),
        (FASTER_RCNN, 'rpn_head.loss_bbox', dict(type='AlphaIoULoss'), 'reg_decoded_bbox=True'),
        (RETINANET, 'bbox_head.loss_bbox', dict(type='FocalEIoULoss'), 'reg_decoded_bbox=True'),
        (FREE_ANCHOR, 'bbox_head.loss_bbox', IOU, 'Use BoxCoordLoss'),
        (PISA, 'roi_head.bbox_head.loss_bbox', dict(IOU, assume_decoded=True), 'CARL'),
        (DETR, 'bbox_head.loss_bbox', IOU, 'loss_iou'),
        (PAA, 'bbox_head.loss_bbox', dict(type='BoxCoordLoss'), 'Use BoxIoULoss'),
        (CROWDDET, 'roi_head.bbox_head.loss_bbox', dict(IOU, reduction='none'), 'Use BoxCoordLoss'),
        (
            CROWDDET,
            'roi_head.bbox_head.loss_bbox',
            dict(type='BoxCoordLoss', reduction='sum'),
            "reduction='none'",
        ),
        (
            YOLOX,
            'bbox_head.loss_cls',
            dict(type='ClsFocalLoss', use_sigmoid=False),
            'use_sigmoid=True',
        ),
        (TOOD, 'bbox_head.loss_cls', dict(type='ClsFocalLoss', use_sigmoid=True), 'QualityFocal'),
        (TOOD, 'bbox_head.loss_bbox', dict(IOU, kind='nwd'), 'requires pixel coordinates'),
        (
            CENTERNET,
            'bbox_head.loss_cls',
            dict(type='ClsFocalLoss', use_sigmoid=True),
            'ClsGaussian',
        ),
        (
            MASKFORMER,
            'panoptic_head.loss_cls',
            dict(type='ClsCrossEntropyLoss', use_sigmoid=True, class_weight=[1.0] * 134),
            'use_sigmoid=False',
        ),
        (RETINANET, 'bbox_head.loss_cls', dict(type='ClsFocalLoss'), 'Set use_sigmoid=True'),
        (
            SABL,
            'roi_head.bbox_head.loss_cls',
            dict(type='ClsFocalLoss', use_sigmoid=True),
            'use_sigmoid=False',
        ),
        (
            'dynamic_rcnn/dynamic-rcnn_r50_fpn_1x_coco.py',
            'roi_head.bbox_head.loss_bbox',
            dict(type='BoxCoordLoss'),
            'SmoothL1Loss',
        ),
    ],
)
def test_rejects_incompatible_loss_at_build(name, key, loss, message):
    node = cfg = load_model_config(name)
    *parents, last = key.split('.')
    for parent in parents:
        node = node[parent]
    node[last] = loss
    with pytest.raises(ValueError, match=message):
        build_module(cfg)


def test_ignores_unrelated_class_with_stock_head_name():
    for name in 'BBoxHead', 'PAAHead', 'MultiInstanceBBoxHead':
        head = type(name, (torch.nn.Module,), {})()
        head.loss_cls, head.loss_bbox = (
            build_module(dict(type=x)) for x in ('ClsOhemLoss', 'BoxCoordLoss')
        )
        assert head.loss_cls.background is None and not head.loss_cls.selects_anchors_by_loss


def define_project_head(default, base=BaseDenseHead, attribute='loss_cls'):
    """A head class like mmyolo's: only the constructor's `default` states its conventions."""

    class ProjectHead(base):
        def __init__(self, loss_cls=default, loss_bbox=default, loss_obj=default):
            super().__init__()
            config = dict(loss_cls=loss_cls, loss_bbox=loss_bbox, loss_obj=loss_obj)[attribute]
            setattr(self, attribute, build_module(config))

        def loss_by_feat(self, pred, target):
            return getattr(self, attribute)(pred, target).sum()

    class DerivedHead(ProjectHead):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)

    return DerivedHead


SIGMOID_CE = dict(type='mmdet.CrossEntropyLoss', use_sigmoid=True)


@pytest.mark.parametrize('base', [BaseDenseHead, torch.nn.Module])
@pytest.mark.parametrize('reduction', ['sum', 'none', 'mean'])
def test_project_head_applies_conventions_of_its_default_loss(base, reduction):
    head_class = define_project_head(dict(SIGMOID_CE, reduction=reduction), base)
    logits, targets = torch.rand(2, 20, 3, generator=torch.Generator().manual_seed(0))
    actual = head_class(loss_cls=dict(type='ClsCrossEntropyLoss')).loss_by_feat(logits, targets)
    assert_close(actual, head_class().loss_by_feat(logits, targets))


@pytest.mark.parametrize(('attribute', 'expected'), [('loss_cls', False), ('loss_obj', True)])
def test_project_head_applies_use_sigmoid_cls_to_loss_cls_only(attribute, expected):
    head_class = define_project_head(SIGMOID_CE, attribute=attribute)
    head_class.use_sigmoid_cls = False
    head = head_class(**{attribute: dict(type='ClsCrossEntropyLoss')})
    assert getattr(head, attribute).use_sigmoid == expected


def test_project_head_applies_reduction_of_unknown_default_loss():
    head_class = define_project_head(dict(type='CustomLoss', reduction='sum'))
    assert head_class(loss_cls=dict(type='ClsFocalLoss')).loss_cls.reduction == 'sum'


@pytest.mark.parametrize(
    ('attribute', 'default', 'loss', 'message'),
    [
        (
            'loss_cls',
            dict(SIGMOID_CE, reduction='sum'),
            dict(type='ClsFocalLoss', reduction='mean'),
            "requires reduction='sum', got 'mean'",
        ),
        ('loss_cls', dict(type='mmdet.QualityFocalLoss'), dict(type='ClsFocalLoss'), 'ClsQuality'),
        ('loss_bbox', dict(type='mmdet.L1Loss'), IOU, 'Use BoxCoordLoss'),
        ('loss_bbox', dict(type='IoULoss', return_iou=True), IOU, 'return_iou'),
        ('loss_bbox', dict(type='IoULoss', bbox_format='xywh'), IOU, 'bbox_format'),
        ('loss_bbox', dict(type='IoULoss'), dict(IOU, kind='nwd'), 'assume_decoded=True'),
    ],
)
def test_project_head_rejects_incompatible_loss(attribute, default, loss, message):
    with pytest.raises(ValueError, match=message):
        define_project_head(default, attribute=attribute)(**{attribute: loss})


def test_project_head_accepts_nwd_with_assume_decoded():
    head_class = define_project_head(dict(type='IoULoss', reduction='sum'), attribute='loss_bbox')
    head = head_class(loss_bbox=dict(IOU, kind='nwd', assume_decoded=True))
    assert head.loss_bbox.reduction == 'sum'


@pytest.mark.parametrize('kind', ['iou', 'giou', 'ciou'])
def test_decoded_deltas_converge(kind):
    loss_bbox = dict(type='BoxIoULoss', kind=kind)
    head = helpers.build_roi_head(loss_bbox=loss_bbox, reg_decoded_bbox=True).bbox_head
    target = helpers.make_random_boxes(32)
    priors, deltas = target + 1.5, torch.zeros(32, 4, requires_grad=True)
    optimizer = torch.optim.Adam([deltas])
    for step in range(60):
        optimizer.param_groups[0]['lr'] = 0.3 * 0.92**step
        optimizer.zero_grad()
        head.loss_bbox(head.bbox_coder.decode(priors, deltas), target).backward()
        optimizer.step()
    assert head.loss_bbox(head.bbox_coder.decode(priors, deltas), target) < 0.01
