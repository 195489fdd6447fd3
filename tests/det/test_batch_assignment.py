"""Assignment and sampling of a whole batch, against mmdet's for each image."""

import random

import pytest
import torch
from mmdet.models.task_modules import AssignResult, RandomSampler
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmloss_ext.benchmark.launch_counter import count_work
from mmloss_ext.det.assigners import batch, ground_truth, pairwise
from mmloss_ext.det.assigners.ground_truth import pack_ground_truth
from mmloss_ext.det.assigners.random_sampling import sample_randomly
from tests.det.helpers import make_random_boxes
from tests.det.test_assigners import (
    DEFAULT_CONFIGS,
    NON_DEFAULT_CONFIGS,
    OPTION_VALUES,
    STRIDES,
    build_assigner,
    get_config_id,
    make_edge_case,
    make_inputs,
    run_assigner,
    run_stock_assigner,
)
from tests.seg.test_heads import LargestTensor

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'

pytestmark = pytest.mark.filterwarnings('ignore:Invalid alpha', 'ignore:std')


@pytest.fixture(params=['padded', 'unpadded'])
def layout_device(request, monkeypatch, torch_backend):
    """Runs the test with a GPU's padded matrices and with the CPU's loop. Returns the device."""
    is_padded = request.param == 'padded'
    monkeypatch.setattr(batch, 'is_launch_bound', lambda _: is_padded)
    return DEVICE if is_padded else 'cpu'


def make_images(cfg, box_counts, size=128):
    """The arguments of `assign` for each image. The boxes are large enough to avoid tied costs."""
    growth = torch.tensor([0, 0, 14, 14])
    images = [
        make_inputs(cfg, make_random_boxes(count, seed) + growth, seed, size)
        for seed, count in enumerate(box_counts)
    ]
    images[-1][-1] = None  # no ignore regions
    return images


def prepare_assignment(cfg, images, valid_mask=None, device='cpu', shares_priors=True):
    """A function that packs the ground truth and calls `assign_batch`."""
    fields = 'priors', 'bboxes', 'scores'
    priors, boxes, scores = (torch.stack([x[0].get(k) for x in images]).to(device) for k in fields)
    instances = [[None if x[k] is None else x[k].to(device) for x in images] for k in (-2, -1)]
    kwargs = dict(pred_boxes=boxes, scores=scores)
    if 'ATSS' in cfg['type']:
        kwargs['level_sizes'] = images[0][1]
    priors = priors[0] if shares_priors else priors
    valid_mask = None if valid_mask is None else valid_mask.to(device)
    assigner = build_assigner(cfg)
    return lambda: assigner.assign_batch(
        priors, pack_ground_truth(*instances), valid_mask, **kwargs
    )


def select_valid_priors(image, mask):
    level_sizes = [[int(x.sum()) for x in mask.split(image[1])]] if len(image) == 4 else []
    return [image[0][mask], *level_sizes, *image[-2:]]


def assert_batch_matches_stock(cfg, images, valid_mask=None, **kwargs):
    result = prepare_assignment(cfg, images, valid_mask, **kwargs)()
    actual = {name: x.cpu() for name, x in result._asdict().items() if x is not None}
    if valid_mask is None:
        valid_mask = torch.ones_like(actual['gt_inds'], dtype=torch.bool)
    assert (actual['gt_inds'][~valid_mask] == -1).all()
    assert all(x.isfinite().all() for x in actual.values())
    for index, (image, mask) in enumerate(zip(images, valid_mask, strict=True)):
        expected, is_tied = run_stock_assigner(cfg, select_valid_priors(image, mask), {})
        assert actual.keys() == expected.keys() - {'labels'}
        for name, values in actual.items():
            message = f'cfg={cfg}, image {index}: {name} differs'
            assert_close(values[index, mask][~is_tied], expected[name][~is_tied], msg=message)


def make_valid_mask(images, seed=0):
    """Random masks. The second image has few valid priors, and the third has none."""
    generator = torch.Generator().manual_seed(seed)
    fractions = torch.tensor([0.8, 0.2, 0, 1, 0.5])[: len(images), None]
    return torch.rand(len(images), len(images[0][0]), generator=generator) < fractions


@pytest.mark.parametrize('cfg', DEFAULT_CONFIGS + NON_DEFAULT_CONFIGS, ids=get_config_id)
@pytest.mark.parametrize('max_size', [8000, 10**6])
def test_matches_stock_for_each_image(cfg, max_size, layout_device, monkeypatch):
    monkeypatch.setitem(pairwise._MAX_MATRIX_SIZE, 'torch', max_size)
    images = make_images(cfg, [3, 12, 2, 0, 7])
    for seed, image in enumerate(images):  # a jitter, so that no distances tie
        noise = torch.rand(image[0].priors.shape, generator=torch.Generator().manual_seed(seed))
        image[0].priors[:, :2] += noise[:, :2]
    options = dict(device=layout_device, shares_priors=False)
    assert_batch_matches_stock(cfg, images, make_valid_mask(images), **options)
    for image in images:
        image[0].priors = images[0][0].priors
    assert_batch_matches_stock(cfg, images, device=layout_device)
    assert_batch_matches_stock(cfg, make_images(cfg, [0, 0]), device=layout_device)


