"""Tensors of more than 2^31 elements. The float32 reference is computed in chunks."""

import pytest
import torch
import torch.nn.functional as F

from mmloss_ext import functional
from tests.gpu import references
from tests.gpu.helpers import compute_relative_error, requires_cuda, run_step

pytestmark = [requires_cuda, pytest.mark.slow]
REQUIRED_BYTES = 24 * 2**30


@pytest.fixture(autouse=True)
def _require_free_memory():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < REQUIRED_BYTES:
        pytest.skip('needs 24 GiB of free GPU memory')
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def assert_matches_by_chunk(loss_function, reference, pred, labels, loss_scale, chunk_count):
    """Both losses are means, and the chunks have equal sizes."""
    value, gradient = run_step(loss_function, pred, labels, loss_scale)
    expected_value = 0.0
    for chunks in zip(*(x.chunk(chunk_count) for x in (pred, labels, gradient)), strict=True):
        expected = run_step(reference, chunks[0].float(), chunks[1], loss_scale / chunk_count)
        assert compute_relative_error(chunks[2], expected[1]) < 2e-3
        expected_value += expected[0].item() / chunk_count
    assert value.item() == pytest.approx(expected_value, rel=1e-4)


@pytest.mark.parametrize('size', [2048, 1280, 1024], ids=['logits', 'terms', 'corner sums'])
def test_pixel_cross_entropy_matches_reference(size):
    """The test's id names the tensor that exceeds 2^31 elements."""

    def compute_reference(logits, labels):
        resized = references.resize_logits(logits, labels)
        return F.cross_entropy(resized, labels, reduction='none').mean()

    labels = torch.randint(64, (9, 2048, 2048), device='cuda')
    logits = torch.randn(9, 64, size, size, dtype=torch.float16, device='cuda')
    loss = functional.pixel_cross_entropy
    assert_matches_by_chunk(loss, compute_reference, logits, labels, 2.0**24, chunk_count=9)


def test_sigmoid_focal_matches_reference():
    pred = torch.randn(1_800_000, 1203, dtype=torch.float16, device='cuda')
    labels = torch.randint(1204, (len(pred),), device='cuda')
    loss, reference = functional.cls_focal_loss, references.compute_sigmoid_focal
    assert_matches_by_chunk(loss, reference, pred, labels, 2.0**36, chunk_count=36)
