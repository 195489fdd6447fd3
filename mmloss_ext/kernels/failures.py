"""Classifies the errors that Triton, its compilers and the CUDA driver raise."""

import re
import subprocess
import sysconfig
from pathlib import Path

# From Triton's driver module, and from torch for an allocation outside its caching allocator.
_OUT_OF_MEMORY = re.compile(r'(\[CUDA\]|CUDA( driver)? error): out of memory')


def _get_root_cause(error: Exception) -> Exception:
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error


def describe_error(error: Exception) -> str:
    """Format `error` as one line. Triton's messages quote the source first and the cause last."""
    error = _get_root_cause(error)
    return ': '.join([type(error).__name__, *str(error).strip().splitlines()[-1:]]).rstrip('.')


def is_out_of_memory(error: Exception) -> bool:
    """Whether the device ran out of memory, e.g. while the driver loaded a kernel."""
    return bool(_OUT_OF_MEMORY.search(str(_get_root_cause(error))))


def is_transient(error: Exception) -> bool:
    """Whether a retry may succeed: an I/O error, no host memory, or a compiler that was killed."""
    error = _get_root_cause(error)
    if isinstance(error, subprocess.CalledProcessError):
        return error.returncode < 0
    return isinstance(error, OSError | MemoryError)


def get_installation_hint(error: Exception) -> str | None:
    """Installation instructions, if `error` indicates a missing dependency."""
    if isinstance(error, ModuleNotFoundError):
        return f'Install {error.name}'
    error = _get_root_cause(error)
    libcuda_hint = (
        'If the NVIDIA driver provides only libcuda.so.1, create a symbolic link libcuda.so to it '
        'in the same directory, and run ldconfig'
    )
    if 'libcuda.so' in str(error):
        return libcuda_hint
    if 'C compiler' in str(error):
        return 'Install gcc or clang, or set CC'
    # Triton builds a C extension, and its error holds the command but not the compiler's output.
    if isinstance(error, subprocess.CalledProcessError) and '-shared' in error.cmd:
        if not Path(sysconfig.get_config_var('INCLUDEPY') or '', 'Python.h').is_file():
            return 'Triton needs Python.h: install the Python headers (the python3-dev package)'
        return libcuda_hint if '-lcuda' in error.cmd else None
    return None
