"""Train several configs over several seeds, and report which differences are significant."""

import argparse
import copy
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine.config import Config
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..check import require_data, require_labels, stop_on_faults
from ..compare import training
from ..compare.page import render_page
from ..compare.study import Run, Variant, extend_study, load_study, save_study
from ..compare.summary import select_metric
from ..compare.tables import build_class_table, build_metric_table
from ..runs.launch import add_cfg_options, add_default_hooks, load_config, resolve_config_path
from ..runs.run_config import compute_settings, diff_settings
from .terminal import print_table

RESULT_FILE = 'results.json'
_REQUIRED_KEYS = 'train_dataloader', 'val_dataloader', 'val_evaluator'
_console = Console(markup=False, emoji=False, highlight=False)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add('configs', nargs='*', metavar='[NAME=]CONFIG', help='the first is the baseline')
    add(
        '--variant',
        nargs='+',
        action='append',
        default=[],
        metavar=('NAME', 'KEY=VALUE'),
        help='the baseline with these overrides; may be repeated',
    )
    add('--seeds', nargs='+', type=int, default=[0, 1, 2], metavar='SEED', help='default: 0 1 2')
    add('--work-dir', type=Path, default=Path('work_dirs/compare'), help='default: %(default)s')
    add_cfg_options(parser)
    add('--no-check', action='store_true', help='skip the checks of the configs and the data')
    add('--metric', help='the metric to report; default: mIoU or mAP')
    add('--report', type=Path, metavar='RESULTS', help=f'only report on this {RESULT_FILE}')
    add('--jobs', type=int, default=1, help='number of concurrent runs')
    add('--launcher', choices=['none', 'pytorch', 'slurm'], default='none')
    add('--processes', type=int, default=1, help='number of ranks of each run, with a launcher')
    add('--launcher-args', default='', help="for torchrun or srun: --launcher-args='-p gpu'")
    return parser


def _check_arguments(args: argparse.Namespace) -> None:
    if not args.configs:
        raise ValueError('Expected at least one CONFIG, got none. Pass one, or --report RESULTS.')
    for flag, count in ('--jobs', args.jobs), ('--processes', args.processes):
        if count < 1:
            raise ValueError(f'{flag} must be at least 1, got {count}.')
    if not all(0 <= seed < 2**32 for seed in args.seeds):
        raise ValueError(f'--seeds must be from 0 to 2^32 - 1, got {args.seeds}.')
    if args.launcher == 'none' and (args.processes > 1 or args.launcher_args):
        flag = f'--processes {args.processes}' if args.processes > 1 else '--launcher-args'
        raise ValueError(f'{flag} requires --launcher pytorch or slurm, got --launcher none.')
    if args.launcher == 'slurm' and not shutil.which('srun'):
        raise ValueError('--launcher slurm requires srun, which is not on PATH. Use pytorch.')


def _parse_variants(args: argparse.Namespace) -> list[tuple[str, str, dict]]:
    """Each variant's name, config path and overrides."""
    variants = []
    for text in args.configs:
        name, _, path = ('', '', text) if Path(text).is_file() else text.rpartition('=')
        path = resolve_config_path(path)
        variants.append((name or Path(path).stem, path, args.cfg_options))
    for name, *pairs in args.variant:
        if not pairs or not all('=' in pair for pair in pairs):
            raise ValueError(f'--variant expects NAME KEY=VALUE ..., got {[name, *pairs]}.')
        overrides = _build_parser().parse_args(['--cfg-options', *pairs]).cfg_options
        variants.append((name, variants[0][1], args.cfg_options | overrides))
    return variants