@pytest.mark.parametrize('name', OPTION_VALUES)
def test_matches_stock_on_edge_cases(name, layout_device):
    """On padded matrices, `topk` may break the ties of ATSS and task alignment differently."""
    is_padded = batch.is_launch_bound(torch.empty(0))
    for seed in range(12):
        cfg, image = make_edge_case(name, seed)
        images = [image, *make_images(cfg, [0, 20])]
        for other in images[1:]:
            other[-2].bboxes = type(image[-2].bboxes)(other[-2].bboxes)
        if is_padded and name in ('ATSSAssigner', 'TaskAlignedAssigner'):
            cfg.pop('ignore_iof_thr', None)  # ignored priors have tied distances
            noise = torch.rand(image[0].priors.shape, generator=torch.Generator().manual_seed(seed))
            image[0].scores += 0.01 * noise[:, :1]
            for other in images:
                other[0].priors = other[0].priors + noise
        valid_mask = make_valid_mask(images, seed).roll(1, 0).flip(0) if seed % 2 else None
        assert_batch_matches_stock(cfg, images, valid_mask, device=layout_device)


@pytest.mark.parametrize('cfg', DEFAULT_CONFIGS, ids=get_config_id)
class TestEveryAssigner:
    def test_matches_stock_on_each_backend(self, cfg, backend_device):
        images = make_images(cfg, [3, 1])
        assert_batch_matches_stock(cfg, images, make_valid_mask(images), device=backend_device)

    def test_options_without_stock_equivalent_match_one_image(self, cfg, layout_device):
        cfg = dict(cfg, ignore_iof_thr=0.9, iou_calculator=dict(type='BoxOverlaps', kind='nwd'))
        images = make_images(cfg, [2, 0, 6])
        result = prepare_assignment(cfg, images, device=layout_device)()
        for index, image in enumerate(images):
            expected = run_assigner(cfg, image, device=layout_device)
            assert_close(result.gt_inds[index].cpu(), expected['gt_inds'])
            assert_close(result.max_overlaps[index].cpu(), expected['max_overlaps'])

    @pytest.mark.parametrize('dtype', [torch.float16, torch.float64], ids=str)
    def test_accepts_predictions_of_other_dtypes(self, cfg, dtype, layout_device):
        images = make_images(cfg, [2, 4])
        results = []
        for step_dtype in dtype, torch.float32:
            for pred, *_ in images:
                pred.bboxes, pred.scores = pred.bboxes.to(step_dtype), pred.scores.to(step_dtype)
            results.append(prepare_assignment(cfg, images, device=layout_device)())
        assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-5)

    def test_launch_count_is_constant(self, cfg):
        pytest.importorskip('triton')
        few, many = make_images(cfg, [2, 1]), make_images(cfg, [40, 0, 3, 9, 1])
        if 'ATSS' in cfg['type']:
            few[0][1] = [sum(few[0][1])]  # one level
        steps = [prepare_assignment(cfg, x, make_valid_mask(x)) for x in (few, many)]
        work = [count_work(step, triton=True) for step in steps]
        assert work[0].launches == work[1].launches <= 31
        assert work[0].syncs == work[1].syncs == 0

    def test_memory_is_bounded(self, cfg, layout_device, monkeypatch):
        monkeypatch.setitem(pairwise._MAX_MATRIX_SIZE, 'torch', 100_000)
        step = prepare_assignment(
            cfg, make_images(cfg, [200, 1, 1], size=256), device=layout_device
        )
        with LargestTensor() as largest:
            step()
        assert largest.size <= 4 * 100_000  # a view of the four corners


@pytest.mark.parametrize(
    ('shape', 'has_image_columns'), [((32, 100, 8400), True), ((2, 100, 268_569), False)]
)
def test_recipes_need_one_chunk_on_a_gpu(shape, has_image_columns, monkeypatch):
    monkeypatch.setitem(pairwise._MAX_MATRIX_SIZE, 'torch', pairwise._MAX_MATRIX_SIZE['triton'])
    monkeypatch.setenv('MMLOSS_BACKEND', 'torch')
    chunks = pairwise.split_rows(torch.empty(*shape[:2], 4), shape[2], has_image_columns)
    assert len(list(chunks)) == 1


@pytest.mark.parametrize('level_sizes', [[4, 300, 32], [36, 100, 200], [336]], ids=str)
def test_atss_accepts_levels_in_any_order_of_size(level_sizes, layout_device):
    cfg = DEFAULT_CONFIGS[1]
    images = make_images(cfg, [3, 8])
    for image in images:
        image[1] = level_sizes
    assert_batch_matches_stock(cfg, images, device=layout_device)


