"""`predict_classes` and `count_class_pixels` on each backend, against torch's operators."""

import pytest
import torch
import torch.nn.functional as F

from mmloss_ext import ops
from mmloss_ext.kernels.eager import prediction as eager_prediction
from mmloss_ext.kernels.verification import verify_kernel
from mmloss_ext.ops import Resize, ResizePlan

# The logits' shape, the first size, the rows and columns of the crop, and the second size.
GEOMETRIES = {
    'one resize': ((19, 5, 18), (20, 140), range(20), range(140), (20, 140)),
    'crop and flip': ((5, 7, 30), (25, 120), range(2, 24), range(117, 0, -1), (22, 117)),
    'two resizes': ((35, 6, 30), (23, 117), range(20, -1, -1), range(3, 115), (17, 150)),
    'downsampling': ((5, 30, 300), (21, 290), range(21), range(289, -1, -1), (5, 125)),
    'full size': ((2, 9, 130), (9, 130), range(9), range(130), (9, 130)),
    'second resize only': ((4, 9, 130), (9, 130), range(8), range(130), (8, 141)),
    'one pixel': ((4, 1, 1), (3, 130), range(1), range(130), (1, 129)),
}


def create_case(name, align_corners=False):
    shape, first_size, rows, columns, second_size = GEOMETRIES[name]
    first, second = Resize(first_size, align_corners), Resize(second_size, align_corners)
    logits = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return logits, ResizePlan(first, rows, columns, second)


def compute_expected_classes(logits, plan):
    options = dict(mode='bilinear', align_corners=plan.first.align_corners)
    resized = F.interpolate(logits[None], plan.first.size, **options)
    cropped = resized[:, :, list(plan.rows)][..., list(plan.columns)].contiguous()
    return F.interpolate(cropped, plan.second.size, **options)[0].argmax(0)


def assert_same_classes(logits, plan):
    assert torch.equal(ops.predict_classes(logits, plan), compute_expected_classes(logits, plan))


@pytest.fixture(autouse=True)
def _set_block_sizes(request, monkeypatch):
    """Several chunks in torch. One block in Triton's interpreter, which is slow for each block."""
    monkeypatch.setattr(eager_prediction, '_CHUNK_SIZE', 1)
    if request.node.get_closest_marker('interpreter') and 'backend_device' in request.fixturenames:
        monkeypatch.setattr('mmloss_ext.kernels.gpu.prediction.PREDICTION_BLOCK', 4096)


@pytest.mark.parametrize('align_corners', [False, True])
@pytest.mark.parametrize('name', GEOMETRIES)
def test_classes_equal_argmax(name, align_corners, backend_device):
    logits, plan = create_case(name, align_corners)
    assert_same_classes(logits.to(backend_device), plan)


@pytest.mark.parametrize('backend', ['torch', pytest.param('numba', marks=pytest.mark.slow)])
@pytest.mark.parametrize('align_corners', [False, True])
@pytest.mark.parametrize('name', GEOMETRIES)
def test_near_ties_are_rounded_as_in_torch(name, align_corners, backend, monkeypatch):
    """The classes differ by a few units in the last place, so each rounding decides winners."""
    monkeypatch.setenv('MMLOSS_BACKEND', backend)
    logits, plan = create_case(name, align_corners)
    assert_same_classes(logits[:1] * (1 + 2e-7 * logits), plan)


def test_tie_goes_to_the_lowest_class(backend_device):
    logits, plan = create_case('two resizes')
    logits[[17, 18, 33]] = logits[2] = logits[2] + 10
    assert (ops.predict_classes(logits.to(backend_device), plan) == 2).all()


@pytest.mark.parametrize('value', [torch.nan, torch.inf, -torch.inf])
def test_non_finite_logits_match_argmax(value, backend_device):
    logits, plan = create_case('two resizes')
    logits[3, 1:3, 4:9] = logits[1, 2:4, 7:12] = logits[34, 2, 2:20] = value
    assert_same_classes(logits.to(backend_device), plan)


def test_threads_share_the_tiles(monkeypatch):
    pytest.importorskip('numba')
    monkeypatch.setenv('MMLOSS_BACKEND', 'numba')
    monkeypatch.setattr('mmloss_ext.kernels.cpu.threads._ELEMENTS_PER_THREAD', 1)
    monkeypatch.setattr(torch, 'get_num_threads', lambda: 3)
    assert_same_classes(*create_case('two resizes'))
    labels = torch.arange(100) % 4
    assert (ops.count_class_pixels(labels, labels, 4, 255) == 25).all()


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16])
@pytest.mark.parametrize('name', ['one resize', 'two resizes', 'full size', 'second resize only'])
def test_triton_kernel_passes_verification(name, dtype, triton_device):
    from mmloss_ext.kernels import gpu

    logits, plan = create_case(name)
    verify_kernel(gpu, 'predict_classes', (logits.to(dtype), plan), triton_device)
    verify_kernel(gpu, 'count_class_pixels', (logits.long(),), triton_device)


@pytest.mark.parametrize('ignore_index', [255, 0, -1])
def test_counts_omit_ignored_and_out_of_range_pixels(ignore_index, backend_device):
    indices = torch.randint(8, (2, 50, 47), generator=torch.Generator().manual_seed(0))
    maps = torch.tensor([-1, 0, 1, 2, 4, 5, 255, 2**32])[indices]
    predictions, labels = maps[:, maps[1] != ignore_index]
    rows = labels[predictions == labels], predictions, labels
    expected = [[(row == c).sum().item() for c in range(5)] for row in rows]
    assert ops.count_class_pixels(*maps.to(backend_device), 5, ignore_index).tolist() == expected


def test_invalid_arguments_are_rejected():
    logits, plan = create_case('one resize')
    with pytest.raises(ValueError, match=r'plan.rows is range\(0, 21\)'):
        ops.predict_classes(logits, ResizePlan(plan.first, range(21), plan.columns, plan.second))
    with pytest.raises(ValueError, match=r'logits has shape \(5, 18\)'):
        ops.predict_classes(logits[0], plan)
    with pytest.raises(ValueError, match=r'labels has shape \(3,\), expected \(2,\)'):
        ops.count_class_pixels(torch.zeros(2), torch.zeros(3), 2, 255)
