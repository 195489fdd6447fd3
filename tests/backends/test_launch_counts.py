"""Launch and synchronization counts, measured on the CPU, and the torch backend's operators."""

import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from mmloss_ext import functional
from mmloss_ext.benchmark.launch_counter import Work, count_work
from mmloss_ext.ops.backend import use_backend
from tests.backends import cases


def test_counts_launches_syncs_and_bytes():
    x = torch.ones(4, 8)

    def run_step():
        y = x.T[None] + x[:, 0]  # views are free, and the column is read once
        return y.sum().item(), y[y > 0], y.tolist()

    sizes = (128 + 16 + 128), (128 + 4), (128 + 32), (128 + 32 + 128)
    assert count_work(run_step) == Work(launches=4, syncs=3, bytes=sum(sizes))


@pytest.mark.parametrize(
    'copy_to_host',
    [lambda x: x.cpu(), lambda x: x.cpu().detach().numpy(), lambda x: x.cpu()[0].tolist()],
)
def test_copy_to_host_counts_as_one_sync(copy_to_host):
    x = torch.ones(4, 8)
    assert count_work(lambda: [copy_to_host(x), copy_to_host(x)]) == Work(syncs=2)


def test_cases_cover_every_loss_and_option():
    losses = {x for x in functional.__all__ if x.endswith(('_loss', '_entropy'))}
    assert losses - set(cases.CALLS) == {'edge_ohem_cross_entropy'}  # a preset of OHEM
    for name, calls in cases.CALLS.items():
        if name.startswith(('am_', 'batch_')):
            continue  # none of their options is a kernel argument
        parameters = inspect.signature(getattr(functional, name)).parameters.values()
        options = {p.name for p in parameters if p.kind == p.KEYWORD_ONLY}
        shared_options = {
            'reduction',
            'avg_factor',
            'ignore_index',
            'align_corners',
            'loss_weight',
            'anneal_iters',
        }
        if 'pairs' in str(calls):  # these losses require use_sigmoid=True
            shared_options.add('use_sigmoid')
        assert options - shared_options <= {option for call in calls for option in call}, name


@pytest.mark.parametrize(('name', 'options'), cases.CASES, ids=cases.IDS)
def test_case_matches_float64(name, options, backend_device):
    value, gradient = cases.create_step(name, options, backend_device)()
    expected, expected_gradient = cases.create_step(name, options, dtype=torch.float64)()
    torch.testing.assert_close(value.cpu().double(), expected, rtol=1e-4, atol=1e-6)
    tolerance = 2e-4 * expected_gradient.abs().max()
    torch.testing.assert_close(gradient.cpu().double(), expected_gradient, rtol=0, atol=tolerance)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [x for x in tree_flatten([args, result])[0] if isinstance(x, torch.Tensor)]
        self.calls.append((operator.overloadpacket.__name__, args, {x.dtype for x in tensors}))
        return result


def is_rejected_on_cuda(name, args, dtypes):
    """Under `torch.use_deterministic_algorithms(True)`, in torch 2.1 without a cuBLAS setting."""
    if name == 'cumsum':
        return any(dtype.is_floating_point for dtype in dtypes)
    if name in ('nll_loss_forward', 'nll_loss2d_forward'):
        return args[3] != 0  # a reduction
    products = 'mm', 'bmm', 'mv', 'dot', 'addmm'
    return name in (*products, 'upsample_bilinear2d_backward', 'histc', 'kthvalue', 'put_')


@pytest.mark.parametrize(('name', 'options'), cases.CASES, ids=cases.IDS)
def test_torch_backend_is_deterministic_in_float32_without_synchronization(name, options):
    step = cases.create_step(name, options)
    with use_backend('torch'):
        expected = step()
        torch.use_deterministic_algorithms(True)
        try:
            step()  # the lookup tables are computed once, on the CPU
            with OperatorRecorder() as recorder:
                torch.testing.assert_close(step(), expected)
                recorder.calls.clear()
                step()
        finally:
            torch.use_deterministic_algorithms(False)
    assert not [name for name, _, dtypes in recorder.calls if torch.float64 in dtypes]
    rejected = {call[0] for call in recorder.calls if is_rejected_on_cuda(*call)}
    # Embedding losses use matrix products, as does the linear layer that computes the embeddings.
    assert rejected <= ({'mm', 'bmm'} if name.startswith(('am_', 'batch_')) else set())
    assert count_work(step).syncs == (
        name == 'lovasz_iou_loss' and not options.keys() & {'hinge', 'use_sigmoid'}
    )
