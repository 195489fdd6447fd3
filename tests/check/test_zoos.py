"""The check stops no config of the frameworks' model zoos."""

import copy
import re
from itertools import islice

import pytest

from mmloss_ext.check import check_config, step, synthetic
from mmloss_ext.check.config_tree import get_type_name, is_component_key, walk_config
from mmloss_ext.check.head_builder import use_scope
from mmloss_ext.check.param_schedulers import check_param_schedulers
from mmloss_ext.runs.launch import add_default_hooks
from tests import zoo
from tests.det.helpers import shrink_config_in_place


def list_features(cfg):
    """The types of the losses and samplers, and of the transforms that load annotations."""
    nodes = [node for key, node in walk_config('', cfg.model) if is_component_key(key)]
    for _, node in walk_config('', cfg.get('train_dataloader')):
        if re.match('Load|Generate', get_type_name(node)):
            nodes.append(node)
    return {get_type_name(node) for node in nodes}


def select_configs(configs):
    """Return a subset of the names that has every feature, preferring small models."""
    selected_names = []
    covered_features = set()
    for name in sorted(configs, key=lambda x: (not re.search('r18|r50|tiny|nano', x), len(x))):
        if new_features := list_features(configs[name]) - covered_features:
            covered_features |= new_features
            selected_names.append(name)
    return selected_names


def iter_stub_configs(node):
    """Skip the candidates with a real backbone, which take most of the time."""
    for model, size in islice(synthetic.iter_model_configs(node), 1):
        if model.get('backbone', {}).get('type') is synthetic.StubBackbone:
            yield model, size


def list_findings(cfg):
    cfg = copy.deepcopy(cfg)
    add_default_hooks(cfg)
    num_classes = [
        (x, x['num_classes']) for _, x in walk_config('', cfg.model) if 'num_classes' in x
    ]
    # The heads of a segmentor are small, and transformers have fixed widths.
    has_free_widths = 'decode_head' not in cfg.model and 'decoder' not in cfg.model
    shrink_config_in_place({**cfg.model, 'backbone': None}, widths=has_free_widths)
    for node, count in num_classes:  # per-class weights depend on it
        node['num_classes'] = count
    return check_config(cfg)


@pytest.mark.sweep
@pytest.mark.parametrize('framework', ['mmseg', 'mmdet'])
def test_finds_no_error_in_zoo(framework, monkeypatch):
    monkeypatch.setattr(step, 'iter_model_configs', iter_stub_configs)
    configs = zoo.load_zoo_configs(framework)
    findings = {name: list_findings(configs[name]) for name in select_configs(configs)}
    assert len(findings) > 5
    assert [(name, x) for name in findings for x in findings[name] if x.is_fault] == []
    assert sum(map(bool, findings.values())) < len(findings) / 2


@pytest.mark.sweep
@pytest.mark.parametrize('framework', ['mmseg', 'mmdet'])
def test_builds_every_scheduler_of_zoo(framework):
    for name, cfg in zoo.load_zoo_configs(framework).items():
        with use_scope(framework):
            assert not any(finding.is_fault for finding in check_param_schedulers(cfg)), name
