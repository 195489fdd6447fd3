"""Trains a Runner without overwriting, or mixing with, the existing files of its work directory."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TypeVar

from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner

from . import resume
from .atomic_save import AtomicSaveHook
from .data_order import DataOrder
from .label_digest import LabelDigests, compute_label_digests, diff_label_digests
from .run_config import CONTENT_SUFFIX, Differences, Settings, compute_settings
from .work_directory import WorkDirectory, is_truncated

LATEST_CHECKPOINT = 'auto'
T = TypeVar('T')


def _call_on_rank_zero(function: Callable[[], T]) -> T:
    """Broadcast the result of `function` on rank 0, or its SystemExit, to every rank."""
    results: list = [None]
    if is_main_process():
        try:
            results[0] = function()
        except SystemExit as error:
            results[0] = error
    broadcast_object_list(results)
    if isinstance(results[0], SystemExit):
        raise results[0]
    return results[0]


@dataclass(eq=False)
class _RunHook(Hook):
    """Validates the resumed checkpoint, and stores the run's identity in each new one.

    `start_meta` is the checkpoint's meta if the run resumes in its own directory.
    """

    priority = 'HIGHEST'

    saver: AtomicSaveHook
    settings: Settings
    resume_path: str | None
    allow_changes: bool
    start_meta: dict | None = None
    replay_schedulers: Callable[[], None] | None = None
    labels: LabelDigests = field(default_factory=dict)
    data_order: DataOrder = field(default_factory=DataOrder)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if not self.resume_path:
            return
        resume.require_training_state(runner, self.resume_path, checkpoint, self.allow_changes)
        meta = checkpoint['meta']
        record = resume.load_record(meta)
        seed = (runner.cfg.get('randomness') or {}).get('seed')
        self.settings, changes = resume.reconcile_settings(meta, self.settings, seed)
        if record.get('format_version', 1) == 1:
            changes = resume.omit_schedule_scaling(runner, changes)
        changes |= self._compare_labels(runner, record)
        resume.require_same_experiment(self.resume_path, changes, self.allow_changes)
        has_schedule = 'optimizer' in checkpoint and 'param_schedulers' in checkpoint
        if resume.has_length_change(changes) or not has_schedule:
            self.replay_schedulers = resume.prepare_scheduler_replay(runner)
        self.data_order.restore(runner, meta.get('seed'), record.get('sampler'))
        self.saver.is_validation_pending = resume.is_validation_pending(runner, checkpoint)
        directory = self.saver.directory
        if self.resume_path in directory:
            self.start_meta = meta
            self.saver.continue_after(self.resume_path, record.get('superseded', {}))
        # CheckpointHook deletes the checkpoints that these keys name, even those of another run.
        info = checkpoint['message_hub']['runtime_info']
        for key in [key for key in info if key.startswith(('best_ckpt', 'keep_ckpt_ids'))]:
            if not self.start_meta or (key != 'keep_ckpt_ids' and info[key] not in directory):
                del info[key]

    def _compare_labels(self, runner: Runner, record: dict) -> Differences:
        if 'labels' not in record:
            runner.logger.warning(
                f'{self.resume_path} is from an earlier release or a stock script, and has no '
                'digest of all labels. A change to the labels may go undetected.'
            )
        stored = record.get('labels', {})
        self.labels = _call_on_rank_zero(lambda: compute_label_digests(runner, stored))
        return diff_label_digests(stored, self.labels)

    def before_train(self, runner: Runner) -> None:
        if self.replay_schedulers:
            self.replay_schedulers()
        if self.resume_path:
            self.data_order.skip_trained_batches(runner)
        else:
            self.labels = _call_on_rank_zero(lambda: compute_label_digests(runner, {}))
        find_checkpoints = self.saver.directory.find_checkpoints_after
        self.saver.stale_checkpoints = _call_on_rank_zero(lambda: find_checkpoints(self.start_meta))

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        meta = checkpoint['meta']
        resume.store_record(
            meta,
            settings=self.settings,
            labels=self.labels,
            sampler=self.data_order.compute_state(runner, meta['iter']),
            superseded=dict(self.saver.superseded),
        )


def train_runner(runner: Runner, resume_from: str | None, allow_changes: bool) -> None:
    """`resume_from` is a checkpoint, or LATEST_CHECKPOINT for the work directory's, if any."""
    cfg = runner.cfg
    directory = WorkDirectory(runner)
    resume_sources = [resume_from] if resume_from else []
    if cfg.get('resume'):
        resume_sources.append(cfg.get('load_from') or LATEST_CHECKPOINT)

    def find_resume_path() -> str | None:
        for source in resume_sources:
            if source != LATEST_CHECKPOINT:
                if is_truncated(source):
                    raise SystemExit(
                        f'Cannot resume {source}, which is truncated. Pass --resume without a '
                        'path to continue from the last complete checkpoint.'
                    )
                return os.fspath(source)
            if latest := directory.find_resume_checkpoint(runner.logger):
                return latest
        return None

    def prepare_directory() -> tuple[str | None, Settings]:
        directory.acquire_locks(locks)
        directory.recover()
        directory.write_launch_config()
        settings = compute_settings(cfg.to_dict())
        if cfg.get('resume'):  # `load_from` then names the resume point, not the initial weights
            settings.pop('load_from', None)
        if cfg.get('resume') or os.fspath(cfg.get('load_from') or '') in directory:
            settings.pop(f'load_from{CONTENT_SUFFIX}', None)  # this run may replace that file
        return find_resume_path(), settings

    with ExitStack() as locks:
        resume_path, settings = _call_on_rank_zero(prepare_directory)
        if resume_sources and not resume_path:
            runner.logger.warning(f'No checkpoint in {directory.path}. Starting a new run.')
        # Not set through the config, whose saved copy must describe the run and not this launch.
        runner._resume = bool(resume_path)
        runner._load_from = resume_path or cfg.get('load_from')
        saver = AtomicSaveHook(directory)
        runner.register_hook(saver)
        runner.register_hook(_RunHook(saver, settings, resume_path, allow_changes))
        runner.train()
