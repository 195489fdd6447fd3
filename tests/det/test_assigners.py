"""The fused assigners against mmdet's."""

import random
from types import SimpleNamespace

import pytest
import torch
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmloss_ext.benchmark.launch_counter import count_work
from mmloss_ext.det.assigners import pairwise, selection
from tests.det.helpers import make_random_boxes
from tests.seg.test_heads import LargestTensor

STRIDES, CLASSES = (8, 16, 32), 5
MAX_IOU = dict(type='MaxIoUAssigner', pos_iou_thr=0.5, neg_iou_thr=0.3)
DEFAULT_CONFIGS = [
    dict(MAX_IOU, min_pos_iou=0.1),
    dict(type='ATSSAssigner', topk=9),
    dict(type='TaskAlignedAssigner', topk=13),
    dict(type='SimOTAAssigner'),
    dict(type='DynamicSoftLabelAssigner'),
]
NON_DEFAULT_CONFIGS = [
    dict(MAX_IOU, neg_iou_thr=(0.1, 0.2), pos_iou_thr=0.3, match_low_quality=False),
    dict(MAX_IOU, min_pos_iou=0.45, gt_max_assign_all=False, ignore_iof_thr=0.5),
    dict(MAX_IOU, ignore_iof_thr=0.2, ignore_wrt_candidates=False),
    dict(type='ATSSAssigner', topk=5, alpha=0.8, ignore_iof_thr=0.5),
    dict(type='TaskAlignedAssigner', topk=4),
    dict(type='SimOTAAssigner', center_radius=1.5, candidate_topk=5, iou_weight=1, cls_weight=2),
    dict(type='DynamicSoftLabelAssigner', soft_center_radius=1, topk=5, iou_weight=1),
]
# The values from which the differential test draws each option.
OPTION_VALUES = {
    'MaxIoUAssigner': dict(
        pos_iou_thr=[0.0, 0.25, 0.5, 1.0],
        neg_iou_thr=[0.0, 0.25, 0.5, (0.0, 0.25), (0.125, 0.5), (-1.0, 0.5)],
        min_pos_iou=[-1.0, 0.0, 0.25, 0.5],
        match_low_quality=[True, False],
        gt_max_assign_all=[True, False],
        ignore_iof_thr=[-1, 0.25, 0.5],
        ignore_wrt_candidates=[True, False],
    ),
    'ATSSAssigner': dict(
        topk=[1, 2, 9, 20], alpha=[None, None, 0, 0.8, 1], ignore_iof_thr=[-1, 0.25, 0.5]
    ),
    'TaskAlignedAssigner': dict(topk=[1, 4, 13, 1000]),
    'SimOTAAssigner': dict(
        center_radius=[0.5, 1.5, 2.5],
        candidate_topk=[1, 5, 10, 1000],
        iou_weight=[0, 1, 3.0],
        cls_weight=[0, 1.0, 2],
    ),
    'DynamicSoftLabelAssigner': dict(
        soft_center_radius=[0, 1, 3.0], topk=[1, 5, 13, 1000], iou_weight=[0, 1, 3.0]
    ),
}


def get_config_id(cfg):
    return cfg['type']


def make_inputs(cfg, boxes, seed=0, size=128):
    generator = torch.Generator().manual_seed(seed)
    levels = [torch.cartesian_prod(*[torch.arange(s / 2, size, s)] * 2) for s in STRIDES]
    strides = torch.cat([torch.full_like(xy, s) for xy, s in zip(levels, STRIDES, strict=True)])
    points = torch.cat(levels)
    distances = strides.repeat(1, 2) * (0.5 + 2 * torch.rand(len(points), 4, generator=generator))
    scores = torch.randn(len(points), CLASSES, generator=generator)
    anchors = torch.cat([points - 1.5 * strides, points + 1.5 * strides], 1)
    is_point = 'OTA' in cfg['type'] or 'Soft' in cfg['type']
    pred = InstanceData(
        priors=torch.cat([points, strides], 1) if is_point else anchors,
        bboxes=torch.cat([points - distances[:, :2], points + distances[:, 2:]], 1),
        scores=scores.sigmoid() if 'OTA' in cfg['type'] or 'Task' in cfg['type'] else scores,
    )
    gt_instances = InstanceData(bboxes=boxes, labels=torch.arange(len(boxes)) % CLASSES)
    regions = InstanceData(bboxes=torch.tensor([[0.0, 0, 50, 60], [90, 90, 128, 128]]))
    return [
        pred,
        *([list(map(len, levels))] if 'ATSS' in cfg['type'] else []),
        gt_instances,
        regions,
    ]


