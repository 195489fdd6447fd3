"""Every operator passes `torch.library.opcheck`, on the arguments that the losses pass to it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from mmloss_ext import Schedule, nn, set_step
from mmloss_ext.core.distributed import sum_across_ranks
from mmloss_ext.ops.primitive import Primitive
from tests.compile.helpers import DEVICE, compile_fullgraph, create_inputs, requires_operators
from tests.nn.variants import compute_value_and_gradient, create_loss

pytestmark = requires_operators

# The operators to check, and a loss that calls them.
CALLERS = [
    (['encode_labels', 'check_values', 'select_hardest', 'softmax_pass'], 'OhemCELoss', {}),
    (['softmax_pass', 'softmax_pass_backward'], 'SoftDiceLoss', {}),
    (['formula', 'formula_backward', 'scheduled_value'], 'BoxIoULoss', dict(power=Schedule(1, 2))),
    (
        ['formula', 'formula_backward', 'row_normalizers'],
        'ClsCrossEntropyLoss',
        dict(reduction='none'),
    ),
    (['class_sum', 'class_sum_backward'], 'PixelFocalLoss', dict(use_sigmoid=True, gamma=1.5)),
    (['sum_by_group', 'gather_by_group'], 'PixelGHMLoss', {}),
    (['channel_map', 'channel_map_backward', 'squared_distances'], 'HausdorffDTLoss', {}),
    (['upsample', 'upsample_backward'], 'BoundaryDistanceLoss', {}),
    (['lovasz_softmax'], 'LovaszIoULoss', {}),
    (['cumulative_weights'], 'LovaszIoULoss', dict(use_sigmoid=True)),
    (['draw_priorities'], 'AMSoftmaxLoss', dict(sample_rate=0.5)),
]
PRIMITIVES = {
    cls.operator._name: cls for cls in Primitive.__subclasses__() if hasattr(cls, 'operator')
}


def record_calls(loss, inputs):
    """Return the arguments of the last call of each operator in a compiled step."""
    calls = {}

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            has_token = target is torch.ops.higher_order.with_effects
            operator, *arguments = args[1:] if has_token else (target, *args)
            if getattr(operator, 'namespace', None) == 'mmloss_ext':
                calls[operator._opname] = arguments
            return super().call_function(target, args, kwargs)

    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(Recorder(graph).run))
    compute_value_and_gradient(compile_fullgraph(loss, backend), *inputs)
    return calls


def check_operator(name, tensors, *arguments):
    primitive, tensors = PRIMITIVES[name], [x.detach().clone() for x in tensors]
    if primitive.is_differentiable:
        tensors[0] = tensors[0].float().requires_grad_()
    results = torch.library.opcheck(primitive.operator, (tensors, *arguments))
    assert set(results.values()) == {'SUCCESS'}


@pytest.mark.sweep
@pytest.mark.parametrize(('names', 'loss_name', 'options'), CALLERS, ids=str)
def test_operator_passes_opcheck(names, loss_name, options):
    set_step(1, 3)
    calls = record_calls(create_loss(loss_name, **options).to(DEVICE), create_inputs(loss_name))
    for name in names:
        check_operator(name, *calls[name])


def test_all_reduce_passes_opcheck():
    torch.distributed.init_process_group(
        'gloo', store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        check_operator('all_reduce', [torch.ones(3)], '[]', [], None)
        assert sum_across_ranks(torch.ones(3)).tolist() == [1, 1, 1]
    finally:
        torch.distributed.destroy_process_group()


def test_every_operator_is_checked():
    assert {name for names, *_ in CALLERS for name in names} | {'all_reduce'} == set(PRIMITIVES)


@pytest.mark.sweep
def test_operator_needs_no_state_of_the_tracing_process():
    loss, inputs = nn.BoxIoULoss(kind='ciou', power=1.5), create_inputs('BoxIoULoss')
    tensors, *arguments = record_calls(loss, inputs)['formula']
    script = """
import json, sys, torch, mmloss_ext
tensors, *arguments = json.load(sys.stdin)
print(torch.ops.mmloss_ext.formula(list(map(torch.tensor, tensors)), *arguments)[0].item())
"""
    request = json.dumps([[x.tolist() for x in tensors], *arguments])
    root = Path(__file__).parents[2]
    output = subprocess.check_output(
        [sys.executable, '-c', script], input=request.encode(), cwd=root
    )
    assert float(output) / len(inputs[0]) == pytest.approx(loss(*inputs).item(), rel=1e-5)
