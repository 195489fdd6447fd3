"""Declaration, validation and effect of each option."""

import copy
import inspect
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mmloss_ext import functional, nn
from tests.nn.references import (
    PIXEL_FUNCTION_NAMES,
    QUALITY,
    compute_expected_loss,
    generate_inputs,
)
from tests.nn.variants import (
    VARIANTS,
    compute_value_and_gradient,
    create_loss,
    get_subclass_package,
)

pytestmark = pytest.mark.usefixtures('torch_backend')
NAMES = [name for name in nn.__all__ if name.endswith('Loss')]
CASES = [(name, options) for name, variants in VARIANTS.items() for options in variants]
assert_float32_close = partial(assert_close, rtol=2e-4, atol=2e-6, check_dtype=False)


@pytest.mark.parametrize(('name', 'options'), CASES, ids=str)
def test_option_matches_float64_reference(name, options):
    pred, target = generate_inputs(name, options)
    loss = create_loss(name, **options)
    expected = compute_value_and_gradient(
        partial(compute_expected_loss, loss, **options), pred.double(), target
    )
    assert_float32_close(compute_value_and_gradient(loss, pred, target), expected)
    adapter = create_loss(name, get_subclass_package(name in PIXEL_FUNCTION_NAMES), **options)
    assert_float32_close(compute_value_and_gradient(adapter, pred, target), expected)

    *others, (key, value) = options.items()
    changed = create_loss(name, **dict(others) | ({key: (9, 9)} if key == 'image_size' else {}))
    before = compute_value_and_gradient(copy.deepcopy(changed).eval(), pred, target)
    assert not all(map(partial(torch.allclose, rtol=1e-3), before, (x.float() for x in expected)))
    setattr(changed, key, value)
    for module in pickle.loads(pickle.dumps(changed)), changed:
        assert_float32_close(compute_value_and_gradient(module, pred, target), expected)


# These need several calls, ranks or steps, or soft targets, and have separate tests.
TESTED_SEPARATELY = {
    'reduction',
    'anneal_iters',
    'noisy_labels',
    'warm_up',
    'across_ranks',
    'soft_labels',
    'sample_rate',
    'num_classes',
    'embed_dims',
}


@pytest.mark.parametrize('name', NAMES)
def test_variants_cover_every_option(name):
    cls = getattr(nn, name)
    covered = {'momentum', 'eps', 'ignore_index', *TESTED_SEPARATELY}
    for base in cls.__mro__:
        covered |= {list(options)[-1] for options in VARIANTS.get(base.__name__, ())}
    assert set(cls.OPTIONS) - covered <= ({'use_sigmoid'} if name in QUALITY else set())


def test_area_below_eps_counts_as_zero():
    box = torch.tensor([[0.0, 0, 2, 2]])
    assert [nn.BoxIoULoss(kind='iou', eps=eps)(box, box) for eps in (3.9, 4.1)] == [0, 1]


@pytest.mark.parametrize('name', ['PixelGHMLoss', 'ClsGHMLoss', 'BoxCoordLoss'])
def test_ghm_momentum_weights_previous_counts(name):
    pred, target = generate_inputs(name)
    loss = create_loss(name, **dict(kind='ghm') if name == 'BoxCoordLoss' else {})
    assert not loss.state_dict()
    loss.momentum = 0.75
    once = loss(pred, target)
    twice = loss(pred.repeat_interleave(2, 0), target.repeat_interleave(2, 0))
    assert_float32_close(twice, once * 2 / (0.75 + 0.25 * 2))
    assert list(loss.state_dict()) == ['running.counts']


FUNCTIONS = [
    getattr(functional, x) for x in functional.__all__ if x.endswith(('loss', 'py', 'mask'))
]
CLASSES = [
    getattr(package, name)
    for package in dict.fromkeys([nn, get_subclass_package(True), get_subclass_package(False)])
    for name in package.__all__
    if name.endswith(('Loss', 'Sampler', 'Assigner'))
]


@pytest.mark.parametrize(
    'member', FUNCTIONS + CLASSES, ids=lambda x: f'{x.__module__}.{x.__name__}'
)
def test_options_are_explicit_typed_and_documented(member):
    assert member.__doc__.splitlines()[0].endswith('.') and not member.__doc__.startswith('Base')
    for name, parameter in inspect.signature(member).parameters.items():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation not in (parameter.empty, None)
        assert parameter.kind != parameter.KEYWORD_ONLY or f'\n    {name}: ' in member.__doc__


