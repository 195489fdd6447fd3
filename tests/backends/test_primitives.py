"""The element-wise, selection and counting primitives on every backend."""

import math

import pytest
import torch
import torch.nn.functional as F

from mmloss_ext import functional, ops
from mmloss_ext.kernels import expr, operand_layout

FUNCTIONS = {
    'exp': (expr.exp, torch.exp),
    'log': (lambda x: expr.log(abs(x)), lambda x: x.abs().log()),
    'log1p': (lambda x: expr.log1p(x * x), lambda x: (x * x).log1p()),
    'atan': (expr.atan, torch.atan),
    'sigmoid': (expr.sigmoid, torch.sigmoid),
    'softplus': (expr.softplus, lambda x: -F.logsigmoid(-x)),
    'power': (lambda x: abs(x) ** 1.5 + abs(x) ** 0.5, lambda x: x.abs() ** 1.5 + x.abs() ** 0.5),
    'clamp': (lambda x: expr.minimum(expr.maximum(-2, x), 3), lambda x: x.clamp(-2, 3)),
}


def assert_close_in_float64(actual, expected, rtol=2e-5, atol=1e-12):
    actual = actual.detach().cpu().double()
    torch.testing.assert_close(actual, expected.double(), rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize('name', FUNCTIONS)
def test_function_and_derivative_match_torch(name, backend_device):
    formula, reference = FUNCTIONS[name]
    sizes = torch.logspace(-5, 1.3, 101)
    x = torch.cat([sizes, -sizes]).to(backend_device).requires_grad_()
    double = x.detach().cpu().double().requires_grad_()
    result, expected = ops.map_formula(formula, x), reference(double)
    assert_close_in_float64(result, expected.detach(), atol=2e-7 if name == 'log' else 1e-12)
    assert_close_in_float64(
        torch.autograd.grad(result.sum(), x)[0],
        torch.autograd.grad(expected.sum(), double)[0],
        atol=1e-12,
    )
    assert ops.map_formula(formula, x.detach() * torch.nan).isnan().all()


def _compute_mixed_operands(pair, label, column, scale):
    return expr.where(label == column, pair[0], -pair[1] * pair[0]) * scale


@pytest.mark.parametrize('shape', [(37, 3), (5, 21)])
def test_operands_broadcast_and_zero_weights_mask_nan(shape, backend_device):
    generator = torch.Generator().manual_seed(0)
    pairs = torch.randn(*shape, 2, generator=generator)
    label = torch.randint(shape[1], (shape[0], 1), generator=generator)
    weight, column = torch.rand(shape[0], 1, generator=generator), torch.arange(shape[1])
    weight[::2] = 0
    double = pairs.double().requires_grad_()
    expected = torch.where(label == column, double[..., 0], -double.prod(-1)) * 1.5 * weight
    pairs[::2] = torch.nan
    pairs, label, column, weight = (x.to(backend_device) for x in (pairs, label, column, weight))
    operands = ops.Columns(pairs.requires_grad_()), label, column, 1.5
    total = ops.sum_formula(_compute_mixed_operands, *operands, weight=weight)
    assert_close_in_float64(
        ops.map_formula(_compute_mixed_operands, *operands, weight=weight), expected.detach()
    )
    assert_close_in_float64(total, expected.detach().sum(), atol=1e-5)
    assert_close_in_float64(
        torch.autograd.grad(total, pairs)[0], torch.autograd.grad(expected.sum(), double)[0]
    )


def _multiply_add(pair, other):
    return pair[0] * other + pair[1]


@pytest.mark.parametrize('seed', range(12))
def test_supports_different_strides_for_one_shape(seed, backend_device):
    generator = torch.Generator().manual_seed(seed)
    shape = [(), (1,), (7,), (4, 1), (3, 9), (2, 5, 3)][seed % 6]

    def create_strided_tensor(sizes):
        order = torch.randperm(len(sizes), generator=generator).tolist()
        storage = torch.randn([sizes[k] + seed % 2 for k in order], generator=generator)
        storage = storage.to(backend_device).permute([order.index(k) for k in range(len(sizes))])
        return storage[tuple(slice(seed % 2, None) for _ in sizes)].requires_grad_()

    for _ in range(3):
        broadcast_shape = [
            size if torch.rand((), generator=generator) < 0.6 else 1 for size in shape
        ]
        pair, other = create_strided_tensor((*shape, 2)), create_strided_tensor(broadcast_shape)
        actual = ops.map_formula(_multiply_add, ops.Columns(pair), other)
        results = [
            (x, torch.autograd.grad(x.square().sum(), (pair, other)))
            for x in (actual, _multiply_add(pair.unbind(-1), other))
        ]
        torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ('pair_shape', 'other_shape'),
    [
        ((3, 5, 1), (3, 1, 70)),  # (images, boxes, priors)
        ((3, 5, 1), (70,)),
        ((3, 5, 70), (3, 1, 70)),  # scores with one label per prior
        ((2, 5, 4, 6), (2, 1, 4, 6)),
        ((2, 5000, 1), (2, 1, 3)),
    ],
)
def test_three_broadcast_axes_need_no_copy(pair_shape, other_shape, backend_device, monkeypatch):
    pair = torch.randn(*pair_shape, 2, device=backend_device, requires_grad=True)
    other = torch.randn(other_shape, device=backend_device, requires_grad=True)
    layouts, get_layout = [], operand_layout.get_operand_layout
    monkeypatch.setattr(
        operand_layout,
        'get_operand_layout',
        lambda *x: layouts.append(get_layout(*x)) or layouts[-1],
    )
    expected = _multiply_add(pair.unbind(-1), other)
    torch.testing.assert_close(ops.map_formula(_multiply_add, ops.Columns(pair), other), expected)
    totals = ops.sum_formula(_multiply_add, ops.Columns(pair), other), expected.sum()
    results = [(total, torch.autograd.grad(total, (pair, other))) for total in totals]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
    assert layouts and not any(layout.contiguous_copies for layout in layouts)


