import copy

import pytest
import torch
from mmdet.structures.bbox import bbox2roi
from mmengine.logging import MessageHub
from mmengine.structures import InstanceData
from torch.nn.functional import cross_entropy, one_hot
from torchvision.ops import box_iou, sigmoid_focal_loss

from mmloss_ext import set_step
from tests.det import helpers
from tests.det.helpers import CLASSES, GT_BOXES, assert_trains, build_roi_head, run_roi_step

SAMPLERS = ['HardRoISampler', 'StratifiedHardRoISampler']
CASCADE = '_base_/models/cascade-rcnn_r50_fpn.py'
DOUBLE_HEAD = 'double_heads/dh-faster-rcnn_r50_fpn_1x_coco.py'
HTC = 'htc/htc_r50_fpn_1x_coco.py'
SCNET = 'scnet/scnet_r50_fpn_1x_coco.py'
HEADS = [
    helpers.FASTER_RCNN,
    '_base_/models/mask-rcnn_r50_fpn.py',
    CASCADE,
    DOUBLE_HEAD,
    'dynamic_rcnn/dynamic-rcnn_r50_fpn_1x_coco.py',
    HTC,
    SCNET,
    'sabl/sabl-faster-rcnn_r50_fpn_1x_coco.py',
    'pisa/faster-rcnn_r50_fpn_pisa_1x_coco.py',
]
SEESAW = dict(type='SeesawLoss', num_classes=CLASSES)


def make_sampler_config(**options):
    return dict(dict(type='HardRoISampler', num=12), **options)


def sample_indices(head, boxes=None, gt_boxes=GT_BOXES):
    """The sampled indices into the concatenation of `gt_boxes` and the proposals."""
    rois = InstanceData(priors=helpers.make_proposals() if boxes is None else boxes)
    gt_instances = helpers.make_data_sample(gt_boxes).gt_instances
    assigned = head.bbox_assigner.assign(rois, gt_instances)
    result = head.bbox_sampler.sample(assigned, rois, gt_instances, feats=helpers.make_features())
    return result.pos_inds.tolist(), result.neg_inds.tolist()


def compute_reference_losses(
    head, cls_loss=lambda logits, labels: cross_entropy(logits, labels, reduction='none')
):
    """Boxes, labels, class losses and L1 box losses of all RoIs, computed in float64."""
    boxes = torch.cat([GT_BOXES, helpers.make_proposals()]).double()
    overlap, labels = box_iou(boxes, GT_BOXES.double()).max(1)
    targets = head.bbox_head.bbox_coder.encode(boxes, GT_BOXES.double()[labels])
    feats = [level.double() for level in helpers.make_features()]
    with torch.no_grad():
        output = copy.deepcopy(head).double()._bbox_forward(feats, bbox2roi([boxes]))
    deltas = output['bbox_pred'].view(len(boxes), CLASSES, 4)[range(len(boxes)), labels]
    box = (deltas - targets).abs().sum(1) * (overlap >= 0.5)
    labels[overlap < 0.5] = CLASSES
    return boxes, labels, cls_loss(output['cls_score'], labels), box


def run_reference_nms(boxes, groups, scores, threshold=0.7):
    overlap = box_iou(boxes, boxes)
    kept = []
    for i in scores.argsort(descending=True).tolist():
        if not any(groups[i] == groups[j] and overlap[i, j] > threshold for j in kept):
            kept.append(i)
    return kept


def split_by_foreground(indices, labels):
    return tuple(sorted(i for i in indices if (labels[i] < CLASSES) == fg) for fg in (True, False))


@pytest.mark.parametrize('num', [5, 30, 500])
@pytest.mark.parametrize(('nms_thr', 'agnostic'), [(0.7, False), (0.3, True), (None, False)])
def test_keeps_highest_loss_rois_after_nms(num, nms_thr, agnostic):
    head = build_roi_head(
        sampler=make_sampler_config(num=num, nms_thr=nms_thr, class_agnostic_nms=agnostic)
    )
    boxes, labels, cls, box = compute_reference_losses(head)
    kept = run_reference_nms(boxes, labels * (not agnostic), cls + box, nms_thr or 1)
    assert sample_indices(head) == split_by_foreground(kept[:num], labels)


def test_sums_sigmoid_loss_over_classes():
    head = build_roi_head(sampler=make_sampler_config(num=20), loss_cls=dict(type='FocalLoss'))
    boxes, labels, cls, box = compute_reference_losses(
        head, lambda logits, labels: sigmoid_focal_loss(logits, one_hot(labels).double()).sum(1)
    )
    assert sample_indices(head) == split_by_foreground(
        run_reference_nms(boxes, labels, cls + box)[:20], labels
    )