TYPED_SCRIPT = """
import torch
from mmloss_ext import Schedule, functional
from mmloss_ext.det import BoxIoULoss, HardRoISampler
from mmloss_ext.nn import AMSoftmaxLoss, PixelFocalLoss
from mmloss_ext.seg import OhemCELoss

x = torch.ones(1)
loss = PixelFocalLoss(gamma=Schedule(0, 2), class_weight=[1, 2], loss_weight=2)
loss.gamma = 0
now: float = loss.gamma
OhemCELoss(thresh=None, loss_name='loss'), AMSoftmaxLoss(10, 4), HardRoISampler(num=3)
value: torch.Tensor = functional.ohem_cross_entropy(x, x, weight=x, thresh=0.5, avg_factor=2)
OhemCELoss(thres=0.5)  # error
OhemCELoss(thresh='x')  # error
BoxIoULoss(kind='xiou')  # error
AMSoftmaxLoss()  # error
loss.gamma = 'x'  # error
functional.ohem_cross_entropy(x, x, thres=0.5)  # error
functional.box_iou_loss(x, x, kind='xiou')  # error
functional.am_softmax_loss(x, x, x, margins=1)  # error
"""


@pytest.mark.slow
def test_strict_mypy_accepts_valid_options_and_rejects_invalid_ones(tmp_path):
    pytest.importorskip('mypy')
    (tmp_path / 'user.py').write_text(TYPED_SCRIPT)
    command = [sys.executable, '-m', 'mypy', '--strict', '--follow-imports=silent']
    command += ['--cache-dir=.mypy_cache/strict', tmp_path / 'user.py']
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    lines = [line for line in result.stdout.splitlines() if ': error' in line]
    expected_lines = {
        k for k, line in enumerate(TYPED_SCRIPT.splitlines(), 1) if line.endswith('# error')
    }
    assert {int(line.split(':')[1]) for line in lines} == expected_lines, result.stdout


def test_rejected_value_leaves_options_unchanged():
    loss = nn.BoxIoULoss(kind='ciou', aspect_gate=True)
    for name, value in ('power', -1), ('kind', 'giou'), ('theta', 2), ('power', dict(first=1)):
        with pytest.raises(ValueError, match='aspect_gate' if name == 'kind' else name):
            setattr(loss, name, value)
    assert repr(loss) == "BoxIoULoss(kind='ciou', aspect_gate=True)" and loss.power == 1
    loss.set_options(kind='mpdiou', image_size=np.array([4, 3]), aspect_gate=False)
    assert loss.image_size == (4, 3)


def test_function_is_stateless_and_distinguishes_count_from_fraction():
    logits, labels = generate_inputs('OhemCELoss')
    with pytest.raises(TypeError, match=r'Use nn\.PixelGHMLoss'):
        functional.pixel_ghm_loss(logits, labels, momentum=0.5)
    kept = [functional.hard_pixel_mask(logits, labels, thresh=None, min_kept=x) for x in (1, 1.0)]
    assert [mask.sum() for mask in kept] == [2, (labels != 255).sum()]
    pred, target = generate_inputs('BoxIoULoss')
    first = functional.box_iou_loss(pred, target, kind='wiou')
    assert first == functional.box_iou_loss(pred, target, kind='wiou')
    assert_float32_close(first, nn.BoxIoULoss(kind='wiou', momentum=1)(pred, target))


def test_learnable_class_weight_is_registered_as_parameter():
    weights = torch.nn.Parameter(torch.ones(3))
    loss = nn.PixelFocalLoss(class_weight=weights)
    loss(*generate_inputs('PixelFocalLoss')).backward()
    assert list(loss.parameters()) == [weights] and weights.grad.any()
    loss.class_weight = None
    assert not loss.state_dict()


@pytest.mark.parametrize('name', PIXEL_FUNCTION_NAMES)
def test_pixel_loss_hierarchy_is_shallow(name):
    cls = getattr(get_subclass_package(True), name)
    assert len(cls.__mro__) <= (9 if name == 'OhemCELoss' else 11), cls.__mro__