@pytest.mark.parametrize('count', [0, 1, 700, 2500, 9000])
@pytest.mark.parametrize('above', [math.inf, 1.0])
def test_select_hardest_is_exact_with_ties(count, above, backend_device):
    generator = torch.Generator().manual_seed(count)
    scores = (torch.randn(4500, generator=generator) * 4).round() / 4  # ties, and both zeros
    scores[::3] += torch.rand(1500, generator=generator) * 1e-4
    scores[7], scores[8] = torch.nan, torch.inf
    valid = torch.rand(4500, generator=generator) < 0.8
    valid[7] = True
    order = [i for i in scores.argsort(descending=True, stable=True).tolist() if valid[i]]
    expected = valid & ~(scores <= above)
    expected[order[:count]] = True
    inputs = [x.to(backend_device) for x in (scores, torch.tensor(count), valid)]
    assert torch.equal(ops.select_hardest_mask(*inputs, above=above).cpu(), expected)


@pytest.mark.parametrize('is_sample_biased', [False, True])
def test_select_hardest_is_exact_with_biased_subsample(is_sample_biased):
    scores = torch.rand(50_000, generator=torch.Generator().manual_seed(0)).round(decimals=3)
    scores[::101] += is_sample_biased
    expected = scores.argsort(descending=True, stable=True)[:3000].sort()[0]
    assert torch.equal(ops.select_hardest_mask(scores, 3000).nonzero()[:, 0], expected)


def test_gather_by_group_computes_value_and_gradient(backend_device):
    table = torch.tensor([2.0, 3, 5], device=backend_device, requires_grad=True)
    groups = torch.tensor([[2, -1, 0], [-100, 3, 2]], device=backend_device)
    values = ops.gather_by_group(table, groups)
    assert values.tolist() == [[5, 0, 2], [0, 0, 5]]
    assert torch.autograd.grad(values.square().sum(), table)[0].tolist() == [4, 0, 20]
    assert ops.gather_by_group(table, groups[:0]).shape == (0, 3)


