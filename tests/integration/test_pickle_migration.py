"""Whole modules that an earlier release pickled load, and compute what they computed there."""

import gzip
import pickle
from pathlib import Path

import pytest

from mmloss_ext import set_step
from tests.det.helpers import sum_losses

PICKLE_FILE = Path(__file__).with_name('modules_0.3.pkl.gz')


@pytest.fixture
def stored(torch_backend):
    return pickle.loads(gzip.decompress(PICKLE_FILE.read_bytes()))


def test_pickled_heads_compute_their_stored_loss(stored):
    set_step(5, 10)
    assert len(stored['heads']) == 5
    for name, (head, arguments, expected) in stored['heads'].items():
        assert sum_losses(head.loss_by_feat(*arguments)).item() == pytest.approx(expected, 1e-5), (
            name
        )
        assert head.is_fused
        assert type(pickle.loads(pickle.dumps(head))) is type(head)


def test_pickled_components_keep_their_options(stored):
    _, embedding_loss, assigner, _ = stored['others']
    assert embedding_loss.centres.shape == (3, 4)
    assigner.ignore_iof_thr = 0.5
    assert (assigner.topk, assigner.ignore_iof_thr) == (3, 0.5)