@pytest.mark.parametrize(('neg_pos_ub', 'negatives'), [(-1, 9), (2, 6), (0, 0)])
def test_applies_pos_fraction_and_neg_pos_ub(neg_pos_ub, negatives):
    head = build_roi_head(sampler=make_sampler_config(pos_fraction=0.25, neg_pos_ub=neg_pos_ub))
    boxes, labels, cls, box = compute_reference_losses(head)
    kept = run_reference_nms(boxes, labels, cls + box)
    foreground = [i for i in kept if labels[i] < CLASSES][:3]
    background = [i for i in kept if labels[i] == CLASSES][:negatives]
    assert sample_indices(head) == (sorted(foreground), sorted(background))


def test_negatives_only_keeps_all_foreground():
    head = build_roi_head(sampler=make_sampler_config(num=35, negatives_only=True))
    boxes, labels, cls, _ = compute_reference_losses(head)
    foreground = (labels < CLASSES).nonzero()[:, 0].tolist()
    background = [i for i in run_reference_nms(boxes, labels, cls) if labels[i] == CLASSES]
    assert sample_indices(head) == (foreground, sorted(background[: 35 - len(foreground)]))


def test_samples_duplicate_negative_once():
    boxes = helpers.make_random_boxes(1).repeat(8, 1)
    assert (
        len(sample_indices(build_roi_head(sampler=make_sampler_config()), boxes, GT_BOXES[:0])[1])
        == 1
    )


