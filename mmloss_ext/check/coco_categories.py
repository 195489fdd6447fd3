"""Validates how COCO categories map to class indices, and what `CocoMetric` reads."""

import os
from collections.abc import Sequence

from mmengine.config import Config

from .annotation_files import read_coco_content, require_unique_ids, wrap_parse_errors
from .data_sources import list_coco_metrics, list_sources
from .label_validator import LabelError, format_values, list_records
from .sample_loader import SampleLoader


def _select_names(categories: list[dict], classes: Sequence[str]) -> list[str]:
    """The class name of each index: mmdet keeps the listed categories, in the file's order."""
    return [category['name'] for category in categories if category['name'] in classes]


def read_categories(path: str) -> list[dict]:
    return read_coco_content(path, read_all=False)[0].get('categories', [])


def _has_same_order_everywhere(cfg: Config, names: list[str]) -> bool:
    sources = [x for split in ('train', 'val', 'test') for x in list_sources(cfg, split)]
    paths = {x.ann_file for x in sources if x.has_coco_file and os.path.isfile(x.ann_file)}
    return all(_select_names(read_categories(path), names) == names for path in paths)


def get_category_remedy(cfg: Config, path: str, classes: Sequence[str]) -> str:
    """How to make the categories in the file `path` match `classes`."""
    categories = read_categories(path)
    names = _select_names(categories, classes)
    if repeated_names := [name for name in classes if names.count(name) > 1]:
        ids = [x['id'] for x in categories if x['name'] == repeated_names[0]]
        return (
            f"The 'categories' with the ids {ids} are all named {repeated_names[0]!r}. Rename or "
            'delete the one without objects, such as a parent category, or merge them.'
        )
    if missing_names := [name for name in classes if name not in names]:
        return (
            f"The file's 'categories' lack {format_values(list(map(repr, missing_names)), 5)}. Add "
            'each at its index in classes, or correct classes in metainfo. The file has '
            f'{format_values([repr(category["name"]) for category in categories], 8)}.'
        )
    remedy = f"mmdet ignores the order of classes. Sort 'categories' in {path} into that order"
    if _has_same_order_everywhere(cfg, names):
        return f"{remedy}, or set classes={tuple(names)} in every dataset's metainfo."
    return f'{remedy}, and keep their ids.'


def _require_metric_classes(loader: SampleLoader, key: str, metric: dict, content: dict) -> None:
    # A panoptic dataset's instances are scored on a file that has only its thing classes.
    classes = loader.dataset.metainfo.get('thing_classes') or loader.source.classes
    categories = content['categories']
    if metric.get('sort_categories'):
        categories = sorted(categories, key=lambda category: category['id'])
    names = _select_names(categories, classes)
    for index, name in enumerate(classes):
        if names[index : index + 1] != [name]:
            actual = f'as {names[index]!r}' if index < len(names) else 'as no category'
            path = metric['ann_file']
            raise LabelError(
                f'{key} would score predictions of class {index}, {name!r}, {actual} of {path}. '
                f'{get_category_remedy(loader.cfg, path, classes)}'
            )


def _require_metric_images(loader: SampleLoader, key: str, path: str, content: dict) -> None:
    stems = {x['id']: _get_stem(x.get('file_name', '')) for x in content['images']}
    for record in list_records(loader.dataset):
        if stems.get(record['img_id']) not in ('', _get_stem(record['img_path'])):
            raise LabelError(
                f"{key}.ann_file={path!r} has no image {record['img_path']} with 'id' "
                f'{record["img_id"]!r}. Set it to the ann_file of the dataset, '
                f'{loader.source.ann_file!r}.'
            )


def _get_stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _list_scored_annotations(content: dict, classes: Sequence[str]) -> list[dict]:
    category_ids = {x['id'] for x in content['categories'] if x['name'] in classes}
    return [x for x in content['annotations'] if x['category_id'] in category_ids]


def _require_metric_fields(key: str, path: str, annotations: list[dict], has_masks: bool) -> None:
    for annotation in annotations:
        problem = f'{path} has an annotation (id {annotation["id"]!r}) without'
        if 'iscrowd' not in annotation:
            raise LabelError(f'{problem} \'iscrowd\', which {key} requires. Add "iscrowd": 0.')
        if has_masks and not annotation.get('segmentation'):
            raise LabelError(
                f"{problem} 'segmentation', which {key} requires for metric='segm'. Give each "
                "object a polygon or an RLE, or set metric='bbox'."
            )
        if not str(annotation['id']).lstrip('-').replace('.', '').isdigit():
            raise LabelError(f"{problem} a numeric 'id', which {key} requires. Number them from 1.")


def check_coco_metrics(loader: SampleLoader, read_all: bool) -> list[str]:
    """Compare the file of each `CocoMetric` with the split's only dataset. Returns warnings."""
    warnings = []
    for key, metric in list_coco_metrics(loader.cfg, loader.split):
        path = metric['ann_file']
        metric_names = str(metric.get('metric', 'bbox'))
        content, is_complete = read_coco_content(path, read_all)
        with wrap_parse_errors(path, 'COCO'):
            is_other_file = not os.path.samefile(path, loader.source.ann_file)
            if is_other_file and not is_complete:
                content, _ = read_coco_content(path, read_all=True)
            if is_other_file:
                _require_metric_images(loader, key, path, content)
            require_unique_ids(path, content, 'annotations')
            annotations = _list_scored_annotations(content, loader.source.classes)
            _require_metric_fields(key, path, annotations, has_masks='segm' in metric_names)
            if 'bbox' in metric_names or 'segm' in metric_names:  # proposals have no class
                _require_metric_classes(loader, key, metric, content)
        if any(annotation['id'] == 0 for annotation in annotations):
            warnings.append(
                f"{path} has an annotation with 'id' 0. pycocotools counts its detection as a "
                'false positive, which lowers mAP. Number the annotations from 1.'
            )
    return warnings
