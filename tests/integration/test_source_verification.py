"""Acceleration keeps a user's edits of mmseg and mmdet."""

import copy
import json
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
import torch
from mmdet.models import losses as det_losses
from mmdet.models.task_modules import MaxIoUAssigner
from mmseg.models.decode_heads import decode_head
from torch.testing import assert_close

from mmloss_ext import accelerate
from mmloss_ext.acceleration import list_replacement_specs
from mmloss_ext.integration.source_verification import (
    DIGEST_FILE,
    find_code_difference,
    verify_code,
)
from mmloss_ext.seg.replacements.components import LOSS_SPECS
from tests.backends.pixel_reference import create_pixel_inputs
from tests.det import helpers as det_helpers
from tests.seg.helpers import PRINT_LOG, build_head, make_data_samples

IOU_MODULE = sys.modules['mmdet.models.losses.iou_loss']
CROSS_ENTROPY_MODULE = sys.modules['mmseg.models.losses.cross_entropy_loss']
DIFFERS = 'differs from every verified release'


@pytest.fixture(autouse=True)
def log_lines(monkeypatch):
    lines = []
    monkeypatch.setattr(PRINT_LOG, lambda line, logger: lines.append(line))
    yield lines
    verify_code.cache_clear()


def test_installed_release_is_verified():
    verify_code.cache_clear()
    codes = [code for spec in list_replacement_specs() for code in (spec.code, *spec.dependencies)]
    assert [code.key for code in codes if find_code_difference(code)] == []
    assert {code.key for code in codes} == json.loads(DIGEST_FILE.read_text('utf-8')).keys()


@pytest.mark.parametrize(
    ('old', 'new', 'is_different'),
    [
        ("reduction='none',", "reduction=(  # a comment\n'none'),", False),
        ('"""cross_entropy.', '"""Other words.', False),
        ("reduction='none',", "reduction='none', label_smoothing=0.2,", True),
    ],
)
def test_edited_file(old, new, is_different, tmp_path, monkeypatch):
    source = Path(CROSS_ENTROPY_MODULE.__file__).read_text('utf-8')
    assert old in source
    path = tmp_path / 'edited.py'
    path.write_text(source.replace(old, new, 1).partition('@MODELS')[0], 'utf-8')
    edited = module_from_spec(spec_from_file_location(CROSS_ENTROPY_MODULE.__name__, path))
    edited.__spec__.loader.exec_module(edited)
    monkeypatch.setattr(CROSS_ENTROPY_MODULE, 'cross_entropy', edited.cross_entropy)
    verify_code.cache_clear()
    assert (
        bool(find_code_difference(LOSS_SPECS[CROSS_ENTROPY_MODULE.CrossEntropyLoss].code))
        == is_different
    )


def compute_doubled_loss(*args, original=CROSS_ENTROPY_MODULE.cross_entropy, **kwargs):
    return 2 * original(*args, **kwargs)


@pytest.mark.parametrize('edit', ['function', 'criterion', 'head'])
def test_patched_segmentor_keeps_its_result(edit, monkeypatch, log_lines):
    if edit == 'function':
        monkeypatch.setattr(CROSS_ENTROPY_MODULE, 'cross_entropy', compute_doubled_loss)
    if edit == 'head':
        monkeypatch.setattr(decode_head, 'accuracy', lambda logits, *_, **__: logits.mean())
    stock = build_head(dict(type='CrossEntropyLoss'), num_classes=3)
    if edit == 'criterion':
        for loss in stock.modules():
            if hasattr(loss, 'cls_criterion'):
                loss.cls_criterion = compute_doubled_loss
    logits, labels = create_pixel_inputs(0, 2, 3)
    accelerated = accelerate(copy.deepcopy(stock))
    assert_close(*(x.loss_by_feat(logits, make_data_samples(labels)) for x in (accelerated, stock)))
    assert ('cls_criterion is replaced' if edit == 'criterion' else DIFFERS) in log_lines[0]


def test_patched_box_loss_keeps_its_result(monkeypatch, log_lines):
    monkeypatch.setattr(IOU_MODULE, 'giou_loss', IOU_MODULE.diou_loss)
    losses = {'loss_bbox': det_losses.GIoULoss(), 'loss_other': det_losses.L1Loss()}
    holder = accelerate(torch.nn.ModuleDict(losses))
    boxes = torch.tensor([[0.0, 0, 10, 10]]), torch.tensor([[8.0, 9, 30, 20]])
    assert holder.loss_bbox(*boxes).item() == pytest.approx(1.2143, abs=1e-4)
    assert f'replaces L1Loss, and skips GIoULoss (the code of GIoULoss {DIFFERS})' in log_lines[0]


@pytest.mark.parametrize('edit', ['overlaps', 'instance'])
def test_patched_assigner_is_skipped(edit, monkeypatch):
    holder = torch.nn.Module()
    holder.assigner = MaxIoUAssigner(0.5, 0.4)
    if edit == 'overlaps':
        module = sys.modules[type(holder.assigner.iou_calculator).__module__]
        monkeypatch.setattr(module, 'bbox_overlaps', lambda *args: None)
    else:
        holder.assigner.assign_wrt_overlaps = lambda *args: None
    assert type(accelerate(holder).assigner) is MaxIoUAssigner


def test_patched_target_building_is_skipped(monkeypatch, log_lines):
    monkeypatch.setattr('mmdet.models.dense_heads.anchor_head.unmap', lambda *args: None)
    model = det_helpers.build_module(det_helpers.load_model_config(det_helpers.RETINANET))
    assert not hasattr(accelerate(model.bbox_head), 'is_fused')
    assert f'_get_targets_single (the code of AnchorHead {DIFFERS})' in log_lines[0]
