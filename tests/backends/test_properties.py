"""Properties of every loss: the result is correct, or an error is raised."""

import math

import pytest
import torch

from mmloss_ext import functional
from tests.backends.cases import CASES, IDS, create_case_inputs

pytestmark = pytest.mark.sweep

parametrize_cases = pytest.mark.parametrize(('name', 'options'), CASES, ids=IDS)
NON_FINITE = math.nan, math.inf, -math.inf


def has_probability_input(name, options):
    return options.get('activated') or 'gaussian' in name


def create_arguments(name, options, seed=0):
    options = dict(options)
    pred, *others = create_case_inputs(name, options.pop('inputs', None))
    if not has_probability_input(name, options):
        pred = pred + torch.rand(pred.shape, generator=torch.Generator().manual_seed(seed))
    return pred, others, options


def run_step(name, pred, others, options, device='cpu'):
    pred = pred.to(device).detach().requires_grad_()
    value = getattr(functional, name)(pred, *(x.to(device) for x in others), **options).sum()
    return value.detach(), torch.autograd.grad(value, pred)[0]


def has_pixel_input(pred):
    return pred.ndim == 4


def generate_exclusions(name, pred, others, options):
    """For each way to exclude a part of `pred`, yield its index and the other inputs."""
    target, *rest = others
    is_embedding = name.startswith(('am', 'batch'))
    excluded = 0 if has_pixel_input(pred) else slice(0, None, 3)
    if has_pixel_input(pred) or not target.is_floating_point():
        ignored = target.clone()
        ignored[excluded] = 255 if has_pixel_input(pred) else options.get('ignore_index', -100)
        yield excluded, [ignored, *rest]
    reads_neighbours = name.startswith(('haus', 'centre'))
    if not is_embedding and not reads_neighbours:
        shape = target.shape[:1] + target.shape[-2:] if has_pixel_input(pred) else len(pred)
        weight = rest[0].clone() if rest else torch.ones(shape)
        weight[excluded] = 0
        if not options.get('edge_radius'):  # edges are weighted, but depend only on the labels
            yield excluded, [target, weight]


@parametrize_cases
def test_excluded_elements_may_be_non_finite(name, options, backend_device):
    pred, others, options = create_arguments(name, options)
    for excluded, inputs in generate_exclusions(name, pred, others, options):
        expected = run_step(name, pred, inputs, options, backend_device)
        corrupted = pred.clone()
        noise = torch.tensor(NON_FINITE).repeat(corrupted[excluded].numel())
        corrupted[excluded] = noise[: corrupted[excluded].numel()].view_as(corrupted[excluded])
        torch.testing.assert_close(
            run_step(name, corrupted, inputs, options, backend_device), expected
        )
        assert expected[1].any() and not expected[1][excluded].any()


@parametrize_cases
def test_finite_loss_has_finite_gradient(name, options, monkeypatch):
    for seed, extreme in enumerate((*NON_FINITE, 1e4, -1e4, 0) * 4):
        monkeypatch.setenv('MMLOSS_BACKEND', 'torch' if seed < 12 else 'auto')
        pred, others, case_options = create_arguments(name, options, seed)
        indices = torch.randint(pred.numel(), (2,), generator=torch.Generator().manual_seed(seed))
        pred.view(-1)[indices] = extreme
        if has_probability_input(name, case_options):
            pred = pred.nan_to_num(0).clamp(0, 1)
        value, gradient = run_step(name, pred, others, case_options)
        assert gradient.isfinite().all() or not value.isfinite(), (seed, extreme)
        assert value.isfinite() or not math.isfinite(extreme), (seed, extreme)


@parametrize_cases
@pytest.mark.parametrize('dtype', [torch.float32, torch.float64], ids=str)
def test_second_derivative_is_correct_or_raises(name, options, dtype):
    pred, others, options = create_arguments(name, options)
    direction = torch.randn(pred.shape, generator=torch.Generator().manual_seed(1)).double()
    leaf = pred.to(dtype).requires_grad_()
    value = getattr(functional, name)(leaf * 1, *others, **options).sum()
    (gradient,) = torch.autograd.grad(value, leaf, create_graph=True)
    try:  # the square simulates a network, whose second derivative must not mask the loss's
        (actual,) = torch.autograd.grad(
            (gradient * direction).sum() + 0 * leaf.square().sum(), leaf
        )
    except RuntimeError as error:
        assert 'no second derivatives' in str(error)
        return
    high, low = (run_step(name, pred + h * direction, others, options)[1] for h in (1e-6, -1e-6))
    torch.testing.assert_close(actual.double(), (high - low) / 2e-6, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ('name', 'options'),
    [case for case in CASES if not create_arguments(*case)[1][0].is_floating_point()],
)
def test_accepts_labels_of_any_dtype(name, options, torch_backend):
    pred, (target, *rest), options = create_arguments(name, options)
    expected = run_step(name, pred, [target, *rest], options)
    for dtype in torch.uint8, torch.int32, torch.float32, torch.float16:
        torch.testing.assert_close(
            run_step(name, pred, [target.to(dtype), *rest], options), expected
        )
