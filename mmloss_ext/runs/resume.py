"""Verifies that a resumed run continues the same experiment, by the settings in its checkpoint."""

import bisect
import copy
import math
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress

from mmengine.config import Config
from mmengine.hooks import EMAHook
from mmengine.optim import _ParamScheduler
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from .run_config import (
    RECORD_HOOK,
    Differences,
    Settings,
    diff_settings,
    extract_values,
    format_differences,
)

META_KEY = 'mmloss_run'
# Version 2 adds 'labels', 'sampler' and 'superseded' to the 'settings' of version 1.
FORMAT_VERSION = 2

_RUN_LENGTH_KEY = re.compile(r'train_cfg\.max_(iters|epochs)')
_SCHEDULE_KEY = re.compile(
    r'param_scheduler\b.*\.(begin|end|T_max|milestones|total_steps)$'
    r'|custom_hooks\..*\.(switch_epoch|num_last_epochs)$'
)
# These affect monitoring or the method of computation, but not the trained weights.
_IGNORED_KEY = re.compile(
    r'val_|train_cfg\.(val_|dynamic_intervals)|model\.test_cfg|.*\.with_cp$|model_wrapper_cfg'
    r'|compile|activation_checkpointing|default_hooks\.(fused_loss|timer|logger|checkpoint'
    r'|visualization|mining)|mmloss_hooks|custom_hooks$'
)
# mmengine restores these from the checkpoint, regardless of the config.
_RESTORED_KEY = re.compile(
    r'optim_wrapper\.(optimizer|paramwise)|param_sch|auto_scale_lr|randomness'
)
# These take effect before the first checkpoint, so a resumed run may omit them.
_STARTUP_KEYS = 'load_from', 'auto_scale_lr.enable'


def store_record(meta: dict, **fields: object) -> None:
    meta[META_KEY] = {'format_version': FORMAT_VERSION, **fields}


def load_record(meta: dict) -> dict:
    """Return the fields of `store_record`. A checkpoint of a stock script has none."""
    record = meta.get(META_KEY) or {}
    if record and record['format_version'] not in range(1, FORMAT_VERSION + 1):
        raise SystemExit(
            f'The checkpoint has format_version={record["format_version"]}, expected at most '
            f'{FORMAT_VERSION}. It is from a later release: upgrade mmloss_ext.'
        )
    return record


def _load_settings(meta: dict) -> Settings | None:
    """Read the stored settings, or else derive them from the checkpoint's config text."""
    if record := load_record(meta):
        return record['settings']
    config: dict[str, object] = {}
    with suppress(Exception):  # a config is a program, and may raise anything
        exec(meta['cfg'], {'inf': math.inf, 'nan': math.nan}, config)  # mmengine writes them bare
        if config.get('resume'):  # `load_from` then no longer names the initial weights
            config.pop('load_from', None)
        return extract_values(config)
    return None


def reconcile_settings(
    meta: dict, settings: Settings, seed: int | None
) -> tuple[Settings, Differences]:
    """Return the settings of a resumed run, and their differences from the checkpoint's."""
    stored = _load_settings(meta)
    if stored is None:
        warnings.warn("Settings not compared: the checkpoint's cfg is unreadable.", stacklevel=2)
        return settings, {}
    # Released checkpoints of `compare` list its hook among their settings.
    stored = {key: value for key, value in stored.items() if value != repr(RECORD_HOOK)}
    omitted = tuple(key for key in _STARTUP_KEYS if settings.get(key, 'None') in ('None', 'False'))
    settings = settings | {key: value for key, value in stored.items() if key.startswith(omitted)}
    changes = diff_settings(stored, settings)
    for key in omitted if 'load_from' in stored else (*omitted, 'load_from'):
        changes.pop(key, None)
    if seed is not None and meta.get('seed') not in (None, seed):
        changes['randomness.seed'] = str(meta['seed']), str(seed)
    return settings, {key: pair for key, pair in changes.items() if not _IGNORED_KEY.match(key)}


def has_length_change(changes: Differences) -> bool:
    return any(map(_RUN_LENGTH_KEY.match, changes))


def omit_schedule_scaling(runner: Runner, changes: Differences) -> Differences:
    """For a checkpoint of a stock script or an earlier release, which scale no schedule.

    A value that it has as written in the config file is no change by the user.
    """
    keys = list(filter(_SCHEDULE_KEY.match, changes))
    if not keys or has_length_change(changes) or not runner.cfg.filename:
        return changes
    written = extract_values(Config.fromfile(runner.cfg.filename).to_dict())
    scaled_keys = [key for key in keys if changes[key][0] == written.get(key)]
    if scaled_keys:
        runner.logger.warning("The checkpoint's own param_scheduler continues, without scaling.")
    return {key: pair for key, pair in changes.items() if key not in scaled_keys}


