"""Shared by `show` and `audit`: their arguments, and inference over a dataset split."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mmengine.dataset import BaseDataset
from rich.console import Console
from rich.progress import track

from ..check import check_labels, require_data
from ..monitor import inference
from ..monitor.pipelines import check_single_image_model
from ..runs.archive import archive_files
from ..runs.launch import CONFIG_HELP, add_cfg_options, load_config, resolve_config_path


def add_scan_arguments(parser: argparse.ArgumentParser, command: str, split: str, top: int) -> None:
    parser.add_argument('config', type=resolve_config_path, help=CONFIG_HELP)
    parser.add_argument('checkpoint', help='checkpoint file')
    splits = 'val', 'train'
    parser.add_argument('--split', choices=splits, default=split, help=f'default: {split}')
    parser.add_argument('--top', type=int, default=top, help=f'images to render; default: {top}')
    parser.add_argument('--limit', type=int, help='maximum image count, sampled at random')
    parser.add_argument('--out-dir', type=Path, help=f'default: work_dirs/CONFIG/{command}')
    add_cfg_options(parser)


def parse_scan_arguments(parser: argparse.ArgumentParser, command: str) -> argparse.Namespace:
    args = parser.parse_args()
    if args.top < 0 or (args.limit is not None and args.limit < 1):
        parser.error(f'--top must be >= 0 and --limit >= 1, got {args.top} and {args.limit}.')
    args.out_dir = args.out_dir or Path('work_dirs', Path(args.config).stem, command)
    return args


@contextmanager
def exit_on_bad_input() -> Iterator[None]:
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        raise SystemExit(str(error)) from error


def archive_previous_results(files: Iterable[Path]) -> None:
    for directory in {path.parent for path in archive_files(files).values()}:
        print(f'Archived the previous results in {directory}')


class DatasetScan:
    """A trained model, and the images of the split that the arguments select."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.cfg = load_config(args.config, args.cfg_options)
        for key in 'train_dataloader', 'val_dataloader':
            if not self.cfg.get(key):
                raise ValueError(f'{args.config} has no {key}, which is required. Define it.')
        check_single_image_model(self.cfg)
        require_data(self.cfg, [args.split])
        # These commands inspect wrong labels, so an error does not stop them.
        for finding in check_labels(self.cfg, [args.split]):
            print(finding, file=sys.stderr)
        self._args = args
        self.model = inference.build_model(self.cfg, args.checkpoint)
        self.image_count = 0

    def iterate_samples(self, dataset: BaseDataset) -> Iterable[tuple[int, dict]]:
        indices = inference.select_indices(dataset, self._args.limit)
        self.image_count = len(indices)
        items = inference.iterate_items(dataset, indices, self.cfg.val_dataloader)
        return track(items, 'Scoring', self.image_count, console=Console(stderr=True))
