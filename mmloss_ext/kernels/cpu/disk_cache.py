"""Caches compiled kernels on disk. Any I/O error or corruption only causes a recompilation.

Numba's cache raises on a corrupt entry or an unwritable directory, and its index can confuse two
entries that are written concurrently. Here each entry is one file that starts with its checksum.
"""

import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

import llvmlite
import numba
import torch
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.codegen import Codegen
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from ..module_loader import hash_backend_source


def get_cache_directory() -> Path:
    default = Path(torch.hub.get_dir()).parent / 'mmloss_ext'
    return Path(os.environ.get('MMLOSS_CACHE_DIR') or default)


def _compute_checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@cache
def _report_unwritable(directory: Path, cause: str) -> None:
    logging.getLogger('mmloss_ext').info(
        f'mmloss_ext cannot write its kernel cache to {directory} ({cause}), so the next run '
        'recompiles the kernels. Set MMLOSS_CACHE_DIR to a writable directory.'
    )


class DiskCache(NullCache):
    """The key includes the source of the backend and, through the module name, generated code."""

    def __init__(self, function: Callable) -> None:
        self._name = f'{function.__module__}.{function.__name__}'
        self._source_hash = hash_backend_source('cpu')

    def _get_path(self, signature: tuple, codegen: Codegen) -> Path:
        versions = sys.version_info[:2], numba.__version__, llvmlite.__version__
        key = repr((versions, self._source_hash, signature, codegen.magic_tuple()))  # CPU features
        digest = _compute_checksum(key.encode()).hex()[:20]
        return get_cache_directory() / f'{self._name}.{digest}.nbc'

    def load_overload(self, signature: tuple, context: BaseContext) -> CompileResult | None:
        context.refresh()
        try:
            stored = self._get_path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        checksum, payload = stored[:32], stored[32:]
        if checksum != _compute_checksum(payload):
            return None
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: tuple, compiled: CompileResult) -> None:
        path = self._get_path(signature, compiled.codegen)
        payload = dumps(compiled._reduce())
        temporary_path = path.with_suffix(f'.{uuid4().hex}')  # ranks write concurrently
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(_compute_checksum(payload) + payload)
            temporary_path.replace(path)
        except OSError as error:
            _report_unwritable(path.parent, error.strerror)
            with suppress(OSError):
                temporary_path.unlink()
