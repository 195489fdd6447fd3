"""Inputs and compilation helpers. The tests run on a GPU if there is one."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from mmloss_ext.ops.primitive import HAS_OPERATORS
from tests.backends.cases import Pair
from tests.nn import references
from tests.nn.variants import compute_value_and_gradient

DEVICE = torch.device('cuda' if torch.cuda.is_available() else 'cpu')
UNWEIGHTED = 'AMSoftmaxLoss', 'BatchHardTripletLoss'

requires_operators = pytest.mark.skipif(not HAS_OPERATORS, reason='a loss is a graph break')


def compile_fullgraph(function, backend='aot_eager', **options):
    """On a torch without the operators, graph breaks are allowed."""
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=HAS_OPERATORS, backend=backend, **options)


def create_inputs(name, options=None):
    pred, target = references.generate_inputs(name, options)
    target = tuple(target) if isinstance(target, Pair) else target
    return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), (pred, target))


def resize_batch(inputs, size):
    """Return `size` rows or images, by cycling through those of `inputs`."""
    return tree_map_only(torch.Tensor, lambda x: x[torch.arange(size) % len(x)], inputs)


def assert_steps_close(actual, expected, message=''):
    torch.testing.assert_close(
        actual, expected, rtol=1e-4, atol=1e-6, msg=lambda text: f'{message}\n{text}'
    )


def assert_matches_eager(compiled, eager, inputs, message=''):
    """Compare the value and the gradient of two functions on `inputs`."""
    actual = compute_value_and_gradient(compiled, *inputs)
    assert_steps_close(actual, compute_value_and_gradient(eager, *inputs), message)
