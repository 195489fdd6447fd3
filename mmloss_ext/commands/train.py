"""`mmloss train`, and the arguments that `mmloss test` shares with it."""

import argparse
import os
import pickle
from pathlib import Path

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.utils import import_modules_from_strings

from ..check import require_data, require_labels, stop_on_faults
from ..check.config_tree import get_type_name
from ..runs import launch, run


def create_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument('config', type=launch.resolve_config_path, help=launch.CONFIG_HELP)
    parser.add_argument('--work-dir', help='directory for logs and checkpoints')
    launch.add_cfg_options(parser)
    parser.add_argument(
        '--no-check', action='store_true', help='start without checking the config and the data'
    )
    parser.add_argument('--launcher', choices=['none', 'pytorch', 'slurm', 'mpi'], default='none')
    parser.add_argument('--local-rank', '--local_rank', default='0', help=argparse.SUPPRESS)
    parser.add_argument('--snapshot', type=Path, help=argparse.SUPPRESS)
    return parser


def load_run_config(args: argparse.Namespace, splits: tuple[str, ...]) -> Config:
    os.environ.setdefault('LOCAL_RANK', args.local_rank)
    cfg = launch.load_config(args.config, args.cfg_options, splits)
    if args.snapshot:  # from `compare`. The file was still executed, for its imports
        cfg = pickle.loads(args.snapshot.read_bytes())
        import_modules_from_strings(**cfg.get('custom_imports') or {'imports': None})
    cfg.launcher = args.launcher
    cfg.work_dir = args.work_dir or cfg.get('work_dir') or f'work_dirs/{Path(args.config).stem}'
    return cfg


def _enable_amp(cfg: Config) -> None:
    name = get_type_name(cfg.optim_wrapper) or 'OptimWrapper'
    if name not in ('OptimWrapper', 'AmpOptimWrapper'):
        raise SystemExit(
            f'--amp requires optim_wrapper.type=OptimWrapper, got {name}. Remove the flag, and '
            "use that wrapper's own options for mixed precision."
        )
    cfg.optim_wrapper.type = 'AmpOptimWrapper'
    cfg.optim_wrapper.setdefault('loss_scale', 'dynamic')


def run_training() -> None:
    parser = create_parser('Train a segmentor or a detector.')
    parser.add_argument(
        '--resume',
        nargs='?',
        const=run.LATEST_CHECKPOINT,
        metavar='CHECKPOINT',
        help='continue from this checkpoint, or from the latest one in the work directory',
    )
    parser.add_argument(
        '--allow-changes',
        action='store_true',
        help='resume although the data or the model differ, or the checkpoint has no optimizer',
    )
    parser.add_argument('--amp', action='store_true', help='use mixed precision (requires a GPU)')
    parser.add_argument(
        '--auto-scale-lr', action='store_true', help='scale the learning rate with the batch size'
    )
    args = parser.parse_args()
    cfg = load_run_config(args, ('train', 'val'))
    launch.add_default_hooks(cfg)
    if args.amp and get_device() == 'cpu':
        parser.error('--amp requires a GPU: mmengine has no mixed-precision training on the CPU.')
    if args.amp:
        _enable_amp(cfg)
    if args.auto_scale_lr:
        if 'base_batch_size' not in cfg.get('auto_scale_lr', {}):
            parser.error(
                '--auto-scale-lr requires the batch size that the learning rate was tuned for. '
                'Add --cfg-options auto_scale_lr.base_batch_size=N.'
            )
        cfg.auto_scale_lr.enable = True
    if not args.no_check:
        stop_on_faults(cfg, 'To train regardless, add --no-check.')
        require_data(cfg, ('train', 'val'))
        require_labels(cfg, ('train', 'val'))
    run.train_runner(launch.build_runner(cfg), args.resume, args.allow_changes)