def build_assigner(cfg, prefix='Fused'):
    with DefaultScope.overwrite_default_scope('mmdet'):
        return TASK_UTILS.build(dict(cfg, type=prefix + cfg['type']))


def get_result_fields(result):
    names = 'gt_inds', 'labels', 'max_overlaps', 'assign_metrics'
    return {name: getattr(result, name).cpu() for name in names if hasattr(result, name)}


def run_assigner(cfg, inputs, prefix='Fused', device='cpu'):
    inputs = (x.to(device) if hasattr(x, 'to') else x for x in inputs)
    return get_result_fields(build_assigner(cfg, prefix).assign(*inputs))


def make_edge_case(name, seed):
    """A random config of the assigner `name`, and inputs with degenerate and tied values."""
    rng = random.Random(seed)
    cfg = dict(type=name, **{key: rng.choice(x) for key, x in OPTION_VALUES[name].items()})
    boxes = make_random_boxes(rng.choice([0, 1, 2, 6, 12]), seed)
    if grid := rng.choice([None, 1, 4, 8]):  # whole numbers, and edges through the priors' centres
        boxes = (boxes / grid).round() * grid
    degenerate = [[30.0, 30, 30, 30], [12, 8, 12, 60], [900, 900, 950, 950], [-20, -20, 200, 200]]
    degenerate += [[41, 41, 43, 43], [0, 0, 24, 24], [0, 0, 24, 24], [0, 0, 24, 12]]
    if len(boxes):
        extra = torch.tensor(rng.sample(degenerate, rng.choice([0, 1, 4]))).view(-1, 4)
        boxes = torch.cat([boxes, extra])
    inputs = make_inputs(cfg, boxes, seed)
    pred, gt_instances = inputs[0], inputs[-2]
    is_logit = name in ('ATSSAssigner', 'DynamicSoftLabelAssigner')
    if rng.random() < 0.4:  # saturated scores
        noise = torch.rand(pred.scores.shape, generator=torch.Generator().manual_seed(seed))
        pred.scores[noise < 0.1] = -200 if is_logit else 0
        pred.scores[noise > 0.95] = 200 if is_logit else 1
    if rng.random() < 0.4:  # zero-area predictions, and predictions with swapped corners
        pred.bboxes[::5, 2:] = pred.bboxes[::5, :2]
        pred.bboxes[1::7] = pred.bboxes[1::7].roll(2, 1)
    if rng.random() < 0.3 and len(boxes):  # an IoU of exactly 1
        pred.bboxes[::9] = boxes[0]
    if rng.random() < 0.3 and name in ('MaxIoUAssigner', 'DynamicSoftLabelAssigner'):
        gt_instances.bboxes = HorizontalBoxes(boxes)
    regions = [[0.0, 0, 52, 60], [88, 88, 128, 128], [5, 5, 5, 5], [-50, -50, 200, 200]]
    inputs[-1] = InstanceData(bboxes=torch.tensor(regions[: rng.randrange(5)]).view(-1, 4))
    return cfg, inputs


def run_stock_assigner(cfg, inputs, kwargs):
    """The stock result, and the mask of the priors whose dynamic-k match depends on a tie."""
    assigner = build_assigner(cfg, prefix='')
    is_tied = torch.zeros(len(inputs[0]), dtype=torch.bool)
    match_priors = getattr(assigner, 'dynamic_k_matching', None)

    def record_ties(cost, ious, gt_count, valid_mask):
        max_k = min(getattr(assigner, 'candidate_topk', None) or assigner.topk, len(cost))
        k = ious.topk(max_k, dim=0).values.sum(0).int().clamp(min=1).long()[None]
        ranked = torch.cat([cost.sort(0).values, torch.full_like(cost[:1], torch.nan)])
        last, following = ranked.gather(0, k - 1), ranked.gather(0, k)
        # Costs within a few float32 rounding errors count as tied.
        tolerance = dict(rtol=3e-7, atol=1e-4)
        at_cut = cost.isclose(last, **tolerance) | cost.isclose(following, **tolerance)
        tied = (at_cut & last.isclose(following, **tolerance)).any(1)
        lowest = cost.amin(1, keepdim=True)
        is_contested = (cost <= last).sum(1) > 1
        tied |= is_contested & (cost.isclose(lowest, **tolerance) & (cost != lowest)).any(1)
        is_tied[valid_mask] = tied
        return match_priors(cost, ious, gt_count, valid_mask)

    assigner.dynamic_k_matching = record_ties
    return get_result_fields(assigner.assign(*inputs, **kwargs)), is_tied