def require_same_experiment(checkpoint: str, changes: Differences, allow_changes: bool) -> None:
    rejected = {
        key: pair
        for key, pair in changes.items()
        if not _RUN_LENGTH_KEY.match(key)
        and not (has_length_change(changes) and _SCHEDULE_KEY.match(key))
        and (not allow_changes or _RESTORED_KEY.match(key))
    }
    if not rejected:
        return
    hint = 'To resume with these changes, add --allow-changes.'
    if any(map(_RESTORED_KEY.match, rejected)):
        hint = f'To load only its weights, use --cfg-options load_from={checkpoint}.'
    raise SystemExit(
        f'Cannot resume {checkpoint}, which has different settings:{format_differences(rejected)}\n'
        f'Revert the change, or start a new run without --resume. {hint}'
    )


def _list_schedulers(runner: Runner) -> list[_ParamScheduler]:
    schedulers = runner.param_schedulers or []
    if isinstance(schedulers, dict):
        return [scheduler for group in schedulers.values() for scheduler in group]
    return schedulers


def has_metric_scheduler(runner: Runner) -> bool:
    """Whether a scheduler depends on validation metrics, so that it cannot be replayed."""
    return any(getattr(scheduler, 'need_val_args', False) for scheduler in _list_schedulers(runner))


def require_training_state(
    runner: Runner, path: str, checkpoint: dict, allow_changes: bool
) -> None:
    """mmengine restarts whatever a checkpoint lacks, such as the optimizer of a `best_*.pth`."""
    hint = f'To load only its weights, use --cfg-options load_from={path}.'
    if 'iter' not in checkpoint.get('meta', {}) or 'message_hub' not in checkpoint:
        raise SystemExit(
            f"Cannot resume {path}: it has weights but no meta['iter'] or no 'message_hub'. {hint}"
        )
    is_required = {
        'optimizer': not os.path.isdir(path),  # a directory has separate files for it
        'param_schedulers': has_metric_scheduler(runner),
        'ema_state_dict': any(isinstance(hook, EMAHook) for hook in runner.hooks),
    }
    missing = [key for key in is_required if is_required[key] and key not in checkpoint]
    if missing and not allow_changes:
        raise SystemExit(
            f'Cannot resume {path}: it has no {missing}, so that state would restart. Resume a '
            'periodic checkpoint that was saved with save_optimizer=True and '
            'save_param_scheduler=True, or add --allow-changes to continue at its step without '
            f'that state, or start a new run without --resume. {hint}'
        )
    if missing:
        runner.logger.warning(f'{path} has no {missing}, so that state restarts.')


def is_validation_pending(runner: Runner, checkpoint: dict) -> bool:
    """Whether the checkpoint precedes a validation at its step, which mmengine would skip."""
    loop, meta = runner.train_loop, checkpoint['meta']
    if isinstance(loop, IterBasedTrainLoop):
        step, last_step = meta['iter'], loop.max_iters
    elif isinstance(loop, EpochBasedTrainLoop):
        step, last_step = meta['epoch'], loop.max_epochs
        if meta['iter'] != step * len(loop.dataloader):  # saved within an epoch
            return False
    else:
        return False
    stage = checkpoint['message_hub']['runtime_info'].get('loop_stage')
    if runner.val_loop is None or stage != 'train' or step < loop.val_begin:
        return False
    interval = loop.dynamic_intervals[bisect.bisect(loop.dynamic_milestones, step + 1) - 1]
    return step % interval == 0 or step == last_step


def prepare_scheduler_replay(runner: Runner) -> Callable[[], None]:
    """Call this before the checkpoint's schedulers are loaded, and its result afterwards.

    The checkpoint may have no schedulers, or those of a shorter run, which often end at a learning
    rate of 0. The result restores the config's schedulers, and steps them to the current iteration.
    """
    schedulers = [] if has_metric_scheduler(runner) else _list_schedulers(runner)
    states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
    groups = [[dict(group) for group in s.optimizer.param_groups] for s in schedulers]

    def replay_schedulers() -> None:
        for scheduler, state, initial_groups in zip(schedulers, states, groups, strict=True):
            scheduler.load_state_dict(state)
            for group, values in zip(scheduler.optimizer.param_groups, initial_groups, strict=True):
                base_lr = group.get('initial_lr')  # the checkpoint's, scaled for the batch size
                group.update(values)
                if base_lr and values.get('initial_lr'):
                    lr = values['lr'] * base_lr / values['initial_lr']
                    group.update(lr=lr, initial_lr=base_lr)
        epoch_length = runner.iter // runner.epoch if runner.epoch else 1
        epoch_ends = range(epoch_length, epoch_length * runner.epoch + 1, epoch_length)
        ordered = sorted(schedulers, key=lambda scheduler: scheduler.by_epoch)
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')  # about scheduler steps before optimizer steps
            # mmengine's schedules are recurrences, and have no closed form to evaluate.
            for step in range(1, runner.iter + 1) if schedulers else ():
                for scheduler in ordered:
                    if not scheduler.by_epoch or step in epoch_ends:
                        scheduler.step()

    return replay_schedulers
