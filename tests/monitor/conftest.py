import pytest
from mmengine.config import Config
from mmengine.runner import Runner

from tests.monitor.tiny_configs import write_tiny_data


@pytest.fixture(scope='session')
def tiny_data(tmp_path_factory):
    root = tmp_path_factory.mktemp('tiny')
    write_tiny_data(root)
    return root


@pytest.fixture
def tiny_workspace(tiny_data, tmp_path, monkeypatch, torch_backend):
    """Changes to a directory with `data`, and skips the Runner's slow formatting of its config."""
    (tmp_path / 'data').symlink_to(tiny_data)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Config, 'pretty_text', '')
    monkeypatch.setattr(Runner, '_log_env', lambda *_: None)
