"""Backend selection, threads, forks, the cache and host synchronisation."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from mmloss_ext import functional, nn, ops
from mmloss_ext.ops.backend import get_backend
from tests.backends.pixel_reference import create_pixel_inputs
from tests.backends.test_pixel_losses import LOSSES, compute_value_and_gradient
from tests.backends.test_primitives import create_detection_losses

needs_numba = pytest.mark.skipif(not find_spec('numba'), reason='needs Numba')
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')


def run_python(*arguments, **environment):
    command, root = [sys.executable, *arguments], Path(__file__).parents[2]
    process = subprocess.run(
        command, cwd=root, env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


@needs_numba
def test_selection_follows_device_type_and_override(monkeypatch):
    monkeypatch.delenv('MMLOSS_BACKEND', raising=False)
    float32 = torch.zeros(1)
    assert get_backend(float32).__name__.endswith('.cpu')
    assert get_backend(float32.double()).__name__.endswith('.eager')
    assert get_backend(float32.to('meta')).__name__.endswith('.eager')
    with pytest.raises(ValueError, match='one device, got cpu and meta'):
        get_backend(float32, float32.to('meta'))
    monkeypatch.setenv('MMLOSS_BACKEND', 'numba')
    with pytest.raises(NotImplementedError, match='does not support the device meta'):
        get_backend(float32.to('meta'))
    monkeypatch.setenv('MMLOSS_BACKEND', 'cuda')
    with pytest.raises(ValueError, match="'cuda' is unknown"):
        get_backend(float32)


@needs_numba
def test_row_count_does_not_trigger_compilation(monkeypatch):
    from mmloss_ext.kernels.cpu import formula

    monkeypatch.setenv('MMLOSS_BACKEND', 'numba')
    compiled = set()
    for row_count in 7, 1, 2, 40:
        boxes, logits = (torch.rand(row_count, n, requires_grad=True) for n in (4, 9))
        functional.box_iou_loss(boxes, boxes.detach(), torch.ones(row_count))
        functional.box_coord_loss(boxes, boxes.detach(), torch.ones(row_count, 4))
        functional.cls_focal_loss(logits, torch.zeros(row_count), torch.ones(row_count))
        compiled.add(formula._generate_kernel.cache_info().currsize)
    assert len(compiled) == 1


def _run_large_step():
    logits, labels = create_pixel_inputs(0, 2, 5, (21, 40), (170, 330))
    return compute_value_and_gradient(lambda z: functional.ohem_cross_entropy(z, labels), logits)


@needs_numba
def test_thread_pool_is_deterministic_and_fork_safe(monkeypatch):
    from mmloss_ext.kernels.cpu.threads import run_in_parallel

    serial = _run_large_step()
    monkeypatch.setattr(torch, 'get_num_threads', lambda: 3)
    parallel = _run_large_step()
    assert torch.equal(serial[1], parallel[1])
    assert parallel[0].item() == pytest.approx(serial[0].item(), rel=1e-6)
    loader = torch.utils.data.DataLoader(
        [0],
        num_workers=1,
        timeout=60,
        multiprocessing_context='fork',
        collate_fn=lambda _: run_in_parallel(lambda start, stop: stop - start, 10, 10**9),
    )
    assert list(loader) == [[3, 3, 4]]


@needs_numba
def test_second_process_uses_disk_cache():
    _run_large_step()
    script = """
import torch
from numba.core import event
from tests.backends.test_runtime import _run_large_step
with event.install_recorder('numba:compile') as recorder:
    _run_large_step()
