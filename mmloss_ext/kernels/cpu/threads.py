"""Runs kernels on as many threads as torch uses.

Kernels release the GIL, so Python threads suffice. Numba's threading layers would either abort in a
forked data loader (OpenMP) or need another package (TBB).
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import TypeVar

import torch

Result = TypeVar('Result')

_ELEMENTS_PER_THREAD = 1 << 17  # less work takes no longer than waking a thread


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix='mmloss_ext')


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)  # a child inherits no threads


def run_in_parallel(
    task: Callable[..., Result], task_count: int, element_count: int, *arguments: object
) -> list[Result]:
    """Call `task(start, stop, *arguments)` on ranges that partition `range(task_count)`.

    `element_count` is the total amount of work, which limits the number of threads.
    """
    thread_count = min(element_count // _ELEMENTS_PER_THREAD, task_count)
    if thread_count <= 1 or (thread_count := min(thread_count, torch.get_num_threads())) <= 1:
        return [task(0, task_count, *arguments)]
    ranges = list(pairwise(task_count * k // thread_count for k in range(thread_count + 1)))
    futures = [_get_thread_pool().submit(task, *bounds, *arguments) for bounds in ranges[1:]]
    try:
        local_result = task(*ranges[0], *arguments)
    finally:
        other_results = [future.result() for future in futures]  # no task may outlive its buffers
    return [local_result, *other_results]
