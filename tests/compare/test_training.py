"""End-to-end comparisons on the demo's synthetic data."""

import json
import os
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from mmengine.runner import ValLoop

from mmloss_ext.compare import training
from mmloss_ext.compare.class_scores import observe_class_scores
from mmloss_ext.compare.study import Variant, extend_study, load_study
from mmloss_ext.runs.launch import load_config
from tests.seg.helpers import ROOT

pytestmark = pytest.mark.usefixtures('torch_backend')
SEG_CONFIG = ROOT / 'configs/seg/demo/fpn_ohem_streets.py'
DET_CONFIG = ROOT / 'configs/det/demo/faster-rcnn_ohem_shapes.py'
FOCAL_VARIANT = ['--variant', 'focal', 'model.decode_head.loss_decode.type=PixelFocalLoss']


@pytest.fixture
def run_compare(mmloss, streets, tmp_path):
    def run_command(*arguments, data=streets, seeds=(5,), options=()):
        short_run = [
            'train_cfg.max_iters=2',
            'val_dataloader.dataset.indices=4',
            f'data_root={data}',
        ]
        common = ['--work-dir', tmp_path, '--seeds', *seeds, '--cfg-options', *short_run]
        mmloss('compare', *arguments, *common, 'param_scheduler=None', *options)
        return load_study(tmp_path / 'results.json')

    return run_command


@pytest.fixture
def launched_commands(mmloss, monkeypatch):
    """Trains in this process, and lists the commands."""
    commands = []

    def run_in_process(command, **_):
        commands.append(command)
        mmloss(*command[3:])

    monkeypatch.setattr(training, 'subprocess', SimpleNamespace(run=run_in_process, DEVNULL=None))
    return commands


def test_interrupted_study_resumes_without_data_loss(
    run_compare, launched_commands, tmp_path, monkeypatch
):
    validate = ValLoop.run

    def stop_second_run(loop):  # after its last checkpoint, before its score
        if len(launched_commands) == 2:
            raise KeyboardInterrupt
        return validate(loop)

    monkeypatch.setattr(ValLoop, 'run', stop_second_run)
    checkpoint_directory = tmp_path / 'checkpoints'
    run_compare = partial(
        run_compare, options=[f'default_hooks.checkpoint.out_dir={checkpoint_directory}']
    )
    with pytest.raises(SystemExit, match='Rerun the command to resume'):
        run_compare(f'ohem={SEG_CONFIG}', *FOCAL_VARIANT)
    [first] = load_study(tmp_path / 'results.json')[0].runs

    ohem, focal = run_compare(f'ohem={SEG_CONFIG}', *FOCAL_VARIANT)
    assert (
        len(launched_commands) == 3 and '--resume' in launched_commands[2] and ohem.runs == [first]
    )
    assert len(list(checkpoint_directory.glob('*/seed5/iter_2.pth'))) == 2
    saved_configs = list(tmp_path.glob('*/seed5/**/*.py'))
    assert saved_configs and not any('RecordRunHook' in x.read_text() for x in saved_configs)
    [run] = focal.runs
    assert run.seed == 5 and [point['iteration'] for point in run.training] == [1, 2]
    ious = [iou for iou in run.class_scores.values() if iou is not None]
    assert len(run.class_scores) == 19
    assert np.mean(ious) == pytest.approx(run.scores['mIoU'], abs=0.006)
    assert 'one seed: noise unknown' in (tmp_path / 'report.html').read_text('utf-8')

    # The result file and the run directories are each sufficient to restore the study.
    next(tmp_path.glob('ohem-*/seed5/run.json')).rename(tmp_path / 'moved_run')
    assert run_compare(f'ohem={SEG_CONFIG}') == [ohem, focal]
    (tmp_path / 'moved_run').rename(next(tmp_path.glob('ohem-*/seed5')) / 'run.json')
    (tmp_path / 'results.json').unlink()
    assert (
        run_compare(f'ohem={SEG_CONFIG}', *FOCAL_VARIANT) == [ohem, focal]
        and len(launched_commands) == 3
    )

    with pytest.raises(SystemExit, match=r"'focal' has finished runs(.|\n)*gamma: unset -> 1"):
        run_compare(f'ohem={SEG_CONFIG}', *FOCAL_VARIANT, 'model.decode_head.loss_decode.gamma=1')
    assert load_study(tmp_path / 'results.json') == [ohem, focal]


def test_rejects_changed_class_weight_file(run_compare, launched_commands, tmp_path, monkeypatch):
    weights = tmp_path / 'weights.json'
    weights.write_text(json.dumps([1] * 19))
    run_compare = partial(
        run_compare, SEG_CONFIG, options=[f'model.decode_head.loss_decode.class_weight={weights}']
    )
    validate = ValLoop.run
    monkeypatch.setattr(
        ValLoop, 'run', lambda loop: weights.write_text(json.dumps([2] * 19)) and validate(loop)
    )
    with pytest.raises(SystemExit, match=r'changed during the comparison:\n.*class_weight'):
        run_compare(seeds=(5, 6))
    with pytest.raises(SystemExit, match=r'other settings:\n.*class_weight'):
        run_compare(seeds=(5, 6))
    assert len(launched_commands) == 1


