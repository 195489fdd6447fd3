"""Kernel launches and host synchronizations of whole steps, compared with stock's."""

from importlib.util import find_spec

import pytest
import torch

from mmloss_ext.benchmark import det, det_torch
from mmloss_ext.benchmark.launch_counter import count_work
from mmloss_ext.benchmark.seg import HEADS
from mmloss_ext.kernels import eager
from mmloss_ext.seg import fuse_decode_heads
from tests.backends.pixel_reference import create_pixel_inputs
from tests.seg.helpers import build_head, make_data_samples, sum_losses

needs_triton = pytest.mark.skipif(not find_spec('triton'), reason='needs Triton')
CPU = torch.device('cpu')


def count_head_work(settings, triton=False, classes=19, present=19, **loss_options):
    """`loss_by_feat` with its accuracy, the sum of the losses, and the backward pass."""
    settings = dict(settings)
    losses = [loss | loss_options for loss in settings.pop('loss_decode')]
    decode_head = fuse_decode_heads(build_head(*losses, num_classes=classes, **settings))
    logits = create_pixel_inputs(0, 2, classes, (16, 24))[0].requires_grad_()
    batch = make_data_samples(create_pixel_inputs(0, 2, present, output=(128, 192))[1])
    return count_work(
        lambda: torch.autograd.grad(sum_losses(decode_head.loss_by_feat(logits, batch)), logits),
        triton,
    )


@needs_triton
@pytest.mark.parametrize(
    ('name', 'options', 'budget'),
    [
        ('CE', {}, 15),
        ('CE', dict(loss_weight=0.4), 15),
        ('OHEM', {}, 25),
        ('OHEM', dict(min_kept=0.1, loss_weight=0.4, class_weight=[2.0] * 19), 25),
        ('CE + Dice', {}, 25),
        ('CE + Dice', dict(loss_weight=0.4), 25),
    ],
)
def test_triton_head_stays_within_launch_budget(name, options, budget):
    work = count_head_work(HEADS[name][0], triton=True, **options)
    assert work.launches <= budget and work.syncs == 0
    assert work.bytes < count_head_work(HEADS[name][1]).bytes / 4


@pytest.mark.parametrize('loss_weight', [1.0, 0.4])
@pytest.mark.parametrize('name', ['CE', 'OHEM', 'Dice', 'CE + Dice'])
def test_torch_head_launches_no_more_than_stock(name, loss_weight):
    fused, stock = (count_head_work(settings, loss_weight=loss_weight) for settings in HEADS[name])
    assert fused.launches <= stock.launches and fused.syncs == 0 < stock.syncs


@pytest.mark.parametrize('triton', [False, pytest.param(True, marks=needs_triton)])
@pytest.mark.parametrize(('classes', 'present'), [(19, 19), (150, 40)])
def test_lovasz_sorts_the_present_classes_in_fewer_launches(classes, present, triton, monkeypatch):
    # Sort as many classes per chunk as with 16 million pixels.
    target = 'mmloss_ext.kernels.gpu' if triton else 'mmloss_ext.kernels.eager'
    backend = pytest.importorskip(target)
    monkeypatch.setattr(
        backend, 'SORT_CHUNK_SIZE', backend.SORT_CHUNK_SIZE * 2 * 128 * 192 // 2**24
    )
    row_counts = []

    def record_row_count(scores, *others):
        row_counts.append(len(scores))
        return eager.counting.compute_cumulative_weights(scores, *others)

    for module in {eager, backend}:
        monkeypatch.setattr(module, 'compute_cumulative_weights', record_row_count)
    fused, stock = (count_head_work(x, triton, classes, present) for x in HEADS['Lovasz'])
    assert fused.launches < stock.launches and fused.syncs == 1
    assert sum(row_counts) == 2 * present  # a warm-up step and a counted one


# On the torch backend, masking the ignored elements, for which stock gives NaN, adds launches.
@pytest.mark.parametrize('loss', det.MODULES)
def test_detection_loss_stays_within_launch_budget(loss):
    fused, stock = det.build_module_steps(CPU, loss, 2000).values()
    extra_launches = {'L1': 2, 'softmax': 5, 'distribution': 5, 'mask': 5}.get(loss.split()[0], 0)
    stock_launches = count_work(stock).launches
    for triton in {False, bool(find_spec('triton'))}:
        work = count_work(fused, triton)
        assert (
            work.launches <= (0.6 * stock_launches if triton else stock_launches + extra_launches)
            and work.syncs == 0
        )


@pytest.mark.parametrize('kind', det_torch.IOU_BASELINES)
def test_iou_loss_launches_no_more_than_any_baseline(kind):
    fused, *baselines = map(count_work, det_torch.build_iou_steps(CPU, kind, 50, 40).values())
    assert fused.launches <= min(baseline.launches for baseline in baselines)