def _load_variants(args: argparse.Namespace) -> list[tuple[Variant, Config]]:
    loaded: list[tuple[Variant, Config]] = []
    for name, path, overrides in _parse_variants(args):
        cfg = load_config(path, overrides)
        if missing := [key for key in _REQUIRED_KEYS if not cfg.get(key)]:
            raise ValueError(f'{path} must define {_REQUIRED_KEYS}, but lacks {missing}. Add them.')
        if not args.no_check:
            checked_cfg = copy.deepcopy(cfg)
            add_default_hooks(checked_cfg)  # as each run does
            stop_on_faults(checked_cfg, f'To train {name!r} unchanged, add --no-check.')
            require_data(cfg, ('train', 'val'))
            require_labels(cfg, ('train', 'val'))
        cfg.work_dir = str(args.work_dir)
        settings = compute_settings(cfg.to_dict()) | {'processes': str(args.processes)}
        for other, _ in loaded:
            if other.name == name:
                raise ValueError(
                    f'Variant names must be unique, got {name!r} twice. Use NAME=CONFIG.'
                )
            if not diff_settings(other.settings, settings):
                raise ValueError(
                    f'Variants must differ, but {name!r} has the same settings as {other.name!r}. '
                    'Use the full key in an override, such as model.decode_head.loss_decode.type.'
                )
        loaded.append((Variant(name, path, settings), cfg))
    return loaded


def _train_variants(args: argparse.Namespace) -> list[Variant]:
    """Runs are ordered by seed, so that an interrupted study has pairs to compare."""
    requested = _load_variants(args)
    result_path = args.work_dir / RESULT_FILE
    stored = load_study(result_path) if result_path.exists() else []
    variants = extend_study(stored, [variant for variant, _ in requested])
    command = training.build_command(args.launcher, args.processes, shlex.split(args.launcher_args))
    pool = ThreadPoolExecutor(args.jobs)
    jobs = {}
    progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=_console)
    try:
        for seed in dict.fromkeys(args.seeds):
            for variant, cfg in requested:
                if all(run.seed != seed for run in variant.runs):
                    path = training.get_run_directory(args.work_dir, variant, seed)
                    job = pool.submit(training.train_variant, variant, cfg, seed, path, command)
                    jobs[job] = variant, seed, path / training.CONSOLE_LOG
        save_study(result_path, variants)
        _console.print(f'Pending runs: {len(jobs)}. Each logs to a directory in {args.work_dir}.')
        with progress:
            for job in progress.track(as_completed(jobs), len(jobs), description='Training'):
                variant, seed, log_path = jobs[job]
                variant.add_run(seed, job.result())
                save_study(result_path, variants)
                status = _format_status(job.result(), log_path)
                _console.print(f'{variant.name}, seed {seed}: {status}', soft_wrap=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return variants


def _format_status(run: Run | None, log_path: Path) -> str:
    if run:
        return f'failed (diverged). See {log_path}' if run.has_diverged else 'done'
    last_lines = log_path.read_text('utf-8', 'replace').strip().splitlines()[-3:]
    return '\n  '.join([f'failed. Last lines of {log_path}:', *last_lines])


def _write_report(variants: list[Variant], requested_metric: str | None, directory: Path) -> None:
    metric = select_metric(variants, requested_metric)
    metric_table = build_metric_table(variants, metric)
    tables = filter(None, (metric_table, build_class_table(variants)))
    (directory / 'table.md').write_text('\n'.join(x.to_markdown() for x in tables), 'utf-8')
    page = render_page(variants, metric, directory.resolve().name)
    (directory / 'report.html').write_text(page, 'utf-8')
    print_table(*metric_table)
    print(f'Wrote {directory / "table.md"} and {directory / "report.html"}')


def main() -> None:
    args = _build_parser().parse_args()
    try:
        if args.report:
            if received := args.configs or args.variant:
                raise ValueError(f'--report takes no CONFIG or --variant, got {received}.')
            result_path = args.report / RESULT_FILE if args.report.is_dir() else args.report
            _write_report(load_study(result_path), args.metric, result_path.parent)
            return
        _check_arguments(args)
        args.work_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(args.work_dir / 'compare.lock', timeout=0):
            variants = _train_variants(args)
            _write_report(variants, args.metric, args.work_dir)
    except Timeout:
        message = f'--work-dir {args.work_dir} is locked by another comparison. Wait, or change it.'
        raise SystemExit(message) from None
    except KeyboardInterrupt:
        raise SystemExit('Interrupted. Rerun the command to resume.') from None
    except ValueError as error:
        raise SystemExit(str(error)) from error
    failed = [(x.name, seed) for x in variants for seed in x.failed_seeds if seed in args.seeds]
    if failed:
        raise SystemExit(f'Failed (variant, seed) runs: {failed}. Rerun to retry the crashed ones.')
