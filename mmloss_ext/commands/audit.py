"""Find label errors: labels that a trained model contradicts with high confidence."""

import argparse
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement

from ..audit import report
from ..audit.boxes import find_box_errors
from ..audit.findings import Finding
from ..audit.ranking import MIN_LISTED_SCORE, Ranking
from ..audit.regions import find_region_errors
from ..integration.scopes import get_framework
from ..integration.stock import is_stock_instance
from ..monitor import inference
from ..monitor.visualization import draw_findings
from . import scan
from .terminal import print_table

_MAX_PAGE_ROWS = 8  # findings for each image in the HTML report
_MAX_PRINTED_ROWS = 10


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    scan.add_scan_arguments(parser, 'audit', split='train', top=100)
    description = 'write the missing boxes of at least this score as ignore regions for training'
    parser.add_argument('--ignore-missing', type=float, metavar='SCORE', help=description)
    args = scan.parse_scan_arguments(parser, 'audit')
    if (score := args.ignore_missing) is not None and not MIN_LISTED_SCORE <= score <= 1:
        parser.error(f'--ignore-missing must be from {MIN_LISTED_SCORE} to 1, got {score}.')
    return args


def _find_label_errors(model: BaseModel, sample: BaseDataElement) -> Iterator[Finding]:
    if inference.has_map_prediction(sample):
        return find_region_errors(sample, inference.get_ignore_index(model))
    # An RPN gives every box the label 0.
    if inference.has_box_prediction(sample) and not is_stock_instance(model, 'mmdet.models.RPN'):
        return find_box_errors(sample)
    raise ValueError(
        'The audit requires a model that predicts the classes of boxes or of a 2-D label map, '
        f'got a {type(model).__name__} that predicts neither.'
    )


def _print_summary(ranking: Ranking) -> None:
    rows = []
    for _, entry in islice(ranking, _MAX_PRINTED_ROWS):
        if findings := entry['findings']:
            cells = (findings[0][key] or '' for key in ('kind', 'label', 'suggestion'))
            rows.append((f'{entry["score"]:.2f}', *cells, entry['path']))
    if rows:
        print_table(['Score', 'Kind', 'Label', 'Suggestion', 'Image'], rows)
    else:
        print('No suspected label errors.')


@scan.exit_on_bad_input()
def main() -> None:
    args = _parse_arguments()
    dataset_scan = scan.DatasetScan(args)
    cfg, model = dataset_scan.cfg, dataset_scan.model
    is_detector = get_framework(cfg) == 'mmdet'
    if args.ignore_missing and not is_detector:
        raise ValueError(
            f'--ignore-missing requires a detector, got a {type(model).__name__}. Remove the flag.'
        )
    dataset = inference.build_dataset(cfg, args.split, as_evaluated=True)
    class_names = inference.get_class_names(cfg, dataset)
    json_path, page_path = args.out_dir / 'audit.json', args.out_dir / 'audit.html'
    regions_path = args.out_dir / 'ignore_regions.json'

    def draw_entries(ranking: Ranking) -> Iterator[tuple[dict, np.ndarray]]:
        for index, entry in islice(ranking, args.top):
            prediction = inference.predict_image(model, dataset, index, class_names)
            yield entry, draw_findings(prediction, entry['findings'][:_MAX_PAGE_ROWS])

    with closing(Ranking(class_names)) as ranking:
        for index, item in dataset_scan.iterate_samples(dataset):
            sample = inference.predict_item(model, item)
            findings = _find_label_errors(model, sample)
            ranking.add_image(index, inference.get_image_path(sample), findings)

        args.out_dir.mkdir(parents=True, exist_ok=True)
        # A config may reference the regions of a previous audit, so they stay unless replaced.
        replaced_regions = [regions_path] if args.ignore_missing else []
        scan.archive_previous_results([json_path, page_path, *replaced_regions])
        report.write_json(json_path, ranking)
        if args.ignore_missing:
            data_root = dataset.datasets[0].data_root or ''
            report.write_ignore_regions(regions_path, ranking, args.ignore_missing, data_root)
        report.write_page(
            page_path,
            draw_entries(ranking),
            title=Path(args.config).stem,
            class_names=class_names,
            image_count=dataset_scan.image_count,
            shown_count=min(args.top, dataset_scan.image_count),
            max_rows=_MAX_PAGE_ROWS,
        )
        _print_summary(ranking)
    print(f'Audited {dataset_scan.image_count} of {len(dataset)} images. Open {page_path}')
