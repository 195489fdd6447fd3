"""Runs each training of a comparison in a separate process."""

import copy
import hashlib
import json
import os
import pickle
import random
import re
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from mmengine.config import Config

from ..runs import run_config
from ..runs.work_directory import LOCK_FILE, find_latest_checkpoint
from .record import RUN_FILE
from .study import Run, Variant, read_json

CONSOLE_LOG = 'console.log'
_SNAPSHOT_FILE = 'config.pickle'  # mmengine cannot parse every config that it dumps as text


def build_command(launcher: str, process_count: int, arguments: list[str]) -> list[str]:
    """`mmloss train` without its config. `arguments` are passed to torchrun or srun.

    It has --no-check, as a comparison checks every config before its first run.
    """
    train = ['-m', 'mmloss_ext', 'train', '--no-check', '--launcher', launcher]
    if launcher == 'pytorch':
        torchrun = [sys.executable, '-m', 'torch.distributed.run', '--standalone']
        return [*torchrun, f'--nproc-per-node={process_count}', *arguments, *train]
    if launcher == 'slurm':
        srun = ['srun', f'--ntasks={process_count}', '--kill-on-bad-exit=1']
        return [*srun, *arguments, sys.executable, *train]
    return [sys.executable, *train]


def get_run_directory(work_directory: Path, variant: Variant, seed: int) -> Path:
    """The name contains a digest of the settings, so that changed settings get a new directory."""

    def build_path(settings: run_config.Settings) -> Path:
        identity = json.dumps([variant.name, settings], sort_keys=True)
        slug = re.sub(r'[^\w-]+', '-', variant.name).strip('-')[:60]
        digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
        return work_directory / f'{slug}-{digest}' / f'seed{seed}'

    # Release 0.2 hashed only the config values, without the digests of file contents.
    suffix = run_config.CONTENT_SUFFIX
    legacy_path = build_path({k: x for k, x in variant.settings.items() if not k.endswith(suffix)})
    return legacy_path if legacy_path.exists() else build_path(variant.settings)


def _load_finished_run(directory: Path) -> Run | None:
    return Run(**read_json(directory / RUN_FILE)) if (directory / RUN_FILE).exists() else None


def _write_snapshot(cfg: Config, directory: Path, seed: int) -> None:
    cfg = copy.deepcopy(cfg)
    record_hook = {'type': run_config.RECORD_HOOK}
    cfg.custom_hooks = [*(cfg.get('custom_hooks') or []), record_hook]
    cfg.randomness = {**(cfg.get('randomness') or {}), 'seed': seed}
    cfg.work_dir = str(directory)
    cfg.resume = False
    cfg.setdefault('experiment_name', f'{directory.parent.name}_{directory.name}')
    for hook in [*(cfg.get('default_hooks') or {}).values(), *cfg.custom_hooks]:
        # mmengine appends only the basename of work_dir, which is the same for all variants.
        if hook and hook.get('out_dir'):
            hook['out_dir'] = os.path.join(hook['out_dir'], directory.parent.name)
    (directory / _SNAPSHOT_FILE).write_bytes(pickle.dumps(cfg))


def train_variant(
    variant: Variant, cfg: Config, seed: int, directory: Path, command: list[str]
) -> Run | None:
    """Train in `directory`, or resume from its checkpoint. Returns None if the process fails."""
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / LOCK_FILE):  # waits for a run that outlived a killed comparison
        if run := _load_finished_run(directory):
            return run
    settings = variant.settings | run_config.compute_settings(cfg.to_dict())
    if changes := run_config.diff_settings(variant.settings, settings):
        raise ValueError(
            f'The input files of variant {variant.name!r} changed during the comparison:'
            f'{run_config.format_differences(changes)}\nRevert the change and rerun the command.'
        )
    _write_snapshot(cfg, directory, seed)
    command = [*command, variant.config, '--snapshot', str(directory / _SNAPSHOT_FILE)]
    if find_latest_checkpoint(directory):
        command.append('--resume')
    # Slurm jobs on the same node would otherwise all bind mmengine's default port.
    environment = {'MASTER_PORT': str(random.randrange(20000, 30000))} | dict(os.environ)
    with (directory / CONSOLE_LOG).open('ab') as log:
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
    return _load_finished_run(directory)