@pytest.mark.parametrize('max_size', [1, 10**6])
def test_uses_mask_centres_of_mass(max_size, layout_device, monkeypatch):
    monkeypatch.setattr(ground_truth, '_MAX_MASK_GROUP_SIZE', max_size)
    cfg = DEFAULT_CONFIGS[-1]
    images = make_images(cfg, [3, 0, 6, 2])
    for (_, gt, _), width in zip(images, [128, 128, 128, 160], strict=True):
        gt.masks = torch.zeros(len(gt), 128, width, dtype=torch.bool)
        for mask, (left, top, _, _) in zip(gt.masks, gt.bboxes.long(), strict=True):
            mask[top : top + 3, left : left + 6] = True
    assert_batch_matches_stock(cfg, images, device=layout_device)


def test_gathers_padded_ground_truth():
    boxes = torch.arange(1.0, 13, device=DEVICE).view(3, 4)
    labels = torch.tensor([7, 8, 9], device=DEVICE)
    instances = InstanceData(bboxes=boxes, labels=labels)
    gt = pack_ground_truth([instances[:1], instances[:0], instances[1:]])
    assert gt.counts == [1, 0, 2]
    assert gt.labels.tolist() == [[7, -1], [-1, -1], [8, 9]]
    assert torch.equal(gt.boxes[gt.is_valid], boxes)
    gt_inds = torch.tensor([[1, 0, -1], [0, -1, 0], [-1, 2, 1]], device=DEVICE)
    assert gt.gather_labels(gt_inds).tolist() == [[7, -1, -1], [-1, -1, -1], [-1, 9, 8]]
    assert gt.gather_boxes(gt_inds)[..., 0].tolist() == [[1, 0, 0], [0, 0, 0], [0, 9, 5]]


def test_rejects_incomplete_arguments(torch_backend):
    pred, _, instances, _ = make_inputs(DEFAULT_CONFIGS[1], make_random_boxes(2))
    with pytest.raises(ValueError, match='same positive length, got 1 and 2'):
        pack_ground_truth([instances], [None, None])
    gt = pack_ground_truth([instances])
    with pytest.raises(ValueError, match='level_sizes must sum to the prior count 336'):
        build_assigner(DEFAULT_CONFIGS[1]).assign_batch(pred.priors, gt, level_sizes=STRIDES)
    with pytest.raises(ValueError, match='needs pred_boxes and scores'):
        build_assigner(DEFAULT_CONFIGS[2]).assign_batch(pred.priors, gt)


def sample_with_stock(gt_inds, options):
    sampler = RandomSampler(add_gt_as_proposals=False, **options)
    pred = InstanceData(priors=torch.zeros(gt_inds.shape[1], 4))
    gt = InstanceData(bboxes=torch.zeros(2, 4), labels=torch.arange(2))
    return [sampler.sample(AssignResult(2, x, x.float(), x - 1), pred, gt) for x in gt_inds]


@pytest.mark.parametrize('seed', range(20))
def test_random_sampling_matches_stock(seed):
    rng = random.Random(seed)
    options = dict(
        num=rng.choice([1, 8, 40, 500]),
        pos_fraction=rng.choice([0, 0.25, 0.5, 1]),
        neg_pos_ub=rng.choice([-1, -1, 0, 1.5, 3]),
    )
    torch.manual_seed(seed)
    gt_inds = torch.randint(-1, 3, (5, 60 if seed else 0))
    gt_inds[1].clamp_(max=0)
    gt_inds[2], gt_inds[3] = -1, 1
    torch.manual_seed(seed)
    expected = sample_with_stock(gt_inds, options)
    expected_state = torch.get_rng_state()
    torch.manual_seed(seed)
    sample = sample_randomly(gt_inds.to(DEVICE), **options)
    assert torch.equal(torch.get_rng_state(), expected_state)
    assert sample.pos_counts == [len(x.pos_inds) for x in expected]
    assert sample.neg_counts == [len(x.neg_inds) for x in expected]
    pairs = [[k, int(i)] for k, x in enumerate(expected) for i in (*x.pos_inds, *x.neg_inds)]
    assert torch.stack(sample.get_indices(), 1).tolist() == pairs
    for name, masks in zip(('pos_inds', 'neg_inds'), sample.create_masks(), strict=True):
        actual = [mask.nonzero()[:, 0].tolist() for mask in masks]
        assert actual == [getattr(x, name).tolist() for x in expected]


@pytest.mark.parametrize('image_count', [2, 6])
def test_random_sampling_synchronizes_once(image_count):
    gt_inds = torch.arange(-1, 3).repeat(image_count, 20)
    work = count_work(lambda: sample_randomly(gt_inds, 8, 0.5).create_masks())
    assert work.syncs == 1
    assert work.launches <= 7 + 2 * image_count  # `randperm` runs on the host, twice per image
