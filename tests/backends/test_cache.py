"""A corrupt or inaccessible kernel cache causes a recompilation, never an error."""

import logging
import os
import pathlib
import stat
import sys

import pytest
import torch

from mmloss_ext import ops
from mmloss_ext.kernels import module_loader

numba = pytest.importorskip('numba')
from numba.core import event  # noqa: E402

from mmloss_ext.kernels.cpu import disk_cache  # noqa: E402


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv('MMLOSS_BACKEND', 'numba')
    monkeypatch.setenv('MMLOSS_CACHE_DIR', str(tmp_path / 'cache'))
    return tmp_path / 'cache'


def is_compiled_on_cold_start():
    """Run a formula with empty in-memory caches, and return whether Numba compiled it."""
    module_loader.import_template.cache_clear()
    ops.formula._get_traced_formula.cache_clear()
    names = [name for name in sys.modules if name.startswith('mmloss_cpu_')]
    generated_modules = {name: sys.modules.pop(name) for name in names}
    try:
        with event.install_recorder('numba:compile') as recorder:
            assert ops.sum_formula(lambda x: 3 * x, torch.arange(4.0)) == 18
    finally:
        sys.modules.update(generated_modules)
    return bool(recorder.buffer)


def _flip_bit(data):
    return data[:500] + bytes([data[500] ^ 1]) + data[501:]


def test_corrupt_entry_is_recompiled(cache_directory):
    assert is_compiled_on_cold_start() and not is_compiled_on_cold_start()
    for corrupt in lambda data: b'', lambda data: data[: len(data) // 2], _flip_bit:
        for path in cache_directory.iterdir():
            path.write_bytes(corrupt(path.read_bytes()))
        assert is_compiled_on_cold_start() and not is_compiled_on_cold_start()


def test_cache_is_world_readable_and_works_read_only(cache_directory, monkeypatch):
    previous_umask = os.umask(0o022)
    try:
        is_compiled_on_cold_start()
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache_directory.iterdir()} == {0o644}

    def raise_permission_error(*_, **__):  # file permissions do not apply to root
        raise PermissionError(13, 'Permission denied')

    for method in 'write_bytes', 'mkdir', 'replace':
        monkeypatch.setattr(pathlib.Path, method, raise_permission_error)
    assert not is_compiled_on_cold_start()
    monkeypatch.setattr(pathlib.Path, 'read_bytes', raise_permission_error)
    assert is_compiled_on_cold_start()


def test_unwritable_directory_is_logged_once(cache_directory, monkeypatch, caplog):
    cache_directory.write_text('a file at the directory path')
    monkeypatch.delenv('MMLOSS_CACHE_DIR')
    monkeypatch.setenv('TORCH_HOME', str(cache_directory))
    disk_cache._report_unwritable.cache_clear()
    with caplog.at_level(logging.INFO, 'mmloss_ext'):
        assert is_compiled_on_cold_start() and is_compiled_on_cold_start()
    assert sum('MMLOSS_CACHE_DIR' in message for message in caplog.messages) == 1
