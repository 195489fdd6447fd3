"""`set_step` determines the progress of a schedule whose bounds are fractions of training."""

from mmloss_ext import Schedule, set_step
from mmloss_ext.core.schedules import ProgressTracker, TrainingProgress


def test_fractional_schedule_requires_total():
    set_step(1)
    assert Schedule(0, 1).progress() is None
    set_step(1, 4)
    assert Schedule(0, 1).progress() == 0.25


def test_total_is_kept_until_replaced():
    set_step(0, 4)
    set_step(3)
    assert Schedule(0, 1).progress() == 0.75
    set_step(3, 6)
    assert Schedule(0, 1).progress() == 0.5


def test_set_step_overrides_trainer_until_trainer_advances(monkeypatch):
    monkeypatch.setattr(ProgressTracker, 'get_trainer_progress', lambda: TrainingProgress(1, 10))
    set_step(3, 4)
    assert Schedule(0, 1).progress() == 0.75
    monkeypatch.setattr(ProgressTracker, 'get_trainer_progress', lambda: TrainingProgress(2, 10))
    assert Schedule(0, 1).progress() == 0.2
