import sys
from pathlib import Path

import pytest
from mmdet.models import FocalLoss
from mmengine import Config

from mmloss_ext import stock_config
from mmloss_ext.check.dry_run import DryRun
from mmloss_ext.commands import check, evaluate, train
from mmloss_ext.runs import launch
from tests.det.helpers import RETINANET, shrink_model_config

CONFIGS = Path(__file__).parents[2] / 'configs'
SEG_CONFIG = str(CONFIGS / 'seg/demo/fpn_ohem_streets.py')
INVALID_OPTION = 'model.decode_head.loss_decode.class_weight=[1,2]'
SUSPICIOUS_OPTION = 'model.decode_head.loss_decode.min_kept=1.0'


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    """Runs a command in an empty directory, and returns whether it failed and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('LOCAL_RANK', '0')

    def run_command(command, *arguments):
        monkeypatch.setattr(sys, 'argv', ['mmloss', *arguments])
        try:
            code = command()
        except SystemExit as error:
            code = error.code
        return bool(code), ''.join(capsys.readouterr()) + (code if isinstance(code, str) else '')

    return run_command


def test_exits_with_1_on_error_or_strict_warning(run_command):
    assert run_command(check.main, SEG_CONFIG) == (False, f'{SEG_CONFIG}: ok\n')
    failed, output = run_command(check.main, SEG_CONFIG, '--cfg-options', INVALID_OPTION)
    assert failed and f'{SEG_CONFIG}: fault: model.decode_head.loss_decode.class_weight: ' in output
    assert not run_command(check.main, SEG_CONFIG, '--cfg-options', SUSPICIOUS_OPTION)[0]
    assert run_command(check.main, SEG_CONFIG, '--strict', '--cfg-options', SUSPICIOUS_OPTION)[0]
    assert 'missing  data/streets/gtFine/val' in run_command(check.main, SEG_CONFIG, '--data')[1]


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (None, 'No such file or directory'),
        (b'\xef\xbb\xbfa = 1\n', 'without BOM'),
        ('a = 1'.encode('utf-16'), 'Save it as UTF-8'),
        (b'# caf\xe9\n', 'Save it as UTF-8'),
        (b'a = 1\nb = dict(\n', "base.py, line 2: '(' was never closed"),
        (b'a = 1\r\nb = c\r\n', "base.py, line 2: NameError: name 'c'"),
        (b"custom_imports = dict(imports=['no_such_plugin'])", 'no_such_plugin'),
        (b'', 'fault: model: expected a dict, got None'),
    ],
)
def test_reports_unreadable_config_and_continues(run_command, content, message):
    Path('config.py').write_text("_base_ = './base.py'\n")
    if content is not None:
        Path('base.py').write_bytes(content)
    Path('next.py').write_bytes(b"default_scope = 'mmseg'\r\nmodel = dict()\r\n")
    failed, output = run_command(check.main, 'config.py', 'next.py')
    assert failed and message in output.splitlines()[0]
    assert output.splitlines()[1:] == ['next.py: ok', '1 of 2 configs failed.']


def test_train_and_test_exit_before_building_runner(run_command, monkeypatch):
    def build_runner(cfg):
        raise SystemExit('reached the runner')

    monkeypatch.setattr(launch, 'build_runner', build_runner)
    output = run_command(train.run_training, SEG_CONFIG, '--cfg-options', INVALID_OPTION)[1]
    assert 'class_weight: class_weight has 2 values' in output
    assert output.endswith('add --no-check.')
    output = run_command(train.run_training, SEG_CONFIG, '--cfg-options', SUSPICIOUS_OPTION)[1]
    assert output.startswith('warning: ') and 'missing  data/streets/leftImg8bit/train' in output
    output = run_command(evaluate.main, SEG_CONFIG, 'some.pth')[1]
    assert 'gtFine/val' in output and 'gtFine/train' not in output
    options = '--no-check', '--cfg-options', INVALID_OPTION
    assert run_command(train.run_training, SEG_CONFIG, *options)[1] == 'reached the runner'
    output = run_command(evaluate.main, SEG_CONFIG, 'some.pth', '--no-check')[1]
    assert output == 'reached the runner'


def test_checks_pure_python_config(run_command):
    Path('lazy.py').write_text(
        'from mmseg.models import EncoderDecoder, FCNHead, LovaszLoss\n'
        'head = dict(type=FCNHead, in_channels=1, channels=1, num_classes=3)\n'
        'head.update(loss_decode=dict(type=LovaszLoss, use_sigmoid=False))\n'
        'model = dict(type=EncoderDecoder, decode_head=head)\n'
    )
    failed, output = run_command(check.main, 'lazy.py')
    assert failed and 'fault: model.decode_head.loss_decode: LovaszLoss cannot be built' in output


@pytest.mark.parametrize(
    ('hooks', 'is_accelerated'),
    [
        ('', True),
        ('default_hooks = dict(fused_loss=None)', False),
        ('default_hooks = dict(fused_loss=dict(enabled=False))', False),
        ("custom_hooks = [dict(type='FusedLossHook', enabled=False)]", False),
    ],
)
def test_accelerates_detector_if_train_does(run_command, monkeypatch, hooks, is_accelerated):
    loss_classes = []
    run_step = DryRun.run_step

    def record_loss_class(dry_run, *args):
        loss_classes.append(type(dry_run.model.bbox_head.loss_cls))
        return run_step(dry_run, *args)

    monkeypatch.setattr(DryRun, 'run_step', record_loss_class)
    model = shrink_model_config(Config.fromfile(stock_config(f'mmdet::{RETINANET}')).model)
    model_text = Config(dict(default_scope='mmdet', model=model)).pretty_text
    Path('config.py').write_text(f'{model_text}\n{hooks}\n')
    assert run_command(check.main, 'config.py') == (False, 'config.py: ok\n')
    assert (loss_classes[-1] is not FocalLoss) == is_accelerated


@pytest.mark.parametrize('error_type', ['AssertionError', 'ImportError'])
def test_reports_project_that_fails_to_import(run_command, monkeypatch, tmp_path, error_type):
    Path('broken_project').mkdir()
    Path('broken_project/__init__.py').write_text(f"raise {error_type}('mmcv is too new')")
    Path('config.py').write_text("default_scope = 'broken_project'\nmodel = dict(type='YOLO')")
    monkeypatch.syspath_prepend(tmp_path)
    expected = (
        "fault: default_scope: scope 'broken_project' fails to import: "
        f'{error_type}: mmcv is too new'
    )
    for command, *options in [check.main], [check.main, '--data'], [train.run_training]:
        failed, output = run_command(command, 'config.py', *options)
        assert failed and expected in output
