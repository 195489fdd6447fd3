"""Released names keep working: exports, options, flags, log keys, checkpoint keys, JSON fields.

`public_api.json` lists them. It may gain entries, and loses one only with an upgrade step in
CHANGELOG.md.
"""

import dataclasses
import inspect
import json
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest
import torch

import mmloss_ext
from mmloss_ext.audit.findings import Finding
from mmloss_ext.benchmark.launch_counter import Work
from mmloss_ext.benchmark.measure import Measurement
from mmloss_ext.commands import COMMANDS
from mmloss_ext.compare.study import Run, Variant

pytestmark = pytest.mark.usefixtures('torch_backend')

RELEASED = json.loads(Path(__file__).with_name('public_api.json').read_text('utf-8'))
PUBLIC_MODULES = [
    '',
    *['.nn', '.functional', '.formula', '.seg', '.det', '.monitor', '.transfer', '.check'],
]
TRAINING_ARGUMENTS = {
    'seg': [
        'fpn_ohem_streets',
        'model.decode_head.loss_decode.type=PixelFocalLoss',
        'model.decode_head.sampler.type=HardPixelSampler',
        'model.decode_head.sampler.noisy_labels=True',
    ],
    'det': [
        'faster-rcnn_ohem_shapes',
        'model.train_cfg.rcnn.sampler.type=StratifiedHardRoISampler',
    ],
}


def list_parameters(member):
    if not callable(member):
        return []
    return list(
        inspect.signature(member.__init__ if inspect.isclass(member) else member).parameters
    )


def describe_exports():
    modules = [import_module(f'mmloss_ext{suffix}') for suffix in PUBLIC_MODULES]
    return {
        f'{module.__name__}.{name}': list_parameters(getattr(module, name))
        for module in modules
        for name in module.__all__
    }


def describe_json_fields():
    classes = {'run': Run, 'variant': Variant, 'measurement': Measurement, 'work': Work}
    fields = {key: [x.name for x in dataclasses.fields(cls)] for key, cls in classes.items()}
    return fields | {'audit finding': list(Finding._fields)}


def describe_flags(mmloss, capsys):
    flags = {}
    for command in COMMANDS:
        with suppress(SystemExit):
            mmloss(command, '--help')
        flags[command] = sorted(set(re.findall(r'^  (--[\w-]+)', capsys.readouterr().out, re.M)))
    return flags


def describe_state_keys():
    losses = {
        'OhemCELoss': mmloss_ext.seg.OhemCELoss(noisy_labels=True),
        'PixelGHMLoss': mmloss_ext.seg.PixelGHMLoss(momentum=0.5),
        'ClsGHMLoss': mmloss_ext.det.ClsGHMLoss(momentum=0.5),
        'BoxIoULoss': mmloss_ext.det.BoxIoULoss(kind='wiou'),
        'AMSoftmaxLoss': mmloss_ext.det.AMSoftmaxLoss(3, 4),
    }
    return {name: list(loss.state_dict()) for name, loss in losses.items()}


def describe_stored_keys(mmloss, task, data_root, work_directory):
    """Trains and validates two steps, and lists the keys of the log and of the checkpoint."""
    config, *options = TRAINING_ARGUMENTS[task]
    options += [
        f'data_root={data_root}',
        'train_cfg.max_iters=2',
        'train_cfg.val_interval=2',
        'param_scheduler=None',
        'val_dataloader.dataset.indices=2',
        'default_hooks.logger.interval=1',
        'default_hooks.validation_loss.type=ValidationLossHook',
    ]
    mmloss('train', config, '--work-dir', work_directory, '--cfg-options', *options)
    lines = next(work_directory.glob('*/vis_data/scalars.json')).read_text().splitlines()
    checkpoint = torch.load(work_directory / 'iter_2.pth', weights_only=False)
    return {
        'log': sorted({key for line in lines for key in json.loads(line) if '/' not in key}),
        'meta': [key for key in checkpoint['meta'] if key.startswith('mmloss')],
        'state': [key for key in checkpoint['state_dict'] if 'trust' in key],
        'runtime': [key for key in checkpoint['message_hub']['runtime_info'] if '/' in key],
    }


def assert_contains(actual, expected):
    missing = {key: set(names) - set(actual.get(key, [])) for key, names in expected.items()}
    assert expected.keys() <= actual.keys()
    assert not {key: names for key, names in missing.items() if names}


def test_exports_keep_their_names_and_parameters():
    assert_contains(describe_exports(), RELEASED['exports'])


def test_json_fields_keep_their_names():
    assert_contains(describe_json_fields(), RELEASED['json fields'])


def test_commands_keep_their_flags(mmloss, capsys):
    assert_contains(describe_flags(mmloss, capsys), RELEASED['flags'])


def test_losses_keep_their_state_keys():
    assert_contains(describe_state_keys(), RELEASED['state keys'])


@pytest.mark.parametrize(('task', 'dataset'), [('seg', 'streets'), ('det', 'shapes')])
def test_training_keeps_log_and_checkpoint_keys(task, dataset, mmloss, request, tmp_path):
    actual = describe_stored_keys(mmloss, task, request.getfixturevalue(dataset), tmp_path)
    assert_contains(actual, RELEASED[f'{task} training'])


def test_base_classes_keep_their_methods():
    for cls in mmloss_ext.formula.PixelLoss, mmloss_ext.formula.BoxLoss:
        assert {'formula', 'check', 'set_options'} <= set(dir(cls))