@pytest.mark.parametrize('learning_rate', [1e30, 1e4])
def test_diverged_run_fails_and_config_preserves_inf(
    learning_rate, run_compare, launched_commands, tmp_path
):
    config = tmp_path / 'clipped.py'
    clipped = "optim_wrapper = dict(clip_grad=dict(max_norm=1, norm_type=float('inf')))"
    config.write_text(f'_base_ = {str(SEG_CONFIG)!r}\n{clipped}\n')
    with pytest.raises(SystemExit, match=r"Failed .* runs: .*'diverged', 5"):
        run_compare(config, '--variant', 'diverged', f'optim_wrapper.optimizer.lr={learning_rate}')
    stable, diverged = load_study(tmp_path / 'results.json')
    assert (len(stable.runs), stable.failed_seeds, diverged.runs, diverged.failed_seeds) == (
        1,
        [],
        [],
        [5],
    )
    copy = load_config(next(tmp_path.glob('clipped-*/seed5/clipped.py')), {})
    assert copy.optim_wrapper.clip_grad.norm_type == np.inf


def test_reuses_directories_and_runs_of_release_0_2(tmp_path):
    values = {'load_from': "'a.pth'", 'processes': '1'}
    requested = Variant('a', 'config.py', values | {'load_from (content)': 'abc'})
    legacy_directory = tmp_path / 'a-2d99a75c/seed0'
    assert training.get_run_directory(tmp_path, requested, 0) != legacy_directory
    legacy_directory.mkdir(parents=True)
    assert training.get_run_directory(tmp_path, requested, 0) == legacy_directory
    [extended] = extend_study([Variant('a', 'config.py', values, ['its run'])], [requested])
    assert extended.runs == ['its run']


def test_voc_class_scores_average_to_map():
    from mmdet.evaluation import VOCMetric

    boxes = np.array([[0, 0, 9, 9], [20, 20, 29, 29]], np.float32)
    no_boxes = np.zeros((0, 5), np.float32)
    predictions = [np.array([box], np.float32) for box in ([0, 0, 9, 9, 1], [20, 20, 29, 25, 1])]
    annotations = dict(
        labels=np.arange(2), bboxes=boxes, bboxes_ignore=boxes[:0], labels_ignore=no_boxes[:, 0]
    )
    metric = VOCMetric(iou_thrs=[0.5, 0.75])
    received = []
    metric.dataset_meta = {'classes': ['exact', 'loose', 'absent']}
    observe_class_scores(metric, received.append)
    assert metric.compute_metrics([(annotations, [*predictions, no_boxes])])[
        'mAP'
    ] == pytest.approx(0.75)
    expected = {'exact': 1, 'loose': 0.5, 'absent': np.nan}
    assert received == [('AP', pytest.approx(expected, nan_ok=True))]


def test_extracts_coco_class_scores():
    from mmdet.evaluation import CocoMetric

    boxes = np.array([[0, 0, 10, 10], [20, 20, 30, 30]], np.float32)
    annotations = dict(width=40, height=40, img_id=0)
    annotations['anns'] = [
        dict(bbox_label=label, bbox=box.tolist()) for label, box in enumerate(boxes)
    ]
    predictions = dict(img_id=0, bboxes=boxes[:1], scores=np.ones(1), labels=np.zeros(1, int))
    metric = CocoMetric()
    received = []
    metric.dataset_meta = {'classes': ['found', 'missed']}
    observe_class_scores(metric, received.append)
    scores = metric.compute_metrics([(annotations, predictions)])
    assert received == [('bbox AP', {'found': 1, 'missed': 0})]
    assert scores['bbox_mAP'] == 0.5 and 'found_precision' not in scores


@pytest.mark.slow
def test_torchrun_trains_two_ranks(run_compare, shapes):
    [variant] = run_compare(DET_CONFIG, '--launcher', 'pytorch', '--processes', 2, data=shapes)
    [run] = variant.runs
    assert variant.name == DET_CONFIG.stem and variant.settings['processes'] == '2'
    assert list(run.class_scores) == ['disc', 'square', 'triangle']


def test_passes_slurm_arguments_and_records_failure(run_compare, tmp_path, monkeypatch, capsys):
    srun = tmp_path / 'srun'
    srun.write_text(f'#!{sys.executable}\nimport sys, json\nsys.exit(json.dumps(sys.argv[1:]))')
    srun.chmod(0o755)
    monkeypatch.setenv('PATH', f'{tmp_path}{os.pathsep}{os.environ["PATH"]}')
    with pytest.raises(SystemExit, match='at least one run with a validation score'):
        run_compare(SEG_CONFIG, '--launcher', 'slurm', '--processes', 8, "--launcher-args=-J 'a b'")
    log = next(tmp_path.glob('*/seed5/console.log'))
    command = json.loads(log.read_text())
    assert command[:5] == ['--ntasks=8', '--kill-on-bad-exit=1', '-J', 'a b', sys.executable]
    assert command[command.index('--launcher') + 1] == 'slurm'
    assert str(log) in capsys.readouterr().out
    assert load_study(tmp_path / 'results.json')[0].failed_seeds == [5]


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ([], 'Expected at least one CONFIG'),
        ([SEG_CONFIG, SEG_CONFIG], 'Variant names must be unique'),
        ([SEG_CONFIG, '--variant', 'typo', 'loss_decode.thresh=0.9'], 'has the same settings as'),
        ([SEG_CONFIG, '--variant', 'model.a=1'], 'expects NAME KEY=VALUE'),
        ([SEG_CONFIG, '--variant', 'x', 'model.decode_head.loss_decode.loss_name=x'], 'loss_name'),
        ([SEG_CONFIG, '--processes', 2], 'requires --launcher'),
        (['missing.py'], 'Cannot read the config missing.py'),
    ],
)
def test_rejects_invalid_arguments_before_training(
    arguments, message, run_compare, launched_commands
):
    with pytest.raises(SystemExit, match=message):
        run_compare(*arguments)
    assert not launched_commands


def test_rejects_locked_work_directory(run_compare, tmp_path):
    with (
        FileLock(tmp_path / 'compare.lock'),
        pytest.raises(SystemExit, match='locked by another comparison'),
    ):
        run_compare(SEG_CONFIG)
