import time
from itertools import count
from types import SimpleNamespace

import pytest
from mmengine.runner import Runner

# A run's name includes its start time, and selects its logger and MessageHub in the process.
SECONDS = count(1_000_000_000)


@pytest.fixture
def fast_runner(tmp_path, monkeypatch):
    """Runs the test in an empty directory, without the fixed costs of a Runner's start."""
    monkeypatch.chdir(tmp_path)
    # Logging the environment would dominate such a short run.
    monkeypatch.setattr(Runner, '_log_env', lambda *_: None)
    # So would yapf, which formats the config each time it is dumped.
    monkeypatch.setattr('yapf.yapflib.yapf_api.FormatCode', lambda text, **_: (text, False))
    # Log directories are named by the second, and these runs take less than one.
    mock_time = SimpleNamespace(**vars(time) | {'time': SECONDS.__next__})
    monkeypatch.setattr('mmengine.runner.runner.time', mock_time)
    # mmengine starts git for each checkpoint, and collects garbage for each dataset.
    for module in 'runner.runner', 'hooks.runtime_info_hook':
        monkeypatch.setattr(f'mmengine.{module}.get_git_hash', lambda: '')
    monkeypatch.setattr('os.fsync', lambda _: None)  # it matters only if the machine fails
    monkeypatch.setattr('mmengine.dataset.base_dataset.gc', SimpleNamespace(collect=lambda: 0))
