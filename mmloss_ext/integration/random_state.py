"""Keeps checks and monitoring from changing the random numbers of a run."""

import random
from contextlib import ExitStack

import numpy as np
import torch


def fork_random_state() -> ExitStack:
    """A context manager that restores the generators of Python, NumPy and torch on exit."""
    stack = ExitStack()
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    stack.enter_context(torch.random.fork_rng(devices))
    return stack
