"""Rules for the compatibility of `param_scheduler` and the length of the run."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from mmengine.config import Config
from mmengine.optim import OptimWrapper
from mmengine.registry import PARAM_SCHEDULERS

from .config_tree import (
    Entry,
    get_type_name,
    is_known_class,
    list_children,
    list_entries,
    resolve_class,
)
from .findings import Finding, make_error, make_warning
from .head_builder import summarize_error

_UNKNOWN_END = 10**6  # stands for an `end` that depends on the size of the dataset
_EPOCH_LENGTH = 1000
_PER_GROUP_OPTIONS = 'eta_max', 'min_value'  # a list has one value per parameter group


class _RunLength(NamedTuple):
    """The option of `train_cfg` that limits the run, and its value."""

    option: str
    value: int

    def __str__(self) -> str:
        return f'train_cfg.{self.option}={self.value}'

    def has_unit_of(self, scheduler: dict) -> bool:
        return scheduler.get('by_epoch', True) == (self.option == 'max_epochs')


def _get_run_length(cfg: Config) -> _RunLength | None:
    """None for a custom loop, which may count differently."""
    loop = cfg.get('train_cfg') or {}
    if get_type_name(loop) in ('', 'EpochBasedTrainLoop', 'IterBasedTrainLoop'):
        for option in 'max_iters', 'max_epochs':
            if isinstance(loop.get(option), int):
                return _RunLength(option, loop[option])
    return None


def _list_schedulers(cfg: Config) -> list[Entry]:
    """A dict without a type holds the schedulers of several optimizers."""
    value = cfg.get('param_scheduler')
    if isinstance(value, dict) and 'type' not in value:
        return list_children('param_scheduler', value)
    return list_entries('param_scheduler', value)


def _find_build_error(node: dict, length: _RunLength | None) -> str | None:
    """Build the scheduler as a Runner does, but for an optimizer of one parameter."""
    cls = resolve_class(node, PARAM_SCHEDULERS)
    if cls is None:
        return f'type={node.get("type")!r} is unregistered. Correct it, or add custom_imports.'
    has_group_values = any(isinstance(node.get(x), list | tuple) for x in _PER_GROUP_OPTIONS)
    if not is_known_class(cls) or has_group_values:
        return None
    end = _UNKNOWN_END
    if length and length.has_unit_of(node):
        end = length.value
        if 'end' not in node and node.get('begin', 0) >= end:
            return (
                f'begin={node.get("begin", 0)} must be less than end, which defaults to {length}. '
                'Reduce begin, or lengthen the run.'
            )
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1, momentum=0.9)
    optimizer.param_groups[0].setdefault(node.get('param_name', 'lr'), 0.1)
    defaults = dict(optimizer=OptimWrapper(optimizer), epoch_length=_EPOCH_LENGTH, end=end)
    try:
        PARAM_SCHEDULERS.build(node, default_args=defaults)
    except (AssertionError, TypeError, ValueError) as error:
        return f'{cls.__name__} cannot be built: {summarize_error(error)}. Correct its options.'
    return None


def _find_length_mismatch(node: dict, length: _RunLength, last_end: float) -> str | None:
    """Why a scheduler does not do what it describes. No scheduler is active after `last_end`."""
    if not is_known_class(resolve_class(node, PARAM_SCHEDULERS)):
        return None
    name = get_type_name(node)
    if not length.has_unit_of(node):
        is_per_epoch = node.get('by_epoch', True) and not node.get('convert_to_iter_based')
        if is_per_epoch and not name.startswith('ReduceOnPlateau'):
            return (
                f'{name} has by_epoch=True, so it never steps in a run of {length}. '
                'Set by_epoch=False, and count in iterations.'
            )
        return None
    begin = node.get('begin', 0)
    end = node.get('end', length.value)
    hint = 'Scale the schedule to the length of the run.'
    if begin >= length.value:
        return f'{name} has begin={begin}, so it never starts in a run of {length}. {hint}'
    if milestones := node.get('milestones'):
        if begin + min(milestones) >= min(end, length.value):
            return (
                f'{name} reaches none of milestones={milestones} with {end=} and {length}. {hint}'
            )
    elif name.startswith(('CosineAnnealing', 'Linear', 'OneCycle', 'Poly', 'QuadraticWarmup')):
        completion = min(node.get('end', math.inf), begin + (node.get('T_max') or math.inf))
        if length.value < completion < math.inf:
            return f'{name} runs until {completion}, but {length} stops before it completes. {hint}'
        if name.startswith(('CosineAnnealing', 'Poly')) and end == last_end < length.value:
            return f'{name} has {end=}, so the rest of {length} uses its final value. {hint}'
    return None


def check_param_schedulers(cfg: Config) -> Iterator[Finding]:
    """A scheduler that cannot be built is an error. One that does not fit the run only warns."""
    if not cfg.get('train_cfg'):
        return
    length = _get_run_length(cfg)
    schedulers = _list_schedulers(cfg)
    ends = [
        node.get('end', length.value)
        for _, node in schedulers
        if length and length.has_unit_of(node)
    ]
    for key, node in schedulers:
        if problem := _find_build_error(node, length):
            yield make_error(key, problem)
        elif length and (problem := _find_length_mismatch(node, length, max(ends, default=0))):
            yield make_warning(key, problem)
