"""What a resume continues, what it rejects, and what it costs."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmdet.datasets import CocoPanopticDataset, VOCDataset
from mmengine.dataset import ConcatDataset, RepeatDataset
from mmengine.logging import MMLogger
from mmengine.registry import DATASETS
from mmengine.runner import CheckpointLoader
from mmseg.datasets import BaseSegDataset

from mmloss_ext.runs import label_digest, run_config
from mmloss_ext.runs.label_digest import compute_label_digests, diff_label_digests
from tests.runs.toy import ToyDataset, build_runner, prefix_checkpoint_options, train

pytestmark = pytest.mark.usefixtures('fast_runner')
ASPECT_RATIO = {'train_dataloader.batch_sampler': dict(type='mmdet.AspectRatioBatchSampler')}
FINITE = {'train_dataloader.sampler.type': 'DefaultSampler'}
EPOCHS = FINITE | {'train_cfg': dict(_delete_=True, by_epoch=True, max_epochs=3)}


@pytest.fixture
def logged_warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(MMLogger, 'warning', lambda self, message: messages.append(message))
    return messages


def edit_checkpoint(path, edit):
    checkpoint = CheckpointLoader.load_checkpoint(path, 'cpu')
    edit(checkpoint)
    torch.save(checkpoint, path)


def get_learning_rate(runner):
    return runner.optim_wrapper.get_lr()['lr'][0]


@pytest.mark.parametrize('size', [0, 1, 500])
def test_skips_truncated_checkpoint(size, logged_warnings):
    train()
    os.truncate('exp/iter_6.pth', size)
    with pytest.raises(SystemExit, match=r'iter_6\.pth, which is truncated'):
        train(resume='exp/iter_6.pth')
    assert len(train(resume='auto').model.batches) == 2
    assert any('iter_6.pth, which is truncated' in message for message in logged_warnings)


def test_never_restarts_beside_checkpoints():
    train(prefix_checkpoint_options(save_best='acc', max_keep_ckpts=1))
    os.truncate('exp/iter_6.pth', 500)
    with pytest.raises(SystemExit, match=r"best_acc_iter_4\.pth: it has no \['optimizer'\]"):
        train(resume='auto')
    os.remove('exp/best_acc_iter_4.pth')
    with pytest.raises(SystemExit, match='every checkpoint is truncated'):
        train(resume='auto')


def test_ignores_higher_step_of_earlier_stock_run():
    build_runner().train()
    os.utime('exp/iter_6.pth', (0, 0))
    os.utime('exp/iter_4.pth', (0, 0))
    build_runner({'train_cfg.max_iters': 2}).train()
    assert len(train(resume='auto').model.batches) == 4


def test_honours_edited_pointer():
    train()
    Path('exp/last_checkpoint').write_text('exp/iter_2.pth\n')
    os.utime('exp/last_checkpoint', (2**32, 2**32))
    assert len(train(resume='auto').model.batches) == 4


def test_best_checkpoint_continues_schedule_only_with_consent():
    options = prefix_checkpoint_options(save_best='acc') | {'param_scheduler.0.end': 20}
    expected_rate = get_learning_rate(train(options))
    with pytest.raises(SystemExit, match=r"no \['optimizer'\].*--allow-changes"):
        train(options, 'exp/best_acc_iter_4.pth')
    resumed = train(options, 'exp/best_acc_iter_4.pth', allow_changes=True)
    assert get_learning_rate(resumed) == pytest.approx(expected_rate)


def test_replays_unsaved_schedulers():
    options = prefix_checkpoint_options(save_param_scheduler=False)
    expected_weight = train(options).model.weight.item()
    assert train(options, 'exp/iter_2.pth').model.weight.item() == expected_weight


@pytest.mark.parametrize(
    ('key', 'options'),
    [
        ('ema_state_dict', {'custom_hooks': [dict(type='EMAHook')]}),
        ('param_schedulers', {'param_scheduler': [dict(type='ReduceOnPlateauLR', monitor='acc')]}),
        ('message_hub', {}),
    ],
)
def test_rejects_checkpoint_without_state(key, options):
    train(options)
    edit_checkpoint('exp/iter_6.pth', lambda checkpoint: checkpoint.pop(key))
    with pytest.raises(SystemExit, match=f"no .?'{key}'"):
        train(options, 'auto')


@pytest.mark.parametrize(
    'options',
    [
        {},
        {'train_dataloader.sampler.shuffle': False},
        {'train_dataloader.num_workers': 1, 'train_dataloader.persistent_workers': True},
        FINITE,
        ASPECT_RATIO,
        FINITE | ASPECT_RATIO,
    ],
    ids=str,
)
def test_order_continues_without_loading_skipped_batches(options, monkeypatch):
    monkeypatch.setattr('mmengine.runner.loops.time', SimpleNamespace(sleep=lambda _: None))
    options = {'train_cfg.max_iters': 18, 'randomness.seed': None, **options}
    options |= prefix_checkpoint_options(interval=9)
    expected = train(options).model.batches[9:]
    resumed = train(options, 'exp/iter_9.pth')
    assert resumed.model.batches == expected
    assert resumed.train_dataloader.dataset.load_count <= 18


def test_flexible_runner_saves_and_resumes():
    options = {'runner_type': 'FlexibleRunner', 'launcher': None}
    expected_weight = train(options).model.weight.item()
    assert train(options, 'exp/iter_2.pth').model.weight.item() == expected_weight


def test_epoch_order_continues_with_random_seed():
    options = EPOCHS | {'randomness.seed': None, 'default_hooks.checkpoint.by_epoch': True}
    expected = train(options).model.batches[8:]
    assert train(options, 'exp/epoch_2.pth').model.batches == expected


@pytest.mark.parametrize('rank', [0, 2])
def test_order_continues_on_each_rank(rank, monkeypatch):
    monkeypatch.setattr('mmengine.dataset.sampler.get_dist_info', lambda: (rank, 3))
    expected = train().model.batches[4:]
    assert train(resume='exp/iter_4.pth').model.batches == expected


def test_resume_draws_no_earlier_permutation(monkeypatch):
    options = {'train_cfg.max_iters': 101, 'train_cfg.val_begin': 999}
    options |= prefix_checkpoint_options(interval=100)
    train(options)
    calls, randperm = [], torch.randperm
    monkeypatch.setattr(torch, 'randperm', lambda *x, **y: calls.append(x) or randperm(*x, **y))
    train(options, 'exp/iter_100.pth')
    assert len(calls) == 1


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def create_split_dataset(root):
    return BaseSegDataset(
        data_root=root,
        ann_file='list.txt',
        data_prefix=dict(img_path='img', seg_map_path='ann'),
        seg_map_suffix='_mask.png',
        metainfo=dict(classes=('a', 'b')),
    )


def create_wrapped_dataset(root):
    return RepeatDataset(dict(type=ConcatDataset, datasets=[create_split_dataset(root)] * 2), 2)


def create_voc_dataset(root):
    return VOCDataset(
        data_root=root, ann_file='list.txt', data_prefix=dict(sub_data_root='VOC2007')
    )


def create_panoptic_dataset(root):
    prefix = dict(img='img', seg='ann')
    return CocoPanopticDataset(
        data_root=root, ann_file='coco.json', data_prefix=prefix, test_mode=True
    )


XML = """<annotation><size><width>99</width><height>99</height></size><object><name>cat</name>
<bndbox><xmin>10</xmin><ymin>2</ymin><xmax>50</xmax><ymax>50</ymax></bndbox></object></annotation>"""
COCO = {
    'images': [dict(id=1, file_name='one.jpg', width=9, height=9)],
    'annotations': [dict(image_id=1, file_name='one.png', segments_info=[])],
    'categories': [dict(id=1, name='person', isthing=1)],
}


@pytest.mark.parametrize(
    ('create_dataset', 'label_file'),
    [
        (create_split_dataset, 'ann/city/a b_mask.png'),
        (create_wrapped_dataset, 'ann/city/a b_mask.png'),
        (create_voc_dataset, 'VOC2007/Annotations/city/a b.xml'),
        (create_panoptic_dataset, 'ann/one.png'),
    ],
)
def test_label_digest_follows_content_and_not_location(create_dataset, label_file, monkeypatch):
    def compute_digests(root, stored):
        loader = SimpleNamespace(dataset=create_dataset(root))
        return compute_label_digests(SimpleNamespace(train_dataloader=loader), stored)

    files = {'list.txt': 'city/a b\n', 'coco.json': json.dumps(COCO), label_file: XML}
    write_files({f'a/{name}': content for name, content in files.items()})
    stored = compute_digests('a', {})
    with monkeypatch.context() as patch:
        patch.delattr(label_digest, '_hash_files')  # unchanged files are not read again
        assert compute_digests('a', stored) == stored
    shutil.copytree('a', 'b')
    assert not diff_label_digests(stored, compute_digests('b', stored))
    Path('b', label_file).write_text(XML.replace('>10<', '>11<'))
    assert diff_label_digests(stored, compute_digests('b', stored)).keys() == stored.keys() != set()


@DATASETS.register_module(force=True)
class MaskDataset(ToyDataset):
    def load_data_list(self):
        return [{'seg_map_path': f'masks/{index}.png'} for index in range(3)]


@pytest.fixture
def mask_options():
    write_files({f'masks/{index}.png': str(index) for index in range(3)})
    dataset = dict(type='MaskDataset', data_prefix=dict(seg_map_path='masks'))
    return {'train_dataloader.dataset': dataset}


def test_rejects_changed_label_outside_hashed_sample(mask_options, monkeypatch):
    monkeypatch.setattr(run_config, '_MAX_FILE_COUNT', 1)
    train(mask_options)
    Path('masks/2.png').write_text('x')
    with pytest.raises(SystemExit, match=r'train_dataloader\.dataset: labels \w+ -> labels'):
        train(mask_options, 'exp/iter_2.pth')
    train(mask_options, 'exp/iter_2.pth', allow_changes=True)
    assert len(train(mask_options, 'exp/iter_4.pth').model.batches) == 2


def test_resumes_and_compares_format_version_1(mask_options, logged_warnings):
    record = json.loads(Path(__file__).with_name('run_record_v1.json').read_text())
    expected = train(mask_options).model.batches[4:]
    edit_checkpoint('exp/iter_4.pth', lambda x: x['meta'].update(mmloss_run=record))
    assert train(mask_options, 'exp/iter_4.pth').model.batches == expected
    assert any('no digest of all labels' in message for message in logged_warnings)
    Path('masks/2.png').write_text('x')
    with pytest.raises(SystemExit, match=r"seg_map_path: 'masks' with content"):
        train(mask_options, 'exp/iter_4.pth')
