"""Imports generated kernel source from memory."""

import hashlib
import linecache
import sys
import threading
from functools import cache
from pathlib import Path
from types import ModuleType

_KERNELS_DIRECTORY = Path(__file__).parent

# `functools.cache` lets concurrent callers all compute, and a module must be executed only once.
_IMPORT_LOCK = threading.RLock()


@cache
def hash_backend_source(backend: str) -> str:
    """A digest of all source files of `backend`, for the keys of caches of compiled code."""
    paths = sorted((_KERNELS_DIRECTORY / backend).glob('*.py'))
    return hashlib.sha256(b''.join(path.read_bytes() for path in paths)).hexdigest()


@cache
def import_template(backend: str, template: str, generated_source: str) -> ModuleType:
    """Import the module `backend/template.py` with `generated_source` appended.

    The module's name holds a digest of all code that it may call, so the name is a cache key.
    """
    path = _KERNELS_DIRECTORY / backend / f'{template}.py'
    source = path.read_text('utf-8') + '\n\n' + generated_source
    digest = hashlib.sha256((hash_backend_source(backend) + source).encode()).hexdigest()[:20]
    name = f'mmloss_{backend}_{template}_{digest}'
    with _IMPORT_LOCK:
        return sys.modules.get(name) or _import_source(name, source, path.parent)


def _import_source(name: str, source: str, directory: Path) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    file = module.__file__ = str(directory / f'{name}.py')
    # Triton and tracebacks read the source from here. An entry without an mtime is never evicted.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    try:
        exec(compile(source, file, 'exec'), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def format_function(decorator: str, signature: str, body: list[str]) -> str:
    return '\n    '.join([f'@{decorator}\ndef {signature}:', *body]) + '\n\n\n'
