"""List the images with the highest loss, and visualize their losses and mined examples."""

import argparse
import json
import math
from contextlib import suppress
from pathlib import Path

from PIL import Image

from ..monitor import inference
from ..monitor.images import is_loaded_as_bgr
from ..monitor.visualization import draw_step
from . import scan
from .terminal import print_table


def _list_image_paths(ranking: list[dict], output_directory: Path) -> list[Path]:
    stems = (Path(entry['image']).stem for entry in ranking)
    return [output_directory / f'{rank:02}_{stem}.png' for rank, stem in enumerate(stems, 1)]


def _archive_ranking(ranking_path: Path, image_paths: list[Path]) -> None:
    """Also archives every image of the previous ranking, which would look like a new result."""
    paths = [ranking_path, *image_paths]
    with suppress(OSError, ValueError, KeyError, TypeError):
        paths += _list_image_paths(json.loads(ranking_path.read_bytes()), ranking_path.parent)
    scan.archive_previous_results(paths)


@scan.exit_on_bad_input()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scan.add_scan_arguments(parser, 'show', split='val', top=8)
    args = scan.parse_scan_arguments(parser, 'show')
    dataset_scan = scan.DatasetScan(args)
    cfg, model = dataset_scan.cfg, dataset_scan.model
    dataset = inference.build_dataset(cfg, args.split)
    results = []
    for index, item in dataset_scan.iterate_samples(dataset):
        path = inference.get_image_path(item['data_samples'])
        results.append((index, path, inference.compute_image_losses(model, item, cfg)))
    results.sort(key=lambda entry: -math.inf if math.isnan(entry[2]['loss']) else -entry[2]['loss'])

    args.out_dir.mkdir(parents=True, exist_ok=True)
    ranking = [
        {'image': path} | {name: x if math.isfinite(x) else None for name, x in losses.items()}
        for _, path, losses in results
    ]
    image_paths = _list_image_paths(ranking[: args.top], args.out_dir)
    _archive_ranking(args.out_dir / 'ranking.json', image_paths)
    (args.out_dir / 'ranking.json').write_text(json.dumps(ranking, indent=1), 'utf-8')
    evaluated_dataset = inference.build_dataset(cfg, args.split, as_evaluated=True)
    class_names = inference.get_class_names(cfg, evaluated_dataset)
    rows = []
    for rank, (index, path, losses) in enumerate(results[: args.top], 1):
        prediction = inference.predict_image(model, evaluated_dataset, index, class_names)
        recording = inference.record_image(model, dataset[index], cfg)
        is_bgr = is_loaded_as_bgr(inference.get_part(dataset, index))
        Image.fromarray(draw_step(recording, 0, prediction, is_bgr)).save(image_paths[rank - 1])
        rows.append((str(rank), f'{losses["loss"]:.4g}', path))
    print_table(['Rank', 'Loss', 'Image'], rows)
    print(f'Scored {len(results)} of {len(dataset)} images. Wrote to {args.out_dir}')
