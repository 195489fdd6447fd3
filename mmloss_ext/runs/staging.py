"""Atomic writes: a file is written in a staging directory, and renamed when it is complete."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = '.mmloss-staging-'


@contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """Yield a subdirectory, which is deleted if the block succeeds.

    After an exception it remains, as after a kill, because a journal may refer to it.
    """
    directory.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=directory))
    yield staging
    shutil.rmtree(staging)


def flush_staged_files(staging: Path) -> dict[Path, Path]:
    """Flush the files of `staging` to the disk, and return the destination of each."""
    paths = [path for path in sorted(staging.rglob('*')) if path.is_file()]
    for path in paths:
        with path.open('r+b') as file, suppress(OSError):  # some file systems have no fsync
            os.fsync(file.fileno())
    return {path: staging.parent / path.relative_to(staging) for path in paths}


def write_atomically(path: Path, content: bytes) -> None:
    with create_staging_directory(path.parent) as staging:
        (staging / path.name).write_bytes(content)
        flush_staged_files(staging)
        (staging / path.name).replace(path)


def remove_staging_directories(directory: Path) -> None:
    for staging in directory.glob(f'{_PREFIX}*'):
        shutil.rmtree(staging, ignore_errors=True)
