"""Running statistics on two ranks, for a standalone loss and for a loss in a head."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.testing import assert_close

from mmloss_ext import nn
from tests.compile.helpers import compile_fullgraph
from tests.nn.references import generate_inputs
from tests.nn.variants import compute_value_and_gradient

det = pytest.importorskip('mmloss_ext.det')  # it imports mmengine

PRED, TARGET = generate_inputs('BoxIoULoss')
WISE, GHM = dict(kind='wiou', momentum=0.5), dict(kind='ghm', mu=3.0, momentum=0.5)
DICE = dict(classes='present', generalised=True)
NOISY_LABELS = dict(noisy_labels=True, warm_up=(0, 0))


class Head(torch.nn.Module):
    """As in mmdet, its losses are called after its forward pass."""

    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.zeros(4))
        self.losses = torch.nn.ModuleList([det.BoxIoULoss(**WISE), det.BoxCoordLoss(**GHM)])

    def forward(self, boxes):
        return boxes + self.shift


class Criterion(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = det.BoxIoULoss(**WISE)

    def forward(self, pred, target):
        return self.loss(pred, target) if len(pred) else torch.zeros(())


def run_rank(output_directory):
    distributed.init_process_group('gloo')
    rank = distributed.get_rank()
    modules = torch.nn.ModuleDict(
        dict(
            plain=nn.BoxIoULoss(**WISE),
            bare=det.BoxIoULoss(**WISE),
            counts=det.BoxCoordLoss(**GHM),
            head=Head(),
            criterion=Criterion(),
        )
    )
    wrapped = torch.nn.parallel.DistributedDataParallel(modules.head, broadcast_buffers=False)
    for rows in (slice(0, 9), slice(9, None)), (slice(None), slice(0)):
        pred, target = PRED[rows[rank]], TARGET[rows[rank]]
        for name in 'plain', 'bare', 'counts', 'criterion':
            modules[name](pred, target)
        boxes = wrapped(pred)
        total = 0 * boxes.sum() + sum(
            loss(boxes, target) for loss in modules.head.losses if len(pred)
        )
        if rank == 0:  # an optimizer step on only one rank must not start a collective
            torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1).step()
        total.backward()
    torch.save(modules.state_dict(), output_directory / f'{rank}.pt')
    logits, labels = (x[rank : rank + 1] for x in generate_inputs('SoftDiceLoss'))
    torch.save(
        compute_value_and_gradient(nn.SoftDiceLoss(across_ranks=True, **DICE), logits, labels),
        output_directory / f'dice{rank}.pt',
    )
    suppressing = nn.OhemCELoss(**NOISY_LABELS)
    for _ in range(2):
        suppressing(logits, labels)
    torch.save(suppressing.state_dict(), output_directory / f'robust{rank}.pt')
    compiled = nn.OhemCELoss(**NOISY_LABELS), nn.SoftDiceLoss(across_ranks=True, **DICE)
    call_both = compile_fullgraph(lambda x, y: compiled[0](x, y).detach() * 0 + compiled[1](x, y))
    results = [compute_value_and_gradient(call_both, logits, labels) for _ in range(2)]
    assert_close(results[0], torch.load(output_directory / f'dice{rank}.pt'))
    assert_close(compiled[0].state_dict(), suppressing.state_dict())
    os._exit(0)  # torch 2.1 can deadlock where a DDP wrapper frees the last reference to its group


@pytest.mark.slow
def test_statistics_are_equal_on_two_ranks(tmp_path):
    command = [sys.executable, '-m', 'torch.distributed.run', '--standalone', '--nproc_per_node=2']
    environment = os.environ | {
        'MMLOSS_BACKEND': 'torch',
        'PYTHONPATH': str(Path(__file__).parents[2]),
    }
    subprocess.run([*command, __file__, tmp_path], check=True, timeout=200, env=environment)
    first, second = (torch.load(tmp_path / f'{rank}.pt') for rank in (0, 1))
    assert_close(first, second, rtol=0, atol=0)
    assert len(first) == 7 and all(
        x.any() and (x != 1).any() for k, x in first.items() if 'run' in k
    )
    single_process = nn.BoxIoULoss(**WISE)
    for _ in range(2):
        single_process(PRED, TARGET)
    assert_close(
        [first['plain.running_mean'], first['bare.running_mean']], [single_process.running_mean] * 2
    )
    first, second = (torch.load(tmp_path / f'robust{rank}.pt') for rank in (0, 1))
    single_process = nn.OhemCELoss(**NOISY_LABELS)
    for _ in range(2):
        single_process(*generate_inputs('SoftDiceLoss'))
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, single_process.state_dict())
    value, gradient = compute_value_and_gradient(
        nn.SoftDiceLoss(**DICE), *generate_inputs('SoftDiceLoss')
    )
    for rank in 0, 1:  # DDP halves each rank's gradient
        assert_close(
            torch.load(tmp_path / f'dice{rank}.pt'), (value, 2 * gradient[rank : rank + 1])
        )


if __name__ == '__main__':
    run_rank(Path(sys.argv[1]))
