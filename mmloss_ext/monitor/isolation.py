"""Keeps the errors and collectives of monitoring out of the training."""

import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

import torch

if TYPE_CHECKING:
    from logging import Logger


def describe_error(error: Exception) -> str:
    """The type, the message and the location of a raised `error`."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f'{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})'


class FailureLog:
    """Logs one warning for each task of a hook that fails, however often it fails."""

    def __init__(self, hook_name: str) -> None:
        self._hook_name = hook_name
        self._failed_tasks: set[str] = set()

    def warn_once(self, logger: 'Logger', task: str, cause: str) -> None:
        if task not in self._failed_tasks:
            self._failed_tasks.add(task)
            logger.warning(
                f'{self._hook_name} could not {task}. Training continues, and further failures '
                f'are not logged. Cause: {cause}'
            )

    @contextmanager
    def catch_errors(self, logger: 'Logger', task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warn_once(logger, task, describe_error(error))


def disable_collectives() -> AbstractContextManager:
    """A context manager in which heads and losses compute as they do in a single process.

    Many all-reduce a normalizer in each call, and would block forever if another rank has failed.
    """
    return mock.patch.multiple(
        torch.distributed,
        create=True,  # a build without distributed support lacks these functions
        is_initialized=lambda: False,
        get_world_size=lambda group=None: 1,
        all_reduce=lambda *args, **kwargs: None,  # EQLV2Loss calls it unconditionally
    )
