"""Installation, optional dependencies, registry names and the direction of imports."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

from mmloss_ext import stock_config
from mmloss_ext.config_lookup import find_config
from mmloss_ext.det import head_specs as det_heads
from mmloss_ext.integration.scopes import FRAMEWORKS
from mmloss_ext.integration.stock import get_stock_class
from mmloss_ext.registry import list_registered_classes
from mmloss_ext.seg import head_specs as seg_heads

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / 'mmloss_ext'

MINIMAL_INSTALLATION_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # None makes a package unimportable
import torch
from mmloss_ext import formula, functional, nn
batch = torch.zeros(1, 2, 2, 2), torch.zeros(1, 4, 4).long()
for loss in functional.ohem_cross_entropy, nn.OhemCELoss():
    assert abs(loss(*batch).item() - 0.693147) < 1e-5
assert not any(map(sys.modules.get, ['mmengine', 'mmcv', 'mmseg', 'mmdet', 'cv2']))
for framework, name in ('mmseg', 'HardPixelSampler'), ('mmdet', 'HardRoISampler'):
    if framework not in sys.argv:
        registry = __import__(framework + '.registry').registry
        assert framework + '.models' not in sys.modules
        print(framework * (name in registry.TASK_UTILS.module_dict))
"""


def run_python(*command, **options):
    process = subprocess.run([sys.executable, *command], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr[-3000:]
    return process


@pytest.mark.parametrize(
    ('missing', 'frameworks'),
    [
        ('mmseg mmdet mmengine mmcv numba triton torchvision', []),
        ('mmdet', ['mmseg']),
    ],
)
def test_works_without_optional_packages(missing, frameworks):
    assert (
        run_python('-c', MINIMAL_INSTALLATION_SCRIPT, *missing.split()).stdout.split() == frameworks
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    'imports',
    ['mmdet.models, mmloss_ext', 'mmloss_ext.transfer, mmloss_ext.det, mmdet.models'],
)
def test_registers_in_any_import_order(imports):
    script = f"""
import {imports}
import sys
from mmengine.runner import CheckpointLoader
assert {{'BoxIoULoss', 'PatchClassifier'}} < mmdet.registry.MODELS.module_dict.keys()
assert sys.modules['mmcv.ops.nms'].diou_nms and 'hfhub://' in CheckpointLoader._schemes
assert mmloss_ext.seg.fuse_decode_heads and 'mmseg' not in sys.modules
"""
    run_python('-c', script)


def test_every_stock_class_that_the_source_names_exists():
    sources = ''.join(path.read_text('utf-8') for path in PACKAGE.rglob('*.py'))
    paths = set(re.findall(r"'((?:mm(?:det|seg|cv|engine)|torch)\.[a-z_.]+\.[A-Z]\w+)'", sources))
    paths.remove('torch.library.CustomOpDef')  # a type annotation, for a newer torch
    paths |= {f'mmdet.models.{name}' for name in det_heads.HEAD_SPECS}
    paths |= {f'mmseg.models.decode_heads.{name}' for name in seg_heads.HEAD_SPECS}
    for path in paths:
        import_module(path.rpartition('.')[0])
        assert get_stock_class(path), path


def test_no_class_attribute_is_a_bare_partial():
    """From Python 3.14 on it is a method descriptor, which passes the instance as an argument."""
    classes = set()
    for path in PACKAGE.rglob('*.py'):
        if re.search(r'^class ', source := path.read_text('utf-8'), re.M) and 'partial' in source:
            module = import_module('.'.join(path.relative_to(ROOT).with_suffix('').parts))
            classes |= {value for value in vars(module).values() if isinstance(value, type)}
    assert 'PatchedLoss' in {cls.__name__ for cls in classes}
    assert not [
        (cls, name)
        for cls in classes
        if cls.__module__.startswith('mmloss_ext.')
        for name, value in vars(cls).items()
        if isinstance(value, partial)
    ]


def test_every_mmseg_head_has_a_specification():
    heads = import_module('mmseg.models.decode_heads')
    for name in heads.__all__:
        if name.endswith('Head') and hasattr(cls := getattr(heads, name), 'loss'):
            assert seg_heads.get_head_spec(object.__new__(cls)).is_known, name


@pytest.mark.parametrize('framework', FRAMEWORKS)
def test_registered_names_do_not_collide_with_stock(framework):
    for subpackage in 'models', 'engine', 'structures':
        import_module(f'{framework}.{subpackage}')  # a clash would raise here
    for registry, cls in list_registered_classes(framework):
        framework_registry = getattr(import_module(f'{framework}.registry'), registry)
        assert framework_registry.module_dict[cls.__name__] is cls
        assert (cls.__name__ in framework_registry.parent.module_dict) == (registry == 'HOOKS')


def test_every_exported_class_is_registered():
    packages = map(
        import_module, (f'mmloss_ext.{x}' for x in ('seg', 'det', 'monitor', 'transfer'))
    )
    exports = {getattr(package, name) for package in packages for name in package.__all__}
    registered = {cls for framework in FRAMEWORKS for _, cls in list_registered_classes(framework)}
    assert {member for member in exports if isinstance(member, type)} == registered


def test_stock_config_reports_missing_file():
    with pytest.raises(FileNotFoundError, match="mmseg has no bundled config 'nope"):
        stock_config('mmseg::nope.py')


@pytest.mark.parametrize('directories', ['', 'camvid/', 'seg/camvid/', 'configs/seg/camvid/'])
@pytest.mark.parametrize('suffix', ['', '.py'])
def test_finds_bundled_config_by_path_suffix(directories, suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = find_config(f'{directories}fpn_r18_ohem_camvid{suffix}')
    assert found == str(ROOT / 'configs/seg/camvid/fpn_r18_ohem_camvid.py')
    with pytest.raises(FileNotFoundError, match='Did you mean fpn_r18_ohem_camvid'):
        find_config(f'{directories}fpn_r18_ohm_camvid{suffix}')


@pytest.mark.slow
def test_wheel_is_complete_and_pins_no_framework(tmp_path):
    source = tmp_path / 'source'
    for name in 'mmloss_ext', 'requirements', 'configs':
        shutil.copytree(ROOT / name, source / name)
    for name in 'setup.py', 'pyproject.toml', 'README.md', 'MANIFEST.in', 'LICENSE':
        shutil.copy(ROOT / name, source)
    run_python('-m', 'build', '--no-isolation', '--outdir', tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob('*.whl'))) as wheel:
        wheel.extractall(tmp_path / 'site')
    installed = tmp_path / 'site/mmloss_ext'
    expected = {path.relative_to(PACKAGE) for path in PACKAGE.rglob('*.py')}
    expected |= {path.relative_to(ROOT) for path in ROOT.glob('configs/**/*.py')}
    assert {path.relative_to(installed) for path in installed.rglob('*.py')} == expected
    assert len(list(installed.rglob('page.html'))) == 2
    assert 'mmloss = ' in next(tmp_path.glob('site/*.dist-info/entry_points.txt')).read_text()
    metadata = next(tmp_path.glob('site/*.dist-info/METADATA')).read_text('utf-8').splitlines()
    required = [
        line for line in metadata if line.startswith('Requires-Dist') and 'extra' not in line
    ]
    assert required == [
        'Requires-Dist: torch',
        'Requires-Dist: numba',
        'Requires-Dist: setuptools; python_version >= "3.12"',  # mmengine imports distutils
    ]
    assert not [line for line in metadata if line.startswith('Requires-Dist: triton')]
    script = MINIMAL_INSTALLATION_SCRIPT + "print(sys.modules['mmloss_ext'].__file__)"
    environment = os.environ | {'PYTHONPATH': str(tmp_path / 'site')}
    process = run_python('-c', script, cwd=tmp_path, env=environment)
    assert process.stdout.splitlines() == [
        'mmseg',
        'mmdet',
        str(tmp_path / 'site/mmloss_ext/__init__.py'),
    ]
    base = "__import__('mmloss_ext').stock_config('mmloss_ext::fpn_r18_ohem_camvid')"
    (tmp_path / 'mine.py').write_text(f'_base_ = {base}')
    names = 'mine.py', 'faster-rcnn_r18_ohem_bccd', 'mmdet::retinanet_r50_fpn_1x_coco'
    process = run_python('-m', 'mmloss_ext', 'check', *names, cwd=tmp_path, env=environment)
    assert process.stdout.count(': ok') == 3


LOSSES = {'ops', 'core', 'nn', 'functional'}
INTEGRATION_LAYERS = LOSSES | {'framework_bases', 'integration'}
MAY_IMPORT = {
    'kernels': set(),
    'ops': {'kernels'},
    'core': {'kernels', 'ops'},
    'nn': {'kernels', 'ops', 'core'},
    'functional': LOSSES | {'kernels'},
    'integration': {'nn'},
    'runs': {'core', 'config_lookup', 'integration'},
    'seg': INTEGRATION_LAYERS | {'kernels', 'hooks'},
    'det': INTEGRATION_LAYERS | {'kernels', 'hooks', 'runs'},
    'transfer': {'core'},
    'monitor': INTEGRATION_LAYERS | {'seg', 'det', 'runs', 'acceleration'},
    'audit': {'det'},
    'check': INTEGRATION_LAYERS | {'seg', 'det', 'runs', 'acceleration'},
    'compare': {'integration', 'runs', 'version'},
    'plots': {'functional'},
    'benchmark': INTEGRATION_LAYERS | {'kernels', 'seg', 'det', 'config_lookup', 'acceleration'},
    'demo': set(),
    'commands': {
        *('check', 'compare', 'audit', 'demo', 'integration', 'runs', 'monitor', 'plots'),
        *('registry', 'config_lookup', 'version'),
    },
}


def test_every_package_has_its_layer():
    assert {path.parent.name for path in PACKAGE.glob('*/__init__.py')} == set(MAY_IMPORT)


@pytest.mark.parametrize('layer', MAY_IMPORT)
def test_imports_go_down_the_layers(layer):
    for path in (PACKAGE / layer).rglob('*.py'):
        package = '.'.join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text('utf-8'))):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name('.' * node.level + (node.module or ''), package)
                for top, second, *_ in (
                    f'{module}.{alias.name}'.split('.') for alias in node.names
                ):
                    assert top != 'mmloss_ext' or second in MAY_IMPORT[layer] | {layer}, path
