"""Keeps the checks from affecting the run that follows them."""

import copy
import io
import logging
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from unittest.mock import patch

import cv2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.registry import DefaultScope

from ..integration.random_state import fork_random_state
from ..integration.scopes import get_scope
from .dry_run import isolate_message_hub
from .head_builder import use_scope


def _disable_logging(level: int) -> None:
    """`logging` clears the level caches of its own loggers, which exclude mmengine's."""
    logging.disable(level)
    for logger in MMLogger._instance_dict.values():
        logger.setLevel(logger.level)


@contextmanager
def suppress_side_effects() -> Iterator[None]:
    """Log nothing, and restore the random generators and mmengine's global instances."""
    with fork_random_state(), isolate_message_hub(), ExitStack() as stack:
        for cls in DefaultScope, MMLogger:
            stack.enter_context(patch.object(cls, '_instance_dict', copy.copy(cls._instance_dict)))
        stack.callback(_disable_logging, logging.root.manager.disable)
        _disable_logging(logging.CRITICAL)
        yield


@contextmanager
def isolate_data_loading(cfg: Config) -> Iterator[None]:
    """Also use the config's scope and fixed seeds, and discard what pycocotools prints."""
    with suppress_side_effects(), ExitStack() as stack:
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        # A thread pool that OpenCV starts here can deadlock the forked data loader workers.
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        cv2.setNumThreads(0)
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(use_scope(get_scope(cfg)))
        yield
