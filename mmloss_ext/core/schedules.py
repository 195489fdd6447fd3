"""Option values that depend on the training step."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Literal, NamedTuple, cast

import torch

from ..kernels.constants import is_capturing
from ..ops.primitive import Floats, Primitive, Tensors, TensorSpec, is_tracing
from .checks import check_choice, check_count, check_number


class TrainingProgress(NamedTuple):
    step: int | None = None  # zero-based
    total: int | None = None


class ProgressTracker:
    """The training progress from `set_step` or from the trainer, whichever was updated last."""

    get_trainer_progress: Callable[[], TrainingProgress] = TrainingProgress
    explicit = TrainingProgress()  # the arguments of `set_step`
    trainer_snapshot = TrainingProgress()  # the trainer's progress at the last `set_step`

    @classmethod
    def get_progress(cls) -> TrainingProgress:
        progress = cls.get_trainer_progress()
        return cls.explicit if progress in (cls.trainer_snapshot, TrainingProgress()) else progress


def set_step(step: int, total: int | None = None) -> None:
    """Set the training step of all schedules. An mmengine Runner does this automatically.

    Args:
        step: The zero-based index of the next step.
        total: The number of training steps. Only a schedule whose `begin` or `end` is a fraction
            requires it. If None, the previous value is kept.
    """
    check_count('step', step)
    if total is not None:
        check_count('total', total, 1)
    ProgressTracker.explicit = TrainingProgress(step, total or ProgressTracker.explicit.total)
    ProgressTracker.trainer_snapshot = ProgressTracker.get_trainer_progress()


@dataclass(frozen=True)
class Schedule:
    """A number that equals `first` until `begin`, and `last` from `end` on.

    Args:
        begin: A step index if it is an int, and a fraction of training if it is a float.
        end: The same units as `begin`. The default is the end of training.
        shape: 'linear' or 'cosine' interpolation. 'step' switches at `begin`, and takes no `end`.
    """

    first: float
    last: float
    begin: float = 0
    end: float = 1.0
    shape: Literal['linear', 'cosine', 'step'] = 'linear'

    def __post_init__(self) -> None:
        check_choice('shape', self.shape, ('linear', 'cosine', 'step'))
        for name, bound in ('begin', self.begin), ('end', self.end):
            check_number(name, bound)
            if isinstance(bound, float) and bound > 1:
                raise ValueError(f'{name}={bound} must be a fraction <= 1, or an int for a step.')
        has_default_end = isinstance(self.end, float) and self.end == 1
        if self.shape == 'step' and not (has_default_end and self.begin):
            raise ValueError(f"shape='step' requires begin > 0 and the default end, got {self}.")
        is_mixed = self.begin and isinstance(self.begin, float) != isinstance(self.end, float)
        if not has_default_end and (is_mixed or self.begin > self.end):
            raise ValueError(f'{self} needs begin <= end, both steps (int) or fractions (float).')

    def progress(self) -> float | None:
        """Return 0 at `first` to 1 at `last`, or None if the step or a required total is unset."""
        step, total = ProgressTracker.get_progress()
        bounds = self.begin, self.begin if self.shape == 'step' else self.end
        if step is None or (not total and any(x and isinstance(x, float) for x in bounds)):
            return None
        begin, end = (x * (total or 0) if isinstance(x, float) else x for x in bounds)
        if not begin <= step < end:
            return float(step >= begin)
        fraction = (step - begin) / (end - begin)
        return (1 - math.cos(math.pi * fraction)) / 2 if self.shape == 'cosine' else fraction


@dataclass
class _ScheduledValue(Primitive, name='scheduled_value'):
    """The only operator that reads global state: the training step."""

    fields: tuple  # of a `Schedule`
    option: str
    is_training: bool
    is_count: bool

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        value = read_schedule(Schedule(*self.fields), self.option, self.is_training, self.is_count)
        return [torch.tensor(value, dtype=self.describe_outputs(tensors)[0].dtype, device='cpu')]

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        return [TensorSpec((), torch.int64 if self.is_count else torch.float64)]


def read_schedule(schedule: Schedule, option: str, is_training: bool, is_count: bool) -> float:
    """Return the value at the current step. In evaluation without a step, return `schedule.last`.

    During tracing the result is a 0-d CPU tensor. `option` names the schedule in error messages.
    """
    if is_tracing():
        return cast(float, _ScheduledValue(astuple(schedule), option, is_training, is_count)()[0])
    progress = schedule.progress()
    if progress is None and is_training:
        raise ValueError(
            f'{option} needs the training step, but it is unset and no Runner is training. '
            'Call mmloss_ext.set_step(step, total) before each step.'
        )
    value = schedule.last
    if progress is not None and progress < 1:
        if is_capturing():
            raise RuntimeError(
                f'{option} still changes with the training step, and a CUDA graph would freeze '
                f'it. Capture the graph after {schedule} has ended.'
            )
        value = interpolate_linearly(schedule.first, schedule.last, progress)
    return round(value) if is_count else float(value)


def interpolate_linearly(first: float, last: float, progress: float) -> float:
    return last if progress == 1 else first + (last - first) * progress
