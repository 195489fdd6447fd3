"""Makes the saves of one Runner safe against a kill, by wrapping attributes of its instances.

CheckpointHook deletes a checkpoint before it writes the next, and writes files in place.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from mmengine import fileio
from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner

from .archive import move_files
from .resume import has_metric_scheduler
from .staging import create_staging_directory, flush_staged_files
from .work_directory import WorkDirectory

FileVersion = list[int] | None  # None for a remote or missing file
# Every rank writes a part of their checkpoints, which are directories.
_SHARDED_STRATEGIES = {'DeepSpeedStrategy', 'ColossalAIStrategy'}


def _get_file_version(path: str) -> FileVersion:
    with suppress(OSError):
        status = os.stat(path)
        return [status.st_ino, status.st_mtime_ns]
    return None


class _DeferringBackend:
    """A file backend whose deletions are passed to `defer` instead."""

    def __init__(self, backend: object, defer: Callable[[Callable, str], None]) -> None:
        self._backend = backend
        self._defer = defer

    def __getattr__(self, name: str) -> object:
        attribute = getattr(self._backend, name)
        return partial(self._defer, attribute) if name in ('remove', 'rmtree') else attribute


class AtomicSaveHook(Hook):
    """Renames each checkpoint when it is complete, and only then deletes those that it supersedes.

    Attributes:
        stale_checkpoints: Those that this run would overwrite. They are archived when its first
            checkpoint is complete, so a failed or interrupted start changes nothing.
        superseded: The files whose deletion is deferred. Each checkpoint stores them, so that a
            resume deletes those that a kill left.
        is_validation_pending: Whether the resumed checkpoint precedes a validation at its step.
    """

    priority = 'LOWEST'  # after every CheckpointHook

    def __init__(self, directory: WorkDirectory) -> None:
        self.directory = directory
        self.stale_checkpoints: list[Path] = []
        self.superseded: dict[str, FileVersion] = {}
        self.is_validation_pending = False
        self._removers: dict[str, Callable] = {}
        self._resume_path: str | None = None

    def continue_after(self, resume_path: str, superseded: dict[str, FileVersion]) -> None:
        """Take over the unfinished deletions of a checkpoint in this run's directory."""
        self._resume_path = resume_path
        for path, version in superseded.items():
            if version and path in self.directory and is_main_process():
                self.superseded[path] = version
                self._removers[path] = fileio.rmtree if os.path.isdir(path) else fileio.remove

    def before_train(self, runner: Runner) -> None:
        self._delete_superseded()
        if not self.stale_checkpoints:
            self._archive_stale(runner, {})
        runner.save_checkpoint = partial(self._save, runner, runner.save_checkpoint)
        hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
        for hook in hooks:
            hook._publish_model = partial(self._publish, hook._publish_model)
            for name in vars(hook).keys() & {'file_backend', 'file_client'}:
                setattr(hook, name, _DeferringBackend(getattr(hook, name), self._defer_deletion))
            # Without it the hook neither publishes that checkpoint, nor records a new best in it.
            hook.last_ckpt = hook.last_ckpt or self._resume_path
        uses_metrics = any(hook.save_best for hook in hooks) or has_metric_scheduler(runner)
        if self.is_validation_pending and uses_metrics:
            runner.message_hub.update_info('iter', runner.iter - 1)  # as after a training step
            runner.val_loop.run()

    def _defer_deletion(self, remove: Callable, path: str | Path) -> None:
        self.superseded[str(path)] = _get_file_version(str(path))
        self._removers[str(path)] = remove

    def _delete_superseded(self, *_: object, **__: object) -> None:
        while self.superseded:
            path, version = self.superseded.popitem()
            remove = self._removers.pop(path)
            if _get_file_version(path) == version:  # otherwise it was archived or replaced
                remove(path)

    after_train_iter = after_train_epoch = after_val_epoch = after_train = _delete_superseded

    def _archive_stale(self, runner: Runner, staged: dict[Path, Path]) -> None:
        if is_main_process():
            for archive in sorted(self.directory.archive_run(self.stale_checkpoints, staged)):
                runner.logger.info(f'Archived the files that this run would overwrite in {archive}')
        self.stale_checkpoints = []

    def _save(
        self,
        runner: Runner,
        save: Callable,
        out_dir: str,
        filename: str,
        *args: object,
        **kwargs: object,
    ) -> None:
        self.superseded.pop(os.path.join(out_dir, filename), None)
        if is_main_process() and _is_stageable(runner, out_dir, args, kwargs):
            with create_staging_directory(Path(out_dir)) as staging:
                save(str(staging), filename, *args, **kwargs)
                staged = flush_staged_files(staging)
                if self.stale_checkpoints:
                    self._archive_stale(runner, staged)
                else:
                    move_files(staged)
        else:
            if self.stale_checkpoints:
                self._archive_stale(runner, {})
            save(out_dir, filename, *args, **kwargs)

    def _publish(self, publish: Callable, runner: Runner, ckpt_path: str) -> None:
        """The hook publishes beside `ckpt_path`, so it gets a copy in a staging directory."""
        if not is_main_process() or not os.path.isfile(ckpt_path):
            publish(runner, ckpt_path)
            return
        with create_staging_directory(Path(ckpt_path).parent) as staging:
            copy = shutil.copy(ckpt_path, staging)
            publish(runner, copy)
            Path(copy).unlink(missing_ok=True)
            staged = flush_staged_files(staging)
            move_files(staged)
        for path in staged.values():
            runner.logger.info(f'Moved the published checkpoint to {path}')


def _is_stageable(runner: Runner, out_dir: str, args: tuple, kwargs: dict) -> bool:
    """Whether `save_checkpoint` writes a local file. An object store's writes are atomic."""
    strategy_names = {base.__name__ for base in type(getattr(runner, 'strategy', None)).__mro__}
    file_client_args = args[0] if args else kwargs.get('file_client_args')
    backend = (file_client_args or kwargs.get('backend_args') or {}).get('backend', 'local')
    is_local = '://' not in str(out_dir) and backend in ('local', 'disk')
    return is_local and not strategy_names & _SHARDED_STRATEGIES