def assert_edge_cases_match_stock(name, seeds):
    positive_count = tied_count = 0
    for seed in seeds:
        cfg, inputs = make_edge_case(name, seed)
        kwargs = {}
        if name == 'TaskAlignedAssigner':
            kwargs['alpha'], kwargs['beta'] = [(1, 6), (0.5, 2), (0, 1), (1, 0)][seed % 4]
        expected, is_tied = run_stock_assigner(cfg, inputs, kwargs)
        actual = get_result_fields(build_assigner(cfg).assign(*inputs, **kwargs))
        for field, values in expected.items():
            message = f'seed={seed}, cfg={cfg}: {field} differs'
            assert_close(actual[field][~is_tied], values[~is_tied], msg=message)
        positive_count += (expected['gt_inds'] > 0).sum()
        tied_count += (expected['gt_inds'][is_tied] > 0).sum()
    assert tied_count < 0.25 * positive_count


@pytest.mark.filterwarnings('ignore:Invalid alpha', 'ignore:std')
@pytest.mark.parametrize('name', OPTION_VALUES)
def test_matches_stock_on_edge_cases(name, torch_backend):
    assert_edge_cases_match_stock(name, range(100))


@pytest.mark.filterwarnings('ignore:Invalid alpha')
@pytest.mark.parametrize('cfg', DEFAULT_CONFIGS[:3], ids=get_config_id)
def test_resolves_ties_of_whole_number_boxes_like_stock(cfg, backend_device):
    """`size` is large enough for the CPU backend to search groups of columns."""
    if backend_device.type != 'cpu':
        pytest.skip('the order of ties in topk depends on the device')
    inputs = make_inputs(cfg, make_random_boxes(40, seed=6).round(), size=288)
    inputs[0].scores[:] = 0.5
    inputs[0].bboxes = inputs[0].priors
    assert_close(run_assigner(cfg, inputs), run_assigner(cfg, inputs, prefix=''))


def test_top_k_resolves_ties_like_torch(monkeypatch):
    monkeypatch.setattr(selection, 'get_backend', lambda _: SimpleNamespace(NAME='numba'))
    matrix = torch.randint(1500, (50, 3000), generator=torch.Generator().manual_seed(0)).float()
    values, indices = selection.select_top_k(matrix, 9, match_ties=True)
    assert torch.equal(values, matrix.topk(9).values)
    assert torch.equal(indices.sort().values, matrix.topk(9).indices.sort().values)


@pytest.mark.parametrize(
    ('options', 'expected'),
    [
        (dict(pos_iou_thr=0.5, neg_iou_thr=0.25), 1),
        (dict(pos_iou_thr=0.75, neg_iou_thr=0.5), -1),
        (dict(pos_iou_thr=0.75, neg_iou_thr=(0.5, 0.625)), 0),
        (dict(pos_iou_thr=0.75, neg_iou_thr=0.25, match_low_quality=True, min_pos_iou=0.5), 1),
        (dict(pos_iou_thr=0.5, neg_iou_thr=0.25, ignore_iof_thr=0.5), 1),
    ],
    ids=str,
)
def test_overlap_equal_to_threshold_matches_stock(options, expected, torch_backend):
    """The prior's IoU with the box and its IoF with the ignore region are exactly 0.5."""
    cfg = dict(type='MaxIoUAssigner', match_low_quality=False) | options
    pred = InstanceData(priors=torch.tensor([[0.0, 0, 8, 8]]))
    gt_instances = InstanceData(bboxes=torch.tensor([[0.0, 0, 8, 4]]), labels=torch.tensor([0]))
    for prefix in 'Fused', '':
        assert run_assigner(cfg, [pred, gt_instances, gt_instances], prefix)['gt_inds'] == expected


@pytest.mark.filterwarnings('ignore:Invalid alpha')
def test_atss_accepts_iou_equal_to_threshold(torch_backend):
    """All candidates have the same IoU, which is therefore the mean plus the deviation."""
    pred = InstanceData(priors=torch.tensor([[0.0, 0, 8, 8], [8, 0, 16, 8]]))
    gt_instances = InstanceData(bboxes=torch.tensor([[0.0, 0, 16, 8]]), labels=torch.tensor([0]))
    for prefix in 'Fused', '':
        result = run_assigner(DEFAULT_CONFIGS[1], [pred, [2], gt_instances], prefix)
        assert result['gt_inds'].tolist() == [1, 1]


def test_soft_label_assigner_orders_costs_near_float32_overflow(torch_backend):
    """The second box contains no prior, and is 35 to 40 strides from the valid ones."""
    cfg = DEFAULT_CONFIGS[-1]
    inputs = make_inputs(cfg, torch.tensor([[1.0, 1, 31, 7], [310, 2, 311, 3]]))
    inputs[0].bboxes[:] = 0
    assert_close(run_assigner(cfg, inputs), run_assigner(cfg, inputs, prefix=''))


