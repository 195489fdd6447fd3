"""A run's identity, `data_root` overrides, and files of class weights."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from mmloss_ext.core.class_weight_files import read_class_weights
from mmloss_ext.runs.launch import load_config
from mmloss_ext.runs.run_config import compute_settings, diff_settings
from tests.seg.helpers import ROOT


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_settings_ignore_data_location_but_not_content():
    def compute_for_root(root):
        dataset = dict(data_root=root, ann_file='list.txt', data_prefix=dict(seg_map_path='masks'))
        return compute_settings({'train_dataloader': {'dataset': dataset}})

    Path('a/masks').mkdir(parents=True)
    Path('a/list.txt').write_text('one\n')
    Path('a/masks/one.png').write_text('0')
    before = compute_for_root('a')
    shutil.move('a', 'b')
    Path('b/masks/unlisted.png').write_text('0')
    moved = compute_for_root('b')
    assert not diff_settings(before, moved)
    Path('b/masks/one.png').write_text('1')
    assert [*diff_settings(moved, compute_for_root('b'))] == [
        'train_dataloader.dataset.data_prefix.seg_map_path'
    ]
    assert 'train_dataloader.dataset.data_root' in diff_settings(before, compute_for_root('b'))


def load_with_root(text, root='data/new'):
    Path('config.py').write_text(text)
    return load_config('config.py', {'data_root': root})


def test_data_root_override_rewrites_derived_paths():
    Path('data/new').mkdir(parents=True)
    Path('data/new/weights.json').touch()
    cfg = load_with_root("""
data_root = 'data'
load_from = 'data/stays.pth'
model = dict(class_weight=data_root + '/weights.json', name='data')
parts = [
    dict(data_prefix=dict(img=data_root + '/a/'), proposal_file=data_root + '/p.pkl'),
    dict(data_root=data_root, ann_file='data/joined.json', data_prefix=dict(img='data/joined')),
    dict(data_root='elsewhere', ann_file=[data_root + 'base.json']),
]
train_dataloader = dict(dataset=dict(datasets=parts))
val_evaluator = dict(ann_file=data_root + '/v.json', seg_prefix=data_root + '/s', prefix='data')
""")
    assert cfg.train_dataloader.dataset.datasets == [
        dict(data_prefix=dict(img='data/new/a/'), proposal_file='data/new/p.pkl'),
        dict(
            data_root='data/new', ann_file='data/joined.json', data_prefix=dict(img='data/joined')
        ),
        dict(data_root='elsewhere', ann_file=['database.json']),
    ]
    assert list(cfg.val_evaluator.values()) == ['data/new/v.json', 'data/new/s', 'data']
    assert cfg.model == dict(class_weight='data/new/weights.json', name='data')
    assert cfg.load_from == 'data/stays.pth'


@pytest.mark.parametrize('variable', ['', "data_root = 'set too late'"])
def test_data_root_override_requires_one_shared_root(variable):
    text = f"{variable}\ntrain_dataloader = dict(dataset=dict(data_root='a'))\n"
    assert load_with_root(text).train_dataloader.dataset.data_root == 'data/new'
    with pytest.raises(SystemExit, match='matches no dataset'):
        load_with_root(f"{text}val_dataloader = dict(dataset=dict(data_root='b'))")


@pytest.mark.parametrize(
    ('name', 'content'),
    [
        ('empty.yaml', b''),
        ('comments.yml', b'# - 1\n# - 2\n'),
        ('broken.yaml', b'[1, 2'),
        ('named.yaml', b'road: 1\n'),
        ('flags.yaml', b'[yes, no]'),
        ('null.json', b'null'),
        ('hole.json', b'[1, null]'),
        ('empty.json', b'[]'),
        ('empty.txt', b'\n'),
        ('thousands.csv', b'0.5,"1,000.5"\n'),
        ('empty.npy', b''),
        ('empty.pkl', b''),
        ('none.pkl', pickle.dumps(None)),
    ],
)
def test_rejects_file_without_class_weights(name, content):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=f'Cannot read class weights from {name}'):
        read_class_weights(name)


def test_parses_yaml_exponents_as_numbers():
    Path('weights.yaml').write_text('- 1e-3\n- 2E1 # rare\n- .5\n', 'utf-8-sig')
    assert read_class_weights('weights.yaml') == [0.001, 20, 0.5]


def test_class_weights_command_preserves_existing_files(mmloss, streets):
    config = ROOT / 'configs/seg/demo/fpn_ohem_streets.py'
    options = f'data_root={streets}', 'train_dataloader.dataset.indices=2'
    command = 'class-weights', config, '--out', 'w.json', '--cfg-options', *options
    Path('w.json').write_text('{"model": null}')
    with pytest.raises(SystemExit):
        mmloss(*command)
    assert Path('w.json').read_text() == '{"model": null}'
    Path('w.json').write_text('[1, 2]')
    mmloss(*command)
    mmloss(*command)
    assert [path.read_text() for path in Path('earlier').glob('*/*')] == ['[1, 2]']
    assert len(json.loads(Path('w.json').read_text())) == 19
