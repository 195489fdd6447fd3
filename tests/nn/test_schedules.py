"""Options that follow a schedule."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from mmloss_ext import Schedule, nn, set_step
from mmloss_ext.kernels import module_loader
from mmloss_ext.ops import formula, pixels
from tests.nn.references import PIXEL_FUNCTION_NAMES, generate_inputs
from tests.nn.variants import (
    VARIANTS,
    compute_value_and_gradient,
    create_loss,
    get_subclass_package,
)


@pytest.mark.parametrize(
    ('schedule', 'expected'),
    [
        (dict(), [1, 1.5, 2, 2.5, 3, 3]),
        (dict(end=50), [1, 2, 3, 3, 3, 3]),
        (dict(begin=0.25, end=0.75), [1, 1, 2, 3, 3, 3]),
        (dict(begin=50), [1, 1, 1, 2, 3, 3]),
        (dict(begin=0.5, shape='step'), [1, 1, 3, 3, 3, 3]),
        (dict(shape='cosine'), [1, 2 - math.sqrt(0.5), 2, 2 + math.sqrt(0.5), 3, 3]),
    ],
)
def test_schedule_shape_gives_expected_values(schedule, expected):
    loss = nn.OhemCELoss(loss_weight=dict(first=1, last=3, **schedule))
    actual = []
    for step in range(0, 150, 25):
        set_step(step, 100)
        actual.append(loss.loss_weight)
    assert actual == pytest.approx(expected)


def test_rounds_only_integer_options():
    loss = nn.OhemCELoss(min_kept=Schedule(10, 0, end=3), edge_radius=Schedule(0, 1, end=3))
    loss.loss_weight = Schedule(0, 1, end=3)
    set_step(1)
    assert (loss.min_kept, loss.edge_radius, loss.loss_weight) == (7, 0, pytest.approx(1 / 3))


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(thresh=Schedule(0.5, 1.5)), 'thresh=1.5'),
        (dict(thresh=dict(first=None, last=0.5)), 'thresh=None'),
        (dict(thresh=None, min_kept=Schedule(0.5, 0.0)), 'keeps no pixel'),
        (dict(min_kept=Schedule(1.0, 1000)), 'both be ints or both floats'),
        (dict(edge_radius=Schedule(0, 1.5)), 'edge_radius=1.5'),
        (dict(anneal_iters=Schedule(1, 2)), 'must be an integer'),
        (
            dict(loss_weight=dict(start=0, last=1)),
            'loss_weight=.* must be a schedule of first, last',
        ),
        (dict(loss_weight=dict(first=0, last=1, end=1e4)), r'end=10000\.0 .* an int'),
        (dict(loss_weight=dict(first=0, last=1, begin=0.5, end=1)), 'both steps'),
        (dict(loss_weight=dict(first=0, last=1, begin=9, end=5)), 'begin <= end'),
        (
            dict(loss_weight=dict(first=0, last=1, shape='step')),
            r"shape='step'.* begin (>|above) 0",
        ),
        (dict(anneal_iters=5, progress=0.5), 'progress=0.5 would do nothing'),
    ],
)
def test_rejects_invalid_schedule(options, message):
    with pytest.raises(ValueError, match=message):
        nn.OhemCELoss(**options)


def test_training_requires_step_and_evaluation_uses_last_value():
    loss = nn.PixelFocalLoss(gamma=Schedule(0, 3))
    batch = generate_inputs('PixelFocalLoss')
    for update_step in lambda: None, lambda: set_step(5):
        update_step()
        with pytest.raises(ValueError, match=r'gamma=Schedule.*set_step\(step, total\)'):
            loss(*batch)
    assert_close(loss.eval()(*batch), nn.PixelFocalLoss(gamma=3)(*batch))


def test_uses_most_recent_step_of_runner_or_caller():
    loss = nn.SoftDiceLoss(smooth=Schedule(0, 10, end=10))
    hub = pytest.importorskip('mmengine.logging').MessageHub.get_current_instance()
    for step, update_step in enumerate([set_step, partial(hub.update_info, 'iter')] * 2, 1):
        update_step(step)
        assert loss.smooth == step


def _is_numeric(name, options):
    key, value = list(options.items())[-1]
    return isinstance(value, int | float) and Schedule in getattr(nn, name).OPTIONS[key].types


NUMERIC = [
    (name, x) for name, variants in VARIANTS.items() for x in variants if _is_numeric(name, x)
]


def _count_programs():
    return (
        formula._create_program.cache_info().misses,
        pixels._create_class_program.cache_info().misses,
    )


@pytest.mark.parametrize(('name', 'options'), NUMERIC, ids=str)
def test_numeric_option_follows_schedule_without_retracing(name, options, torch_backend):
    key, value = list(options.items())[-1]
    is_count = int in getattr(nn, name).OPTIONS[key].types and isinstance(value, int)
    first = value + 2 if is_count else 0.9 * value or 0.5
    loss = create_loss(
        name,
        get_subclass_package(name in PIXEL_FUNCTION_NAMES),
        **options | {key: Schedule(first, value, end=2)},
    )
    batch = generate_inputs(name)
    traced = []
    for step in range(3):
        set_step(step)
        current = (first, (first + value) / 2, value)[step]
        unscheduled = create_loss(name, **options | {key: round(current) if is_count else current})
        unscheduled.load_state_dict(loss.state_dict())
        before = _count_programs()
        actual = compute_value_and_gradient(loss, *batch)
        traced.append(_count_programs() != before)
        assert_close(actual, compute_value_and_gradient(unscheduled, *batch), rtol=1e-4, atol=1e-6)
    assert not any(traced[1:])


@pytest.mark.parametrize(
    ('name', 'options', 'key'),
    [
        ('ClsFocalLoss', {}, 'gamma'),
        ('PixelFocalLoss', dict(use_sigmoid=True), 'gamma'),
        ('PixelCrossEntropyLoss', {}, 'label_smoothing'),
        ('BoxIoULoss', dict(kind='iou'), 'focal_gamma'),
    ],
)
def test_changed_number_compiles_no_kernel(name, options, key, backend_device):
    batch = [x.to(backend_device) for x in generate_inputs(name)]
    last = 2 if key == 'gamma' else 1
    loss = create_loss(name, **options, **{key: Schedule(0, last, end=2)})
    modules = []
    for step in range(3):
        set_step(step)
        expected = compute_value_and_gradient(
            create_loss(name, **options, **{key: last * step / 2}), batch[0].double(), batch[1]
        )
        assert_close(
            compute_value_and_gradient(loss, *batch),
            expected,
            rtol=1e-4,
            atol=1e-6,
            check_dtype=False,
        )
        modules.append(module_loader.import_template.cache_info().misses)
    for value in 0.3, 0.7:
        setattr(loss, key, value)
        compute_value_and_gradient(loss, *batch)
    assert set(modules) == {module_loader.import_template.cache_info().misses}


def test_zero_weight_loss_stays_in_autograd_graph(torch_backend):
    set_step(0)
    for name in VARIANTS:
        loss = create_loss(name, loss_weight=Schedule(0, 1, begin=10, shape='step'))
        value, gradient = compute_value_and_gradient(loss, *generate_inputs(name))
        assert value == 0 and torch.equal(gradient, torch.zeros_like(gradient))
