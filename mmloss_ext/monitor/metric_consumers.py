"""The stock hooks that act on a validation metric: `save_best`, early stopping and schedulers."""

import math
from typing import TYPE_CHECKING

from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook

if TYPE_CHECKING:
    from logging import Logger

    from mmengine.runner import Runner


def is_loss_key(key: str) -> bool:
    """Whether the metric `key` names the validation loss or one of its terms."""
    return key.startswith('val_') and 'loss' in key


def list_monitored_keys(hook: Hook, runner: 'Runner') -> list[str]:
    """The metrics that a CheckpointHook, an EarlyStoppingHook or a ParamSchedulerHook reads."""
    if isinstance(hook, CheckpointHook):
        return hook.key_indicators if hook.save_best else []
    if isinstance(hook, EarlyStoppingHook):
        return [hook.monitor]
    schedulers = runner.param_schedulers or []
    if isinstance(schedulers, dict):  # one list for each optimizer
        schedulers = [scheduler for group in schedulers.values() for scheduler in group]
    return [scheduler.monitor for scheduler in schedulers if hasattr(scheduler, 'monitor')]


def minimize_loss_keys(hook: Hook, logger: 'Logger') -> None:
    """Correct a loss's rule 'greater', which mmengine infers from the 'iou' in 'val_loss_iou'."""
    corrected_keys = []
    if isinstance(hook, CheckpointHook) and hook.save_best:
        for index, key in enumerate(hook.key_indicators):
            if is_loss_key(key) and hook.rules[index] == 'greater':
                hook.rules[index] = 'less'
                hook.is_better_than[key] = hook.rule_map['less']
                corrected_keys.append(key)
    if isinstance(hook, EarlyStoppingHook) and is_loss_key(hook.monitor) and hook.rule == 'greater':
        hook.rule = 'less'
        hook.best_score = math.inf
        corrected_keys.append(hook.monitor)
    for key in corrected_keys:
        logger.warning(f"{type(hook).__name__} uses rule='less' for the loss {key}, not 'greater'.")
