import json
import logging
import subprocess
import sys

import pytest
import torch

from mmloss_ext.benchmark import cli, det_inputs, det_torch, iteration, recipes, seg_torch
from mmloss_ext.benchmark.seg_inputs import Shape
from mmloss_ext.functional import box_iou_loss, cls_focal_loss
from tests.seg.helpers import build_head, run_step


def test_torch_ohem_baseline_matches_stock_head():
    logits, labels = Shape(1, 5, (20, 24), (40, 48)).make_inputs(torch.device('cpu'))
    sampler = dict(type='OHEMPixelSampler', thresh=seg_torch.THRESH, min_kept=seg_torch.MIN_KEPT)
    stock, _ = run_step(
        build_head('CrossEntropyLoss', num_classes=5, sampler=sampler), logits, labels
    )
    for compute_loss in seg_torch.compute_stock_ohem, seg_torch.compute_fused_ohem:
        loss, accuracy = compute_loss(logits, labels)
        torch.testing.assert_close(loss, stock['loss_ce'], rtol=1e-4, atol=0)
        torch.testing.assert_close(accuracy.reshape(1), stock['acc_seg'])


def test_torch_detection_baselines_match_fused_losses(torch_backend):
    cpu = torch.device('cpu')
    anchors = det_inputs.make_anchor_inputs(cpu, 40, 5)
    boxes = det_inputs.make_box_pairs(cpu, 40, 30)
    torch.testing.assert_close(det_torch.compute_torch_focal(*anchors), cls_focal_loss(*anchors))
    torch.testing.assert_close(
        det_torch.compute_torch_giou(*boxes), box_iou_loss(*boxes, kind='giou')
    )


@pytest.mark.parametrize('name', ['DDRNet-23-slim', 'YOLOX-s'])
def test_recipe_implementations_compute_equal_losses(name, torch_backend):
    recipe = recipes.RECIPES[name]._replace(batch_size=2, image_size=(128, 128))
    fused, zero_cost, stock = iteration.build_steps(recipe, False, torch.device('cpu')).values()
    torch.testing.assert_close(fused(), stock(), rtol=1e-4, atol=0)
    assert 0 < zero_cost()['loss'].abs() < 0.1


TORCH_ONLY_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys('mmseg mmdet mmengine mmcv numba torchvision rich'.split()))
from mmloss_ext.commands import main
main()
"""


def test_command_runs_with_only_torch():
    arguments = 'benchmark', 'roi head|module|iteration|^giou, 256', '--rounds', '2'
    command = sys.executable, '-c', TORCH_ONLY_SCRIPT, *arguments
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert 'Skipped the det cases' in output and 'plain torch' in output


def test_command_reports_fused_and_stock_results(tmp_path, monkeypatch, capsys):
    arguments = ['OHEM head 1x11', '--rounds', '2', '--json', str(tmp_path / 'results.json')]
    monkeypatch.setattr(sys, 'argv', ['benchmark.py', *arguments])
    monkeypatch.setattr(logging, 'disable', lambda level: None)
    cli.main()
    (case,) = json.loads((tmp_path / 'results.json').read_text())['cases'].values()
    assert list(case) == ['ours', cli.TORCH_BACKEND, 'mmseg']
    assert all(x['median_ms'] >= x['host_ms'] > 0 for x in case.values())
    assert case[cli.TORCH_BACKEND]['syncs'] == 0 < case['mmseg']['syncs']
    assert case['ours'].get('launches', 0) < case[cli.TORCH_BACKEND]['launches']
    assert 'x our time' in capsys.readouterr().out