@pytest.mark.parametrize('sampler', SAMPLERS)
class TestEverySampler:
    @pytest.mark.parametrize('name', HEADS)
    def test_trains_each_head_with_and_without_gt_boxes(self, sampler, name):
        head = build_roi_head(name, make_sampler_config(type=sampler))
        assert_trains(head, run_roi_step(head, [GT_BOXES, GT_BOXES[:0]]))

    @pytest.mark.parametrize('name', [helpers.FASTER_RCNN, CASCADE])
    def test_background_only_batch_gives_all_gradients(self, sampler, name):
        head = build_roi_head(name, make_sampler_config(type=sampler))
        assert_trains(head, run_roi_step(head, [GT_BOXES[:0]]))

    def test_returns_empty_result_without_candidates(self, sampler):
        assert sample_indices(
            build_roi_head(sampler=make_sampler_config(type=sampler)), GT_BOXES[:0], GT_BOXES[:0]
        ) == (
            [],
            [],
        )

    def test_excludes_zero_area_gt_boxes(self, sampler):
        head = build_roi_head(sampler=make_sampler_config(type=sampler, num=500))
        gt_boxes = torch.cat([torch.tensor([[30.0, 30, 30, 30], [5, 9, 40, 9]]), GT_BOXES])
        assert_trains(head, run_roi_step(head, [gt_boxes]))
        assert min(sample_indices(head, gt_boxes=gt_boxes)[0]) >= 2

    @pytest.mark.parametrize(
        'loss_cls',
        [
            dict(type='CrossEntropyLoss', use_sigmoid=True),
            dict(type='FocalLoss'),
            SEESAW,
            dict(SEESAW, return_dict=False),
        ],
        ids=str,
    )
    def test_supports_stock_classification_losses(self, sampler, loss_cls):
        head = build_roi_head(sampler=make_sampler_config(type=sampler), loss_cls=loss_cls)
        assert_trains(head, run_roi_step(head, [GT_BOXES, GT_BOXES[:0]]))

    def test_falls_back_to_cross_entropy_for_reducing_loss(self, sampler):
        head = build_roi_head(
            sampler=make_sampler_config(type=sampler), loss_cls=dict(SEESAW, type='EQLV2Loss')
        )
        assert sample_indices(head) == sample_indices(
            build_roi_head(sampler=make_sampler_config(type=sampler))
        )
        assert not head.bbox_head.loss_cls.pos_grad.any()

    def test_stateful_loss_counts_only_sampled_rois(self, sampler):
        head = build_roi_head(sampler=make_sampler_config(type=sampler), loss_cls=SEESAW)
        run_roi_step(head)
        assert head.bbox_head.loss_cls.cum_samples.sum() == 12

    def test_scoring_does_not_update_batch_norm(self, sampler):
        head = build_roi_head(DOUBLE_HEAD, make_sampler_config(type=sampler))
        norms = [m for m in head.modules() if isinstance(m, torch.nn.BatchNorm2d)]
        norms[0].eval()
        run_roi_step(head, [GT_BOXES, GT_BOXES])
        expected = [0] + [1] * (len(norms) - 1)
        assert [int(norm.num_batches_tracked) for norm in norms] == expected
        assert [norm.training for norm in norms] == expected

    def test_computes_all_gradients_under_autocast(self, sampler):
        head = build_roi_head(sampler=make_sampler_config(type=sampler))
        with torch.autocast('cpu', torch.bfloat16):
            losses = run_roi_step(head)
            assert torch.is_autocast_cache_enabled()
        assert_trains(head, losses)

    def test_propagates_nan_to_loss(self, sampler):
        head = build_roi_head(sampler=make_sampler_config(type=sampler))
        head.bbox_head.fc_cls.bias.data[0] = torch.nan
        assert run_roi_step(head)['loss_cls'].isnan()

    @pytest.mark.parametrize('name', [CASCADE, HTC, SCNET])
    def test_scoring_logits_match_training_logits_per_stage(self, sampler, name):
        head = build_roi_head(name, make_sampler_config(type=sampler, num=500, nms_thr=None))
        stage_outputs = [[] for _ in head.bbox_head]
        for stage, calls in zip(head.bbox_head, stage_outputs, strict=True):
            stage.register_forward_hook(lambda _, inputs, out, calls=calls: calls.append(out[0]))
        run_roi_step(head)
        for scoring, training, *_ in stage_outputs:
            assert not scoring.requires_grad and training.requires_grad
            torch.testing.assert_close(scoring, training, atol=1e-4, rtol=1e-4)

    def test_scoring_runs_shared_head(self, sampler):
        model = helpers.load_model_config(helpers.FASTER_RCNN)
        model.train_cfg.rcnn.sampler = make_sampler_config(type=sampler)
        model.roi_head.shared_head = dict(type='ResLayer', depth=18, stage=1, stride=1)
        model.roi_head.bbox_roi_extractor.out_channels = model.neck.out_channels = 64
        model.rpn_head.in_channels, model.roi_head.bbox_head.in_channels = 64, 128
        detector = helpers.build_module(model)
        assert_trains(detector, helpers.run_detector_step(detector))

    @pytest.mark.parametrize(
        ('name', 'hint'),
        [
            ('sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco.py', 'PseudoSampler'),
            ('crowddet/crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman.py', 'MultiInsRandomSampler'),
        ],
    )
    def test_rejects_heads_with_required_sampler(self, sampler, name, hint):
        with pytest.raises(ValueError, match=hint):
            build_roi_head(name, make_sampler_config(type=sampler))

    def test_rejects_rpn_and_suggests_ohem_loss(self, sampler):
        model = helpers.load_model_config(helpers.FASTER_RCNN)
        model.train_cfg.rpn.sampler = make_sampler_config(type=sampler)
        with pytest.raises(ValueError, match=r'RPNHead.*ClsOhemLoss'):
            helpers.build_module(model)

    def test_rejects_combined_sampler(self, sampler):
        samplers = dict(pos_sampler=dict(type='RandomSampler'), neg_sampler=dict(type=sampler))
        head = build_roi_head(
            sampler=dict(type='CombinedSampler', num=8, pos_fraction=0.5, **samplers)
        )
        with pytest.raises(ValueError, match='negatives_only'):
            run_roi_step(head)

    @pytest.mark.parametrize(
        'option',
        [dict(num=0), dict(num=1.5), dict(pos_fraction=2), dict(nms_thr=0), dict(negatives_only=1)],
        ids=str,
    )
    def test_rejects_invalid_options(self, sampler, option):
        with pytest.raises(ValueError, match='{}={}'.format(*next(iter(option.items())))):
            build_roi_head(sampler=make_sampler_config(type=sampler, **option))


@pytest.fixture
def set_iteration(request):
    hub = MessageHub.get_instance(request.node.name)
    yield lambda iteration: hub.update_info_dict(dict(iter=iteration, max_iters=100))
    hub.runtime_info.clear()


def build_stratified_head(**options):
    return build_roi_head(sampler=make_sampler_config(type='StratifiedHardRoISampler', **options))


@pytest.mark.parametrize(('iteration', 'beta'), [(0, 0), (25, 0), (50, 1), (60, 1.4), (99, 2)])
def test_interpolates_box_loss_weight_over_ramp(set_iteration, iteration, beta):
    head = build_stratified_head(num=20, beta=(0, 2), strata=None)
    set_iteration(iteration)
    boxes, labels, cls, box = compute_reference_losses(head)
    assert head.bbox_sampler.get_loss_weights() == pytest.approx((1, beta))
    assert sample_indices(head) == split_by_foreground(
        run_reference_nms(boxes, labels, cls + beta * box)[:20], labels
    )


