"""The files in a run's work directory: checkpoints, `last_checkpoint` and the config copy."""

import json
import os
import re
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from logging import Logger
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine import fileio
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from .archive import move_files, plan_archive
from .staging import remove_staging_directories, write_atomically

LOCK_FILE = 'run.lock'
_POINTER_FILE = 'last_checkpoint'
_JOURNAL_FILE = '.mmloss-journal-v1.json'
_LOCK_TIMEOUT = 10  # seconds; a killed run's dataloader workers hold its lock for about 5
_DEFAULT_UNITS = {'iter_{}.pth': 'iter', 'epoch_{}.pth': 'epoch'}  # by `filename_tmpl`


def is_truncated(checkpoint: str | Path) -> bool:
    """`torch.save` writes a ZIP archive, which ends with its index. Other formats are accepted."""
    if not os.path.isfile(checkpoint):
        return False
    with open(checkpoint, 'rb') as file:
        if file.read(2).strip(b'\0') not in (b'', b'P', b'PK'):
            return False
        try:
            zipfile.ZipFile(file).close()
        except (zipfile.BadZipFile, OSError):
            return True
    return False


def _compile_name_pattern(template: str) -> re.Pattern:
    """Match the checkpoint names of a `filename_tmpl`, including best and published ones."""
    prefix, *suffix = re.split(r'\{.*?\}', Path(template).stem, maxsplit=1)
    name = r'(?P<step>\d*)'.join(map(re.escape, (prefix, ''.join(suffix))))
    extension = rf'(?:\.pth|{Path(template).suffix})'
    return re.compile(rf'(?P<best>best_.*_)?{name}(?P<hash>-[0-9a-f]{{8}})?{extension}')


def _read_pointer(work_dir: Path) -> str | None:
    """Return the checkpoint that `last_checkpoint` names, if it exists."""
    pointer = work_dir / _POINTER_FILE
    stored_path = os.fsdecode(pointer.read_bytes()).strip('\0 \r\n') if pointer.exists() else ''
    # The stored path is absolute, although `work_dir` may be a copy.
    candidates = str(work_dir / Path(stored_path).name), stored_path
    for path in candidates if stored_path else ():
        if fileio.isfile(path) or (path.endswith('.pth') and fileio.isdir(path)):  # DeepSpeed's
            return path
    return None


def find_latest_checkpoint(
    work_dir: Path, out_dirs: Iterable[Path] = (), templates: Iterable[str] = _DEFAULT_UNITS
) -> str | None:
    """Return the last complete periodic checkpoint.

    After a kill, `last_checkpoint` may be empty, or name a previous, deleted or truncated file.
    """
    recorded = _read_pointer(work_dir)
    if recorded and not os.path.isfile(recorded):  # remote, or a directory
        return recorded
    paths = [x for directory in (work_dir, *out_dirs) for x in directory.glob('*') if x.is_file()]
    candidates = []
    if recorded and not is_truncated(recorded):
        # A higher step that predates `last_checkpoint` is from another run, or was rolled back.
        pointer_time = os.path.getmtime(work_dir / _POINTER_FILE)
        paths = [Path(recorded), *(x for x in paths if x.stat().st_mtime >= pointer_time)]
        candidates.append(Path(recorded))
    for pattern in map(_compile_name_pattern, templates):
        steps = {
            path: int(match['step'] or 0)
            for path in paths
            if (match := pattern.fullmatch(path.name)) and not match['best'] and not match['hash']
        }
        latest_first = sorted(steps, key=steps.__getitem__, reverse=True)
        if latest := next((path for path in latest_first if not is_truncated(path)), None):
            candidates.insert(0, latest)
    return str(max(candidates, key=os.path.getmtime)) if candidates else None


