"""Under `auto`, a Triton kernel is verified before use, and any failure falls back to torch."""

import errno
import logging
import subprocess
import sys
import sysconfig
import warnings

import pytest
import torch

from mmloss_ext import functional, ops
from mmloss_ext.kernels import verification
from mmloss_ext.ops.backend import use_backend
from tests.backends import cases
from tests.backends.pixel_reference import create_pixel_inputs

pytest.importorskip('triton')
from mmloss_ext.kernels.gpu import runtime

KERNELS = [
    '_encode_labels', 'compute_softmax', '_count_digit', '_find_threshold', '_mark_selected',
    '_gather_by_group', 'run_formula', 'compute_class_terms', 'sum_cells', 'add_corners',
    'gather_terms', '_sum_by_group', '_compute_row_normalizers',
]  # fmt: skip


def run_training_step(device):
    """Run a step that launches all `KERNELS`."""
    logits, labels = (x.to(device) for x in create_pixel_inputs(0, 1, 3, (2, 3), (4, 6)))
    logits.requires_grad_()
    loss = functional.ohem_cross_entropy(logits, labels, thresh=0.1, class_weight=cases.WEIGHTS)
    loss = loss + functional.soft_dice_loss(logits, labels)
    loss = loss + functional.pixel_ghm_loss(logits, labels[:, :3])
    loss = loss + functional.cls_cross_entropy(logits[0, :, 0], labels[0, 0, :3] % 3)
    return loss.detach(), torch.autograd.grad(loss, logits)[0]