@pytest.mark.parametrize(('iteration', 'quotas'), [(0, (4, 12, 0, 0)), (50, (6, 8, 2, 0))])
def test_fills_quota_of_each_stratum(set_iteration, iteration, quotas):
    head = build_stratified_head(num=16, beta=1)
    set_iteration(iteration)
    boxes, labels, cls, box = compute_reference_losses(head)
    kept = run_reference_nms(boxes, labels, cls + box)
    cls_median, box_median = (
        cls[kept].median(),
        box[[i for i in kept if labels[i] < CLASSES]].median(),
    )
    expected = []
    for highs, quota in zip([(1, 1), (1, 0), (0, 1), (0, 0)], quotas, strict=True):
        expected += [i for i in kept if (cls[i] > cls_median, box[i] > box_median) == highs][:quota]
    expected += [i for i in kept if i not in expected][: 16 - len(expected)]
    assert iteration or set(expected) != set(kept[:16])
    assert sample_indices(head) == split_by_foreground(expected, labels)


def test_auto_beta_equals_foreground_loss_ratio(set_iteration):
    head = build_stratified_head()
    set_iteration(99)
    _, labels, cls, box = compute_reference_losses(head)
    run_roi_step(head, [GT_BOXES, GT_BOXES[:0]])
    ratio = float(cls[labels < CLASSES].sum() / box.sum())
    assert head.bbox_sampler.get_loss_weights() == pytest.approx((1, ratio), rel=1e-4)
    with torch.no_grad():
        head.bbox_head.fc_reg.bias += 3
    _, _, later_cls, later_box = compute_reference_losses(head)
    run_roi_step(head)
    cls, box = 0.98 * cls + 0.02 * later_cls, 0.98 * box + 0.02 * later_box
    updated_ratio = float(cls[labels < CLASSES].sum() / box.sum())
    assert head.bbox_sampler.get_loss_weights() == pytest.approx((1, updated_ratio), rel=1e-4)
    assert updated_ratio < 0.99 * ratio


@pytest.mark.parametrize(
    ('option', 'message'),
    [
        (dict(beta='fast'), "beta='fast'"),
        (dict(beta=(0, 1, 2)), 'must have 2 values'),
        (dict(alpha=0), 'both 0'),
        (dict(ramp=(0.8, 0.2)), 'ends before it begins'),
        (dict(strata=[(1, 1, 0, 0)] * 2), 'sum to 1'),
        (dict(negatives_only=True), 'Use HardRoISampler'),
    ],
)
def test_rejects_invalid_stratification_options(option, message):
    with pytest.raises(ValueError, match=message):
        build_stratified_head(**option)


@pytest.mark.parametrize('kind', SAMPLERS)
@pytest.mark.parametrize(('step', 'threshold'), [(0, 1), (3, 0.65), (9, 0.3)])
def test_noisy_labels_suppresses_high_score_background(kind, step, threshold):
    options = dict(type=kind, num=500, nms_thr=None, noisy_labels=True, warm_up=(0.1, 0.5))
    head = build_roi_head(sampler=options)
    head.bbox_head.fc_cls.weight.data *= 300
    set_step(step, 10)
    boxes, labels, best, _ = compute_reference_losses(
        head, lambda x, _: x.softmax(1)[:, :CLASSES].amax(1)
    )
    is_far = box_iou(boxes, GT_BOXES.double()).amax(1) < 0.25
    unsuppressed = (~(is_far & (best > threshold))).nonzero()[:, 0].tolist()
    assert (len(unsuppressed) < len(boxes)) == (threshold < 1)
    assert sample_indices(head) == split_by_foreground(unsuppressed, labels)


def test_noisy_labels_samples_randomly_by_loss():
    head = build_roi_head(
        sampler=make_sampler_config(nms_thr=None, noisy_labels=True, warm_up=(1, 1))
    )
    set_step(0, 10)
    _, _, cls, box = compute_reference_losses(head)
    torch.manual_seed(0)
    draws = torch.tensor([[*fg, *bg] for fg, bg in (sample_indices(head) for _ in range(20))])
    assert len(draws.unique()) > 20 and (cls + box)[draws].mean() > (cls + box).mean()


@pytest.mark.parametrize('kind', SAMPLERS)
def test_returns_no_rois_if_all_are_suppressed(kind):
    head = build_roi_head(sampler=dict(type=kind, noisy_labels=True, warm_up=(0, 0)))
    head.bbox_head.fc_cls.bias.data[0] = 9
    set_step(0, 10)
    assert sample_indices(head, gt_boxes=GT_BOXES[:0]) == ([], [])


@pytest.mark.parametrize('config', HEADS)
def test_noisy_labels_trains_each_head(config):
    assert_trains(
        head := build_roi_head(config, make_sampler_config(noisy_labels=True, warm_up=(0, 0))),
        run_roi_step(head),
    )