class WorkDirectory:
    """A Runner's work directory, and the checkpoint directories that `out_dir` selects.

    mmengine appends the work directory's name to any other `out_dir`.
    """

    def __init__(self, runner: Runner) -> None:
        self.path = Path(runner.work_dir)
        self.cfg = runner.cfg
        self.config_copy = self.path / Path(self.cfg.filename).name
        self.launch_copy = Path(runner.log_dir, self.config_copy.name)
        hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
        units = _DEFAULT_UNITS | {x.filename_tmpl: 'epoch' if x.by_epoch else 'iter' for x in hooks}
        self.templates = list(units)
        self.unit_by_pattern = {_compile_name_pattern(x): unit for x, unit in units.items()}
        out_roots = {str(hook.out_dir) for hook in hooks if hook.out_dir} - {runner.work_dir}
        out_dirs = [f'{root.rstrip("/")}/{self.path.name}' for root in sorted(out_roots)]
        self.remote_dirs = [path for path in out_dirs if '://' in path]
        local_dirs = [self.path, *(Path(path) for path in out_dirs if '://' not in path)]
        self.local_dirs = list(dict.fromkeys(path.resolve() for path in local_dirs))

    def __contains__(self, checkpoint: str) -> bool:
        is_remote = checkpoint.rpartition('/')[0] in self.remote_dirs
        return is_remote or Path(checkpoint).parent.resolve() in self.local_dirs

    def acquire_locks(self, locks: ExitStack) -> None:
        for directory in self.local_dirs:
            directory.mkdir(parents=True, exist_ok=True)
            try:
                with suppress(NotImplementedError):  # some cluster file systems have no locks
                    locks.enter_context(FileLock(directory / LOCK_FILE, timeout=_LOCK_TIMEOUT))
            except Timeout:
                message = f'Another run is training in {directory}. Pass a different --work-dir.'
                raise SystemExit(message) from None

    def _is_checkpoint_after(self, name: str, start_meta: dict | None) -> bool:
        return any(
            start_meta is None or int(match['step'] or 0) > start_meta[unit]
            for pattern, unit in self.unit_by_pattern.items()
            if (match := pattern.fullmatch(name))
        )

    def find_checkpoints_after(self, start_meta: dict | None) -> list[Path]:
        """List the checkpoints after the 'iter' or 'epoch' of `start_meta`, or all for None."""
        for directory in filter(fileio.isdir, self.remote_dirs):
            names = fileio.list_dir_or_file(directory, list_dir=False)
            if any(self._is_checkpoint_after(name, start_meta) for name in names):
                raise SystemExit(
                    f'The remote out_dir {directory} has checkpoints that this run would '
                    'overwrite. Resume the latest one, or pass a different --work-dir.'
                )
        return self._list_local_checkpoints(start_meta)

    def _list_local_checkpoints(self, start_meta: dict | None) -> list[Path]:
        paths = (path for directory in self.local_dirs for path in sorted(directory.iterdir()))
        return [path for path in paths if self._is_checkpoint_after(path.name, start_meta)]

    def find_resume_checkpoint(self, logger: Logger) -> str | None:
        """Return the checkpoint for `--resume`. None means that there is no checkpoint file."""
        latest = find_latest_checkpoint(self.path, self.local_dirs[1:], self.templates)
        paths = self._list_local_checkpoints(None)
        truncated = [path for path in paths if is_truncated(path)]
        for path in truncated:
            logger.warning(f'Skipping the checkpoint {path}, which is truncated.')
        if latest:
            if latest != _read_pointer(self.path):
                write_atomically(self.path / _POINTER_FILE, os.fsencode(latest))
            return latest
        if complete := [path for path in paths if path not in truncated]:
            return str(max(complete, key=os.path.getmtime))  # a best or published one
        if truncated:
            raise SystemExit(
                f'Cannot resume: every checkpoint is truncated ({", ".join(map(str, truncated))}). '
                'Start a new run without --resume.'
            )
        return None

    def write_launch_config(self) -> None:
        text = self.cfg.dump()
        if self.launch_copy.suffix == '.py' and re.search(r'\b(inf|nan)\b', text):
            text = f"inf, nan = float('inf'), float('nan')\n{text}"  # mmengine writes them bare
        self.launch_copy.write_text(text, 'utf-8')

    def _is_config_generated(self) -> bool:
        """Whether a launch wrote `config_copy`, and this run was not started from that file."""
        if not self.config_copy.exists() or self.config_copy.samefile(self.cfg.filename):
            return False
        names = self.config_copy.name, 'vis_data/config.py'
        copies = (log_dir / name for log_dir in self.path.glob('[0-9]*_[0-9]*') for name in names)
        text = self.config_copy.read_bytes()
        return any(path.is_file() and path.read_bytes() == text for path in copies)

    def archive_run(self, checkpoints: list[Path], staged: dict[Path, Path]) -> set[Path]:
        """Replace `checkpoints` and their config by the `staged` files and this run's config.

        The moves are journaled, so that `recover` completes them after a kill. Returns the
        archive directories.
        """
        text = self.launch_copy.read_bytes()
        paths = [*checkpoints]
        if self._is_config_generated() and (paths or self.config_copy.read_bytes() != text):
            paths.append(self.config_copy)
        recorded = Path(_read_pointer(self.path) or '')
        if recorded.parent.resolve() / recorded.name in checkpoints:
            paths.append(self.path / _POINTER_FILE)
        archived = plan_archive(paths)
        if archived:
            journal = {
                'archived': self._encode_moves(archived),
                'staged': self._encode_moves(staged),
            }
            write_atomically(self.path / _JOURNAL_FILE, json.dumps(journal).encode())
            self._replay_journal()
        else:
            move_files(staged)
        if not self.config_copy.exists():
            write_atomically(self.config_copy, text)
        return {path.parent for path in archived.values()}

    def _encode_moves(self, moves: dict[Path, Path]) -> list[list[str]]:
        """The paths are relative, because the work directory may be copied before its recovery."""
        root = self.path.resolve()
        return [
            [os.path.relpath(path.parent.resolve() / path.name, root) for path in move]
            for move in moves.items()
        ]

    def _replay_journal(self) -> None:
        """Idempotent, so that it may be interrupted too."""
        root = self.path.resolve()
        journal = json.loads((root / _JOURNAL_FILE).read_bytes())
        archived = {root / source: root / target for source, target in journal['archived']}
        # If the target exists, the source is a staged file that has replaced the archived one.
        move_files({source: target for source, target in archived.items() if not target.exists()})
        pointer = archived.get(root / _POINTER_FILE)
        if pointer and pointer.exists():
            remove_staging_directories(pointer.parent)
            name = Path(os.fsdecode(pointer.read_bytes()).strip()).name
            for path in archived.values():
                if path.name == name:
                    write_atomically(pointer, os.fsencode(os.path.normpath(path)))
        move_files({root / source: root / target for source, target in journal['staged']})
        (root / _JOURNAL_FILE).unlink()

    def recover(self) -> None:
        """Complete the moves of a killed run, and delete its incomplete files."""
        if (self.path / _JOURNAL_FILE).exists():
            self._replay_journal()
        for directory in self.local_dirs:
            remove_staging_directories(directory)
