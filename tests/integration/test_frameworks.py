"""Acceleration under a project's own scope, and in the model wrappers of mmengine."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from mmdet.models import RetinaNet
from mmengine._strategy.colossalai import ColossalAIModelWrapper
from mmengine._strategy.deepspeed import MMDeepSpeedEngineWrapper
from mmengine.config import Config
from mmengine.registry import HOOKS, MODELS, DefaultScope, Registry

from mmloss_ext import accelerate
from mmloss_ext.hooks import FusedLossHook
from mmloss_ext.integration.scopes import get_framework, get_scope
from tests.backends.pixel_reference import create_pixel_inputs
from tests.seg.helpers import build_head, make_data_samples, sum_losses
from tools import write_replacement_table


@pytest.fixture
def project_scope(monkeypatch):
    """A project with child registries of mmengine's, as mmyolo, mmrotate and Open-CD have."""
    scope = 'project'
    monkeypatch.setitem(sys.modules, f'{scope}.registry', ModuleType('registry'))
    models = Registry('model', parent=MODELS, scope=scope)
    models.register_module(module=type('ProjectDetector', (RetinaNet,), {}))
    Registry('hook', parent=HOOKS, scope=scope)
    yield scope
    del MODELS.children[scope], HOOKS.children[scope]


@pytest.mark.parametrize(
    ('model', 'expected'),
    [
        (dict(type='ProjectDetector'), 'mmdet'),
        (dict(type='mmseg.EncoderDecoder'), 'mmseg'),
        (dict(type='EncoderDecoder', _scope_='mmseg'), 'mmseg'),
        (dict(type=RetinaNet), 'mmdet'),
        (dict(type=torch.nn.Linear), None),
        (dict(type='Unknown'), None),
    ],
)
def test_finds_framework_under_project_scope(model, expected, project_scope):
    cfg = Config(dict(default_scope=project_scope, model=model))
    assert (get_scope(cfg), get_framework(cfg)) == (project_scope, expected)


@pytest.mark.parametrize('name', ['FusedLossHook', 'MiningHook', 'ValidationLossHook'])
def test_hook_name_resolves_under_project_scope(name, project_scope):
    with DefaultScope.overwrite_default_scope(project_scope):
        assert type(HOOKS.build(dict(type=name))).__name__ == name


@pytest.mark.parametrize(
    'wrap_model',
    [
        lambda model: MMDeepSpeedEngineWrapper(model=torch.nn.ModuleDict({'module': model})),
        lambda model: ColossalAIModelWrapper(model_wrapper=None, model=model),
    ],
    ids=['deepspeed', 'colossalai'],
)
def test_hook_accelerates_wrapped_model(wrap_model):
    head = build_head('CrossEntropyLoss')
    FusedLossHook().before_train(SimpleNamespace(model=wrap_model(head)))
    assert head.is_fused


def test_gradient_penalty_error_names_the_switch():
    logits, labels = create_pixel_inputs(0, classes=3)
    head = accelerate(build_head('CrossEntropyLoss'))
    loss = sum_losses(head.loss_by_feat(logits.requires_grad_(), make_data_samples(labels)))
    with pytest.raises(RuntimeError, match=r'default_hooks\.fused_loss\.enabled=False'):
        (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
        gradient.square().sum().backward()


def test_manual_lists_current_specifications():
    page = write_replacement_table.PAGE.read_text('utf-8')
    assert write_replacement_table.HEADER in page
    assert write_replacement_table.render_page() == page, 'Run tools/write_replacement_table.py.'