@pytest.mark.filterwarnings('ignore:Invalid alpha')
@pytest.mark.parametrize('cfg', DEFAULT_CONFIGS + NON_DEFAULT_CONFIGS, ids=get_config_id)
def test_matches_stock_for_any_chunk_size(cfg, torch_backend, monkeypatch):
    for seed, count in enumerate([1, 3, 7, 20, 40, 0]):
        monkeypatch.setitem(pairwise._MAX_MATRIX_SIZE, 'torch', 1000 if seed % 2 else 10**6)
        boxes = make_random_boxes(count, seed)
        boxes[:, 2:] += 14  # SimOTA's costs tie where a box contains too few priors
        inputs = make_inputs(cfg, boxes, seed)
        assert_close(run_assigner(cfg, inputs), run_assigner(cfg, inputs, prefix=''))


@pytest.mark.parametrize('cfg', DEFAULT_CONFIGS, ids=get_config_id)
def test_matches_stock_on_each_backend(cfg, backend_device):
    inputs = make_inputs(cfg, make_random_boxes(4) + torch.tensor([0, 0, 14, 14]))
    assert_close(
        run_assigner(cfg, inputs, device=backend_device), run_assigner(cfg, inputs, prefix='')
    )


def test_uses_mask_centre_of_mass(torch_backend):
    inputs = make_inputs(DEFAULT_CONFIGS[-1], make_random_boxes(6))
    inputs[1].masks = torch.zeros(6, 128, 128, dtype=torch.bool)
    for mask, (left, top, _, _) in zip(inputs[1].masks, inputs[1].bboxes.long(), strict=True):
        mask[top : top + 3, left : left + 6] = True
    assert_close(
        run_assigner(DEFAULT_CONFIGS[-1], inputs),
        run_assigner(DEFAULT_CONFIGS[-1], inputs, prefix=''),
    )


@pytest.mark.parametrize('cfg', DEFAULT_CONFIGS, ids=get_config_id)
class TestEveryAssigner:
    def test_ignores_priors_in_ignore_regions(self, cfg, torch_backend):
        inputs = make_inputs(cfg, torch.tensor([[5.0, 5, 37, 42], [85, 10, 125, 50]]))
        inputs[-1].bboxes = torch.tensor([[-50.0, -50, 60, 200], [90, 110, 128, 128]])
        baseline, actual = (
            run_assigner(dict(cfg, ignore_iof_thr=x), inputs)['gt_inds'] for x in (-1, 0.5)
        )
        assert (baseline == 1).any() and (actual[baseline == 1] == -1).all()
        assert torch.equal(actual == 2, baseline == 2)

    def test_handles_zero_area_and_out_of_image_boxes(self, cfg, torch_backend):
        degenerate = torch.tensor(
            [[30.0, 30, 30, 30], [900, 900, 950, 950], [-9e3, -9e3, -8e3, -8e3]]
        )
        actual = run_assigner(
            cfg, make_inputs(cfg, torch.cat([torch.tensor([[60.0, 60, 100, 110]]), degenerate]))
        )
        assert actual['max_overlaps'].isfinite().all()
        assert (actual['gt_inds'] == 1).any() and (actual['gt_inds'] > 1).sum() <= len(degenerate)

    def test_supports_box_overlaps_calculator(self, cfg, torch_backend):
        inputs = make_inputs(cfg, make_random_boxes(6))
        iou, nwd = (
            dict(cfg, iou_calculator=dict(type='BoxOverlaps', kind=x)) for x in ('iou', 'nwd')
        )
        max_overlaps = [
            run_assigner(x, inputs)['max_overlaps'].max().item() for x in (cfg, iou, nwd)
        ]
        assert max_overlaps[0] == pytest.approx(max_overlaps[1], abs=1e-5) != max_overlaps[2]

    def test_launch_count_and_memory_are_bounded(self, cfg, torch_backend):
        few, many = (make_inputs(cfg, make_random_boxes(count)) for count in (2, 100))
        work = [count_work(lambda x=x: build_assigner(cfg).assign(*x)) for x in (few, many)]
        assert work[0].launches == work[1].launches and work[1].syncs <= 1
        crowded = make_inputs(cfg, 4 * make_random_boxes(2000), size=512)
        with LargestTensor() as largest:
            run_assigner(cfg, crowded)
        assert largest.size <= 4 * pairwise._MAX_MATRIX_SIZE['torch']  # a view of the four corners