def assert_falls_back(device, cause, caplog):
    with use_backend('torch'):
        expected = run_training_step(device)
    with (
        caplog.at_level(logging.INFO, 'mmloss_ext'),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter('always')
        for _ in range(2):
            torch.testing.assert_close(run_training_step(device), expected)
    (warning,) = (str(x.message) for x in caught if 'mmloss_ext falls back' in str(x.message))
    assert cause in warning
    assert 'torch backend' in caplog.messages[-1] and cause in caplog.messages[-1]
    assert ops.get_backend(expected[0]).NAME == 'torch'


def spy_on_launches(monkeypatch, spy):
    """Replace each launch by `spy(name, arguments, launch)`."""
    run = runtime.run_kernel

    def run_with_spy(kernel, *rest):
        spy(kernel.fn.__name__, rest[1], lambda: run(kernel, *rest))

    monkeypatch.setattr(runtime, 'run_kernel', run_with_spy)


@pytest.mark.parametrize('kernel', KERNELS)
def test_falls_back_on_incorrect_kernel_output(kernel, triton_device, monkeypatch, caplog):
    def corrupt_output(name, arguments, launch):
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        before = [x.clone() for x in tensors]
        launch()
        for old, new in zip(before, tensors, strict=True):
            if name == kernel and not torch.equal(old.nan_to_num(), new.nan_to_num()):
                new.copy_(new * 1.01 if new.is_floating_point() else new // 2 + 1)
                break

    spy_on_launches(monkeypatch, corrupt_output)
    assert_falls_back(triton_device, 'test values differ', caplog)


@pytest.mark.parametrize(
    ('kernel', 'error'),
    [
        ('_encode_labels', RuntimeError('Failed to find C compiler')),
        ('_mark_selected', RuntimeError('Cannot find ptxas')),
        ('run_formula', subprocess.CalledProcessError(1, 'gcc')),
        ('sum_cells', AssertionError('libcuda.so cannot found')),  # in the backward pass
    ],
)
def test_falls_back_on_compilation_error(kernel, error, triton_device, monkeypatch, caplog):
    def inject_error(name, arguments, launch):
        if name == kernel:
            raise error
        launch()

    spy_on_launches(monkeypatch, inject_error)
    with use_backend('triton'), pytest.raises(type(error)):
        run_training_step(triton_device)
    assert_falls_back(triton_device, str(error).rstrip('.'), caplog)


def test_falls_back_on_launch_error_after_verification(triton_device, monkeypatch, caplog):
    def inject_error(name, arguments, launch):
        raise RuntimeError('too many resources requested for launch')

    run_training_step(triton_device)
    spy_on_launches(monkeypatch, inject_error)
    assert_falls_back(triton_device, 'too many resources', caplog)


@pytest.mark.parametrize('problem', ['missing', 'old'])
def test_falls_back_on_triton_import_error(problem, triton_device, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, 'mmloss_ext.kernels.gpu')
    if problem == 'old':
        monkeypatch.setattr('triton.__version__', '2.0.0')
    else:
        monkeypatch.setitem(sys.modules, 'triton', None)
    cause = 'Triton 2.1 or later, not 2.0.0' if problem == 'old' else 'ModuleNotFoundError'
    with use_backend('triton'), pytest.raises(ImportError, match=cause):
        run_training_step(triton_device)
    assert_falls_back(triton_device, cause, caplog)


def inject_launch_errors(monkeypatch, errors):
    """Each launch raises the next of `errors`, until that list is empty."""

    def inject_error(name, arguments, launch):
        if errors:
            raise errors.pop(0)
        launch()

    spy_on_launches(monkeypatch, inject_error)


def compute_l1_loss(device):
    """One launch. The exact value is 1.5."""
    pred = torch.tensor([[1.0, -2, 3, 0]], device=device)
    return functional.box_coord_loss(pred, torch.zeros_like(pred), kind='l1').item()


def get_backend_name(device):
    return ops.get_backend(torch.empty(0, device=device)).NAME


@pytest.mark.parametrize(
    'error',
    [
        torch.cuda.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB'),
        RuntimeError('Triton Error [CUDA]: out of memory'),
        RuntimeError('CUDA error: out of memory\nCUDA kernel errors might be reported later'),
    ],
    ids=['allocator', 'triton', 'runtime'],
)
def test_out_of_memory_error_is_raised_and_keeps_triton(error, triton_device, monkeypatch):
    inject_launch_errors(monkeypatch, [error])
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r'CUDA out of memory\. '):
        compute_l1_loss(triton_device)
    assert compute_l1_loss(triton_device) == 1.5 and get_backend_name(triton_device) == 'triton'


@pytest.mark.parametrize(
    'error',
    [
        OSError(errno.ESTALE, 'Stale file handle'),
        MemoryError(),
        subprocess.CalledProcessError(-9, 'ptxas'),
    ],
    ids=['io', 'memory', 'killed'],
)
def test_transient_error_disables_triton_only_when_consecutive(error, triton_device, monkeypatch):
    errors = []
    inject_launch_errors(monkeypatch, errors)
    for _ in range(2):
        for _ in range(verification.MAX_ATTEMPTS - 1):
            errors.append(error)
            with pytest.warns(RuntimeWarning, match='Later calls try triton again'):
                assert compute_l1_loss(triton_device) == 1.5
        assert compute_l1_loss(triton_device) == 1.5 and get_backend_name(triton_device) == 'triton'
    errors += [error] * verification.MAX_ATTEMPTS
    with pytest.warns(RuntimeWarning) as caught:
        losses = [compute_l1_loss(triton_device) for _ in errors.copy()]
    assert losses == [1.5] * verification.MAX_ATTEMPTS
    assert 'mmloss_ext falls back' in str(caught[-1].message)
    assert get_backend_name(triton_device) == 'torch'


def test_oversized_input_never_disables_triton(triton_device, monkeypatch):
    with pytest.raises(OverflowError) as caught:
        runtime.require_int32(2**31, 'scores')
    errors = [caught.value] * (verification.MAX_ATTEMPTS + 1)
    inject_launch_errors(monkeypatch, errors)
    while errors:
        with pytest.warns(RuntimeWarning, match='2147483648 scores'):
            assert compute_l1_loss(triton_device) == 1.5
    assert get_backend_name(triton_device) == 'triton'


def test_invalid_arguments_do_not_disable_triton(triton_device):
    kernels = ops.get_backend(torch.empty(0, device=triton_device))
    with pytest.raises(ValueError, match='values to unpack'):  # the input must have 3 dimensions
        kernels.compute_axis_distances(torch.ones(4, device=triton_device), 1.0, False)
    assert get_backend_name(triton_device) == 'triton'


def test_errors_during_graph_capture_are_raised_and_keep_triton(triton_device, monkeypatch):
    errors = []
    inject_launch_errors(monkeypatch, errors)
    with monkeypatch.context() as capture:
        capture.setattr(verification, 'is_capturing', lambda: True)
        capture.setattr('mmloss_ext.kernels.constants.is_capturing', lambda: True)
        with pytest.raises(RuntimeError, match='run a warm-up step'):
            compute_l1_loss(triton_device)
    compute_l1_loss(triton_device)
    monkeypatch.setattr(verification, 'is_capturing', lambda: True)
    errors.append(RuntimeError('operation not permitted when stream is capturing'))
    with pytest.raises(RuntimeError, match='not permitted'):
        compute_l1_loss(triton_device)
    assert compute_l1_loss(triton_device) == 1.5 and get_backend_name(triton_device) == 'triton'


LINKER_ERROR = subprocess.CalledProcessError(1, ['gcc', 'main.c', '-shared', '-lcuda'])


@pytest.mark.parametrize(
    ('error', 'has_header', 'hint'),
    [
        (AssertionError('libcuda.so cannot found!\n'), True, 'symbolic link libcuda.so'),
        (LINKER_ERROR, True, 'symbolic link libcuda.so'),
        (LINKER_ERROR, False, 'Python.h.*python3-dev'),
        (RuntimeError('Failed to find C compiler.'), True, 'Install gcc or clang'),
    ],
)
def test_warning_names_the_missing_dependency(
    error, has_header, hint, triton_device, monkeypatch, tmp_path
):
    if has_header:
        (tmp_path / 'Python.h').touch()
    monkeypatch.setitem(sysconfig.get_config_vars(), 'INCLUDEPY', str(tmp_path))
    inject_launch_errors(monkeypatch, [error])
    with pytest.warns(RuntimeWarning, match=hint):
        assert compute_l1_loss(triton_device) == 1.5


def test_verification_runs_once_without_side_effects(triton_device, monkeypatch, caplog):
    names = []
    spy_on_launches(monkeypatch, lambda name, arguments, launch: (names.append(name), launch()))
    monkeypatch.setattr(torch.distributed, 'is_initialized', pytest.fail)
    states = [torch.get_rng_state]
    if triton_device.type == 'cuda':
        states.append(torch.cuda.get_rng_state)
    before = [state() for state in states]
    with caplog.at_level(logging.INFO, 'mmloss_ext'):
        cold = run_training_step(triton_device)
        names.clear()
        warm = run_training_step(triton_device)
    (line,) = caplog.messages
    assert 'uses the triton backend' in line
    assert all(torch.equal(state(), old) for state, old in zip(states, before, strict=True))
    auto_launch_names = names.copy()
    names.clear()
    with use_backend('triton'):
        unverified = run_training_step(triton_device)
    assert auto_launch_names == names and set(names) == set(KERNELS)
    torch.testing.assert_close([cold, warm], [unverified] * 2, rtol=0, atol=0)


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_binary_passes_verification_before_use(dtype, triton_device, monkeypatch):
    if dtype == torch.bfloat16 and not cases.has_bfloat16(triton_device):
        pytest.skip('this interpreter has no bfloat16')
    verified, unverified, is_verifying = set(), set(), []
    run, verify_kernel = runtime.run_kernel, verification.verify_kernel

    def record_launch(kernel, programs, arguments, constants):
        binary = cases.get_binary_key(kernel, arguments, constants)
        (verified if is_verifying or binary in verified else unverified).add(binary)
        run(kernel, programs, arguments, constants)

    def record_verification(*arguments):
        is_verifying.append(True)
        verify_kernel(*arguments)
        is_verifying.clear()

    monkeypatch.setattr(runtime, 'run_kernel', record_launch)
    monkeypatch.setattr(verification, 'verify_kernel', record_verification)
    with warnings.catch_warnings():
        warnings.filterwarnings('error', 'mmloss_ext falls back')
        for case in cases.CASES:
            cases.create_step(*case, triton_device, dtype)()
    assert verified and not unverified


@pytest.mark.parametrize(
    ('capability', 'hip', 'reason'),
    [((6, 1), None, 'this GPU has 6.1'), ((9, 0), '6.2', 'has no fused kernels')],
)
def test_unsupported_gpu_selects_torch_and_logs_reason(
    capability, hip, reason, monkeypatch, caplog
):
    monkeypatch.delenv('TRITON_INTERPRET', raising=False)
    monkeypatch.setattr('mmloss_ext.kernels.gpu.get_capability', lambda device: capability)
    monkeypatch.setattr(torch.version, 'hip', hip)
    monkeypatch.setattr(ops.backend, '_selected_backends', {})
    with caplog.at_level(logging.INFO, 'mmloss_ext'), warnings.catch_warnings():
        warnings.simplefilter('error')
        assert ops.backend._select_backend('auto', torch.device('cuda:0')).NAME == 'torch'
    assert reason in caplog.text


def test_gpu_without_bfloat16_receives_float32(monkeypatch):
    from mmloss_ext.benchmark.launch_counter import mock_triton_launches

    dtypes = set()
    monkeypatch.setattr(runtime, 'get_capability', lambda device: (7, 5))

    def record_dtypes(kernel, programs, arguments, constants):
        dtypes.update(getattr(x, 'dtype', None) for x in arguments)

    with mock_triton_launches(record_dtypes):
        for case in cases.CASES:
            cases.create_step(*case, dtype=torch.bfloat16)()
    assert torch.float32 in dtypes and torch.bfloat16 not in dtypes