print(len(recorder.buffer))
"""
    assert run_python('-c', script).strip() == '0'


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.skipif(
    not (find_spec('triton') and find_spec('mmengine')), reason='needs Triton and mmengine'
)
def test_every_kernel_compiles():
    """`make test-triton` does this for other Triton versions, GPUs and dtypes."""
    from tests.backends.test_fallback import KERNELS

    output = run_python('-m', 'tests.backends.compile_for_gpus', 'float32', '80')
    assert output.split(':')[1].split() == sorted([*KERNELS, '_compute_axis_distances'])


def _create_step_of_all_losses(device):
    logits, labels = (x.to(device) for x in create_pixel_inputs(0))
    steps = list(create_detection_losses(device).values())
    for name in sorted(set(LOSSES) - {'lovasz_iou_loss'}):  # it reads which classes are present
        loss = getattr(functional, name)
        steps.append((logits, lambda z, loss=loss: loss(z, labels, class_weight=[1, 2, 3, 4])))
    return lambda: [torch.autograd.grad(f(x.requires_grad_()), x)[0] for x, f in steps]


def test_no_loss_reads_a_device_value(monkeypatch):
    """A meta tensor has no values, so any read raises. The deferred check is disabled."""
    monkeypatch.setattr(ops.deferred_checks, '_start_check', lambda *_: None)
    assert all(gradient.is_meta for gradient in _create_step_of_all_losses('meta')())


@needs_cuda
@pytest.mark.parametrize('backend', ['auto', 'torch'])
def test_no_loss_synchronises(backend, monkeypatch):
    monkeypatch.setenv('MMLOSS_BACKEND', backend)
    step = _create_step_of_all_losses('cuda')
    step()
    torch.cuda.set_sync_debug_mode('error')
    try:
        gradients = step()
    finally:
        torch.cuda.set_sync_debug_mode('default')
    assert all(gradient.isfinite().all() for gradient in gradients)


@needs_cuda
def test_later_step_reports_out_of_range_label():
    labels = torch.tensor([0, 9], device='cuda')
    ops.finish_checks()  # the next check is the first of its step
    ops.encode_labels(labels, 3, 255)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match='label 9'):
        ops.encode_labels(labels * 0, 3, 255)


@needs_cuda
def test_finish_checks_reports_target_above_one():
    logits = torch.zeros(2, 3, device='cuda')
    functional.cls_focal_loss(logits, logits + 2)
    with pytest.raises(ValueError, match='target ranges from 2 to 2'):
        ops.finish_checks()


def test_supports_offsets_beyond_32_bits(triton_device, monkeypatch):
    """On the CPU, only the accessed pages of the storage are allocated."""
    monkeypatch.setenv('MMLOSS_BACKEND', 'triton')
    device = triton_device
    logits, labels = (x.to(device) for x in create_pixel_inputs(0, 1, 3, (2, 3), (4, 6)))
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=device)
    strided = storage.as_strided(logits.shape, (0, 2**30 + 8, 3, 1)).copy_(logits)
    for compute_loss in (
        lambda z: functional.pixel_cross_entropy(z, labels),
        lambda z: functional.cls_focal_loss(z[0, :, 0], labels[0, 0, :3] % 3),
    ):
        expected = compute_value_and_gradient(compute_loss, logits.half())
        torch.testing.assert_close(compute_value_and_gradient(compute_loss, strided), expected)


def test_compiled_model_matches_eager_gradient(backend_device):
    images, labels = (x.to(backend_device) for x in create_pixel_inputs(0, 1, 3, (2, 3), (4, 6)))
    torch.manual_seed(0)
    dice = nn.SoftDiceLoss()
    model = torch.nn.Conv2d(3, 3, 1).to(backend_device)

    def compute_loss(x):
        return functional.ohem_cross_entropy(model(x).relu(), labels) * dice(model(x), labels)

    expected = torch.autograd.grad(compute_loss(images), model.weight)
    compiled = torch.compile(compute_loss, backend='aot_eager')
    torch.testing.assert_close(torch.autograd.grad(compiled(images), model.weight), expected)


def _multiply(first, second):
    return first * second


@pytest.mark.parametrize('evaluate', [ops.map_formula, ops.sum_formula], ids=['map', 'sum'])
def test_backward_disables_dynamo_once(evaluate, torch_backend):
    """Each `torch.compiler.disable` wrapper adds host time to every backward call."""
    wrapper_code = torch.compiler.disable(lambda: None).__code__
    total = evaluate(_multiply, torch.ones(3, requires_grad=True), 2.0).sum()
    called_code = []
    sys.setprofile(lambda frame, event, _: event == 'call' and called_code.append(frame.f_code))
    try:
        total.backward()
    finally:
        sys.setprofile(None)
    assert called_code.count(wrapper_code) == 1


def test_double_backward_error_names_the_acceleration_switch(torch_backend):
    values = torch.ones(3, requires_grad=True)
    total = ops.sum_formula(_multiply, values, 2.0)
    (gradient,) = torch.autograd.grad(total, values, create_graph=True)
    with pytest.raises(RuntimeError, match=r'default_hooks.fused_loss.enabled=False.*accelerate'):
        gradient.sum().backward()
