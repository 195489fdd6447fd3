"""`mmloss plot`."""

import argparse
import math
from functools import partial
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from rich.progress import track

from ..plots.box_simulation import CASES_PER_CENTRE, CENTRE_COUNT, KINDS, simulate_regression
from ..plots.figures import create_box_figure, create_focal_figure, format_loss_name


def _plot_box_regression(args: argparse.Namespace) -> Figure:
    results = {}
    for kind in dict.fromkeys(args.kinds):
        name = format_loss_name(kind)
        progress = partial(track, description=name, transient=True)
        results[kind] = simulate_regression(kind, args.centres, progress)
        start, end = results[kind].mean_errors[[0, -1]]
        print(f'{name}: the mean error falls from {start:.3f} to {end:.3f}', flush=True)
    return create_box_figure(results)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description='Plot the behaviour of the losses.')
    figures = parser.add_subparsers(dest='figure', required=True)
    focal = figures.add_parser('focal', help='focal loss and its gradient for several gammas')
    focal.add_argument('--gammas', nargs='+', type=float, default=[0, 0.5, 1, 2, 5])
    boxes = figures.add_parser('boxes', help='the box regression simulation of the DIoU paper')
    boxes.add_argument('--kinds', nargs='+', type=str.lower, choices=KINDS, default=KINDS[:5])
    description = f'initial centre count, with {CASES_PER_CENTRE} cases each (default: %(default)s)'
    boxes.add_argument('--centres', type=int, default=CENTRE_COUNT, help=description)
    for name, figure in figures.choices.items():
        path = Path(f'{name}.png')
        figure.add_argument('--out', type=Path, default=path, help=f'image file (default: {path})')
    return parser


def main() -> None:
    """Validate all arguments first, because the simulation takes minutes."""
    parser = _create_parser()
    args = parser.parse_args()
    if args.out.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        parser.error(f'--out must have an image suffix such as .png, .svg or .pdf, got {args.out}.')
    if args.figure == 'focal' and not all(0 <= gamma < math.inf for gamma in args.gammas):
        parser.error(f'--gammas must be finite and at least 0, got {args.gammas}.')
    if args.figure == 'boxes' and args.centres < 3:
        parser.error(f'--centres must be at least 3, got {args.centres}.')
    try:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        is_focal = args.figure == 'focal'
        figure = create_focal_figure(args.gammas) if is_focal else _plot_box_regression(args)
        figure.savefig(args.out, dpi=100)
    except OSError as error:
        parser.error(f'cannot write --out {args.out}: {error}. Pass a writable path.')
    print(f'Wrote {args.out}')
