"""The documentation's links resolve, and its Python runs."""

import re
from pathlib import Path

import pytest
import torch
from mmengine.config import Config

from mmloss_ext import stock_config
from mmloss_ext.check import check_config

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob('*.md'), *ROOT.glob('docs/*.md'), *ROOT.glob('configs/**/*.md')])
FENCED = re.compile(r'^```(\w*)\n(.*?)^```', re.MULTILINE | re.DOTALL)
SNIPPETS = {
    f'{page.relative_to(ROOT)}-{index}': code
    for page in PAGES
    for index, (language, code) in enumerate(FENCED.findall(page.read_text('utf-8')))
    if language == 'python' and "'data/" not in code  # those need a download
    if 'CUDAGraph' not in code  # tests/gpu/test_cuda_graphs.py runs it
    if page.name != 'formulas.md'  # tests/nn/test_formula.py runs its examples
}
PROGRAMS = {name: code for name, code in SNIPPETS.items() if code.startswith(('from ', 'import '))}
CONFIGS = {name: code for name, code in SNIPPETS.items() if name not in PROGRAMS}
# What a config snippet is written for, by the first of these patterns that it holds.
BASES = {
    '_base_|PatchClassifier': None,
    'ReID|ShardCentres': stock_config(
        'mmdet::reid/reid_r50_8xb32-6e_mot17train80_test-mot17val20.py'
    ),
    'decode_head|loss_decode': stock_config(
        'mmseg::pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py'
    ),
    '': stock_config('mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'),
}


def read_prose(page):
    return FENCED.sub('', page.read_text('utf-8'))


def list_anchors(page):
    titles = re.findall(r'^#+ (.*)', read_prose(page), re.MULTILINE)
    return {re.sub(r'[^\w -]', '', title.lower()).replace(' ', '-') for title in titles}


@pytest.mark.parametrize('page', PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for path, anchor in re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)\)', read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f'{path}#{anchor}'


@pytest.mark.parametrize('name', PROGRAMS)
def test_programs_compute_differentiable_loss(name, torch_backend):
    logits, labels = torch.randn(1, 3, 4, 4, requires_grad=True), torch.randint(3, (1, 8, 8))
    names = {'logits': logits, 'labels': labels}
    exec(PROGRAMS[name], names)
    assert names['loss'].isfinite() and names['loss'].requires_grad


@pytest.mark.parametrize('name', CONFIGS)
def test_configs_pass_the_check(name, tmp_path):
    code = CONFIGS[name]
    base = next(base for pattern, base in BASES.items() if re.search(pattern, code))
    (tmp_path / 'snippet.py').write_text(f'_base_ = {base!r}\n{code}' if base else code, 'utf-8')
    cfg = Config.fromfile(tmp_path / 'snippet.py')
    cfg.setdefault('default_scope', 'mmdet')
    assert not [finding for finding in check_config(cfg) if finding.is_fault]