def test_sum_by_group_computes_value_and_gradient(backend_device):
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(2, 2500, generator=generator).to(backend_device).requires_grad_()
    groups = torch.randint(-1, 6, (2, 2500), generator=generator)
    members = groups[..., None] == torch.arange(5)
    sums = ops.sum_by_group(values, groups.to(backend_device), 5, batched=True)
    assert_close_in_float64(sums, (values.detach().cpu().double()[..., None] * members).sum(1))
    factors = torch.arange(1.0, 6.0)
    (gradient,) = torch.autograd.grad((sums * factors.to(backend_device)).sum(), values)
    assert_close_in_float64(gradient, (members * factors).sum(-1))


@pytest.mark.parametrize('label', [3, -1, 65536 + 1, -(2**63)])
def test_reports_out_of_range_label(label, backend_device):
    labels = torch.tensor([0, 255, 2, label, 1], device=backend_device)
    with pytest.raises(ValueError, match=f'label {label}, but there are 3 classes'):
        ops.encode_labels(labels, 3, 255)
        ops.finish_checks()


@pytest.mark.parametrize('dtype', [torch.uint8, torch.int32, torch.bool])
def test_encodes_labels_of_any_integer_dtype(dtype, backend_device):
    classes, valid = ops.encode_labels(
        torch.tensor([1, 0, 1], device=backend_device).to(dtype), 2, 0
    )
    assert classes.tolist() == [1, -1, 1] and valid == 2


def create_detection_losses(device):
    """Return, for each detection loss, its input and the loss as a function of that input."""
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(2, 23, 2, generator=generator) * 40
    boxes, gt_boxes = torch.cat([corners, corners + 5 + corners.flip(1)], -1).to(device)
    logits = torch.randn(23, 7, generator=generator).to(device)
    labels = torch.randint(8, (23,), generator=generator).to(device)
    weight = (torch.arange(23.0) % 3).to(device)
    losses = {
        kind: (boxes, lambda x, kind=kind: functional.box_iou_loss(x, gt_boxes, weight, kind=kind))
        for kind in ('iou', 'giou', 'diou', 'ciou', 'eiou', 'siou', 'shape', 'nwd')
    }
    return losses | {
        'smooth_l1': (boxes, lambda x: functional.box_coord_loss(x, gt_boxes, kind='smooth_l1')),
        'focal': (logits, lambda x: functional.cls_focal_loss(x, labels, weight)),
        'ghm': (logits, lambda x: functional.cls_ghm_loss(x, labels, weight)),
    }


@pytest.mark.parametrize('name', create_detection_losses('cpu'))
def test_detection_losses_match_float64(name, backend_device):
    inputs, compute_loss = create_detection_losses(backend_device)[name]
    single, double = inputs.clone().requires_grad_(), inputs.double().requires_grad_()
    value, expected = compute_loss(single), compute_loss(double)
    (value + expected).backward()
    assert_close_in_float64(value, expected.detach().cpu())
    assert_close_in_float64(single.grad, double.grad.cpu(), rtol=1e-3, atol=1e-7)


def test_cumulative_weights_sort_stably_at_every_magnitude(backend_device):
    generator = torch.Generator().manual_seed(0)
    powers = torch.randint(-30, 30, (2, 300), generator=generator)
    scores = (torch.randn(2, 300, generator=generator) * 10.0**powers).repeat(1, 2)
    flags, weights = (
        torch.rand(2, 600, generator=generator) < 0.5,
        1 + torch.arange(600.0)[None] % 3,
    )
    cumulative, total = ops.compute_cumulative_weights(
        *(x.to(backend_device) for x in (scores, flags, weights))
    )
    order = scores.argsort(descending=True, stable=True)
    flagged_weights = (flags * weights).gather(1, order)
    torch.testing.assert_close(
        cumulative[..., 0].cpu().gather(1, order), flagged_weights.cumsum(1) - flagged_weights
    )
    torch.testing.assert_close(total.cpu()[:, 0], flagged_weights.sum(1))
