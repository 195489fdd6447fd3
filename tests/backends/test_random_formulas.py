"""Randomly generated formulas, compared with torch's autograd in float64."""

import operator
import random

import pytest
import torch

from mmloss_ext import ops
from mmloss_ext.kernels import expr

# Each takes the library, `expr` or `torch`, and two values.
OPERATIONS = [
    *(lambda _, a, b, op=op: op(a, b) for op in (operator.add, operator.sub, operator.mul)),
    lambda _, a, b: a / (1 + b * b),
    lambda _, a, b: -a,
    lambda _, a, b: abs(a - 0.3) ** 1.5,
    lambda m, a, b: m.minimum(a, b),
    lambda m, a, b: m.maximum(a, -b),
    lambda m, a, b: m.where(a < b + 0.1, a * b, 0),
    lambda m, a, b: m.where((a > 0.1) & ~(b > 0.2), 0, b),
    lambda m, a, b: m.detach(a) * b,
    lambda m, a, b: m.sigmoid(a),
    lambda m, a, b: m.atan(a),
    lambda m, a, b: m.exp(-a * a),
    lambda m, a, b: m.log1p(a * a),
    lambda m, a, b: m.sqrt(1 + a * a),
]


def create_random_formula(seed, library):
    def compute_value(box, other):
        rng, values = random.Random(seed), [*box, other]
        for _ in range(6):  # symmetric x and y subexpressions, which the torch backend stacks
            operation = rng.choice(OPERATIONS)
            first, second = (rng.randrange(len(box) // 2) * 2 for _ in range(2))
            box = [*box, *(operation(library, box[first + k], box[second + k]) for k in (0, 1))]
        values += box[4:]
        for _ in range(8):
            values.append(rng.choice(OPERATIONS)(library, *rng.choices(values, k=2)))
        return sum(values[-4:]) + box[-1] * box[-2] * other

    return compute_value


def assert_formula_matches_torch(seed, device):
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(shape, generator=generator) for shape in [(37, 4), 37, 37]]
    weight = inputs.pop().clamp(min=0)
    doubles = [x.double().requires_grad_() for x in inputs]
    expected = create_random_formula(seed, torch)(doubles[0].unbind(-1), doubles[1]) * weight
    box, other = (x.to(device).requires_grad_() for x in inputs)
    evaluate = ops.sum_formula if seed % 2 else ops.map_formula
    actual = evaluate(
        create_random_formula(seed, expr), ops.Columns(box), other, weight=weight.to(device)
    ).sum()
    torch.testing.assert_close(
        [x.cpu().double() for x in (actual, *torch.autograd.grad(actual, [box, other]))],
        [expected.sum(), *torch.autograd.grad(expected.sum(), doubles)],
        rtol=1e-3,
        atol=1e-4,
    )


def test_random_formulas_match_on_torch_backend(torch_backend):
    for seed in range(150):
        assert_formula_matches_torch(seed, 'cpu')


@pytest.mark.parametrize('seed', [150, 151])
def test_random_formulas_match_on_every_backend(seed, backend_device):
    assert_formula_matches_torch(seed, backend_device)


@pytest.mark.parametrize('exponent', [10, 7, -3])
def test_computes_integer_powers_of_negative_base(exponent, backend_device):
    x = torch.tensor([-2.0], device=backend_device, requires_grad=True)
    value = ops.sum_formula(lambda x: x**exponent, x)
    assert value.item() == pytest.approx((-2) ** exponent)
    derivative = exponent * (-2) ** (exponent - 1)
    assert torch.autograd.grad(value, x)[0].item() == pytest.approx(derivative)
