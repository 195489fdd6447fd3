"""`mmloss test`, with the flags of both frameworks' scripts."""

import argparse

from mmengine.config import Config

from ..check import require_data, require_labels
from ..integration.scopes import get_framework
from ..runs import launch
from ..runs.datasets import filter_transforms, iter_leaf_datasets
from .train import create_parser, load_run_config

_VISUALIZATION_HOOKS = {
    'mmseg': 'mmseg.engine.hooks.SegVisualizationHook',
    'mmdet': 'mmdet.engine.hooks.DetVisualizationHook',
}
_TTA_MODELS: dict[str, dict] = {
    'mmseg': {'type': 'mmseg.models.SegTTAModel'},
    'mmdet': {
        'type': 'mmdet.models.DetTTAModel',
        'tta_cfg': {'nms': {'type': 'nms', 'iou_threshold': 0.5}, 'max_per_img': 100},
    },
}


def _parse_arguments() -> argparse.Namespace:
    parser = create_parser('Evaluate a checkpoint on the test set of its config.')
    parser.add_argument('checkpoint', help='checkpoint file')
    parser.add_argument(
        '--out',
        help='save the predictions: a .pkl file for a detector, a directory for a segmentor',
    )
    parser.add_argument('--show', action='store_true', help='display each prediction')
    parser.add_argument('--show-dir', help='save each prediction as an image')
    parser.add_argument('--wait-time', type=float, default=2, help='seconds for each --show image')
    parser.add_argument('--tta', action='store_true', help='use test-time augmentation')
    return parser.parse_args()


def _enable_visualization(cfg: Config, framework: str, args: argparse.Namespace) -> None:
    hooks = cfg.get('default_hooks') or {}
    hook = hooks.get('visualization') or {'type': _VISUALIZATION_HOOKS[framework]}
    hook.update(draw=True, interval=1)  # mmseg 1.2 would draw every 50th batch
    if args.show:
        hook.update(show=True, wait_time=args.wait_time)
    if args.show_dir and framework == 'mmdet':
        hook['test_out_dir'] = args.show_dir
    elif args.show_dir:
        cfg.merge_from_dict({'visualizer.save_dir': args.show_dir})
    cfg.default_hooks = {**hooks, 'visualization': hook}


def _create_flip_pipeline(pipeline: list[dict]) -> list[dict]:
    """Return a test pipeline that yields each image and its mirror, with unflipped labels."""
    annotation_loaders = filter_transforms(pipeline, 'Annotations')
    index = pipeline.index(annotation_loaders[0]) if annotation_loaders else len(pipeline) - 1
    flips = [{'type': 'RandomFlip', 'prob': probability} for probability in (0.0, 1.0)]
    later_steps = [dict(step) for step in pipeline[index:]]
    for step in later_steps:
        if 'meta_keys' in step:
            step['meta_keys'] = (*step['meta_keys'], 'flip', 'flip_direction')
    choices = [flips, *([step] for step in later_steps)]
    return [*pipeline[:index], {'type': 'TestTimeAug', 'transforms': choices}]


def _enable_tta(cfg: Config, framework: str) -> None:
    for _, dataset, _ in iter_leaf_datasets(cfg.test_dataloader.dataset):
        dataset['pipeline'] = cfg.get('tta_pipeline') or _create_flip_pipeline(dataset['pipeline'])
    cfg.model = {**(cfg.get('tta_model') or _TTA_MODELS[framework]), 'module': cfg.model}


def _save_masks(cfg: Config, output_directory: str) -> None:
    evaluator = cfg.test_evaluator
    metrics = evaluator.get('metrics', evaluator) if isinstance(evaluator, dict) else evaluator
    (metrics if isinstance(metrics, dict) else metrics[0])['output_dir'] = output_directory


def main() -> None:
    args = _parse_arguments()
    cfg = load_run_config(args, ('test',))
    cfg.load_from = args.checkpoint
    cfg.resume = False
    framework = get_framework(cfg)
    if args.out and framework == 'mmdet' and not args.out.endswith(('.pkl', '.pickle')):
        raise SystemExit(f'--out must be a .pkl file for a detector, got {args.out}.')
    if not args.no_check:
        require_data(cfg, ('test',))
        require_labels(cfg, ('test',))
    if framework is None and (args.show or args.show_dir or args.tta or args.out):
        raise SystemExit(
            '--show, --show-dir, --tta and --out require a model of mmseg or mmdet, got '
            f'default_scope={cfg.get("default_scope")!r}. Set default_scope.'
        )
    if framework and (args.show or args.show_dir):
        _enable_visualization(cfg, framework, args)
    if framework and args.tta:
        _enable_tta(cfg, framework)
    if args.out and framework == 'mmseg':
        _save_masks(cfg, args.out)
    launch.add_default_hooks(cfg, 'fused_loss')
    runner = launch.build_runner(cfg)
    if args.out and framework == 'mmdet':
        from mmdet.evaluation import DumpDetResults

        runner.test_evaluator.metrics.append(DumpDetResults(args.out))
    runner.test()
