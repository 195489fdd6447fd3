"""Gives the schedules a Runner's iteration, which its MessageHub also restores on a resume."""

from mmengine.logging import MessageHub

from ..core.schedules import ProgressTracker, TrainingProgress


def _get_runner_progress() -> TrainingProgress:
    hub = MessageHub.get_current_instance()  # each Runner has its own
    return TrainingProgress(hub.get_info('iter'), hub.get_info('max_iters'))


ProgressTracker.get_trainer_progress = _get_runner_progress
