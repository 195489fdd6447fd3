"""Compares the objects that a detector receives with those in the annotation files."""

import difflib
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

from ..det.ignore_regions import LoadIgnoreRegions
from . import annotation_files, coco_categories
from .annotation_files import AnnotationFile, FileObject
from .config_tree import Entry, get_option_name, walk_config
from .data_sources import VOC_LAYOUT, DataSource, list_sources
from .label_validator import (
    LabelError,
    LabelValidator,
    format_size,
    list_records,
)
from .sample_loader import Sample, SampleLoader, build_dataset

_MAX_ATTEMPT_COUNT = 200  # random crops and filters may drop the objects of many images
_MAX_DROPPED_FRACTION = 0.01  # the public datasets have a few degenerate boxes
_MAX_PROTRUDING_FRACTION = 1 / 3  # some datasets annotate the hidden parts of objects
_SIZE_TOLERANCE = 0.01


def _list_output_labels(sample: Sample) -> list[int]:
    instances = [output.get('gt_instances') for output in sample.outputs]
    return [label for x in instances if x and 'labels' in x for label in x.labels.tolist()]


def _list_training_labels(record: dict) -> list[int]:
    instances = record.get('instances', ())
    return [x['bbox_label'] for x in instances if 'bbox_label' in x and not x.get('ignore_flag')]


def _load_until_labelled(loader: SampleLoader, indices: list[int]) -> list[int] | None:
    """The labels of the first sample that has any. None if the output has an unknown format."""
    for index in islice(cycle(indices), _MAX_ATTEMPT_COUNT):
        sample = loader.load_sample(index)
        if labels := _list_output_labels(sample):
            return labels
        instances = [output.get('gt_instances') for output in sample.outputs]
        if not sample.is_dropped and not any(x is not None and 'labels' in x for x in instances):
            return None
    return []


def _describe_misspelling(item: FileObject, expected: str) -> str:
    return (
        f'{item.location} has an object of class {item.class_name!r}, which would be dropped: '
        f'the config expects {expected!r}. Use the same spelling in both.'
    )


def _describe_exclusion(objects: list[FileObject]) -> str | None:
    """The most common reason that `objects` are not trained on."""
    flag_text = '{0!r} set, so they are ignored. Set {0!r} to 0 for ordinary objects'
    reasons = [x.defect or (x.flag and flag_text.format(x.flag)) for x in objects]
    if not (counts := Counter(filter(None, reasons))):
        return None
    [(reason, count)] = counts.most_common(1)
    location = objects[reasons.index(reason)].location
    return f'{count} of {len(objects)} objects, such as one in {location}, have {reason}.'


@dataclass
class BoxValidator(LabelValidator):
    """mmdet silently drops the objects of unlisted classes, which may be intended for a subset.

    `unlisted_objects` has the first object of each such class. `size_mismatches` describes the
    images, among `sample_count`, whose size is not the annotated one.
    """

    unlisted_objects: dict[str, FileObject] = field(default_factory=dict)
    size_mismatches: list[str] = field(default_factory=list)
    sample_count: int = 0

    @cached_property
    def heads(self) -> list[Entry]:
        model = self.cfg.get('model') or {}
        nodes = [] if self.is_open_vocabulary else walk_config('model', model)
        names = ('model', 'bbox_head') if 'bbox_head' in str(model) else ('model', 'mask_head')
        return [
            (key, node)
            for key, node in nodes
            if get_option_name(key) in names and isinstance(node.get('num_classes'), int)
        ]

    def list_class_counts(self, source: DataSource) -> list[tuple[str, int]]:
        return self.select_stock_class_counts(self.heads)

    def _has_labels(self, source: DataSource) -> bool:
        """False for the unlabelled data of semi-supervised training."""
        return self.split != 'train' or bool(
            source.find_transform('LoadAnnotations')
            or source.find_transform('LoadPanopticAnnotations')
        )

    def create_loader(self, source: DataSource) -> SampleLoader:
        if not source.has_coco_file and source.layout != VOC_LAYOUT:
            return SampleLoader(self.cfg, self.split, source, build_dataset(source), False)
        read = (
            annotation_files.read_coco_file
            if source.has_coco_file
            else annotation_files.read_voc_files
        )
        file = read(source.lazy_dataset, self.read_all)
        try:
            return self._load_file(source, file)
        except LabelError:
            if file.excerpt is None:
                raise
        # The rest of the file may refute what the excerpt suggests.
        return self._load_file(source, read(source.lazy_dataset, True))

    def _load_file(self, source: DataSource, file: AnnotationFile) -> SampleLoader:
        if file.excerpt is None:
            dataset = build_dataset(source)
        else:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, Path(source.ann_file).name)
                path.write_text(file.excerpt, 'utf-8')
                dataset = build_dataset(source, str(path))
        loader = SampleLoader(self.cfg, self.split, source, dataset, file.excerpt is not None)
        if self._has_labels(source):
            self._check_class_names(loader, file.objects)
            if source.has_coco_file:
                self._check_class_indices(loader, file.objects)
            self._check_object_count(loader, file.objects)
            self._check_boxes(loader)
            if source.has_coco_file:
                self._check_box_format(loader)
        if loader.is_excerpt and not len(dataset):
            raise LabelError(f'The excerpt of {source.ann_file} has no image.')
        return loader

    def _check_class_names(self, loader: SampleLoader, objects: list[FileObject]) -> None:
        if not loader.source.layout:  # such a dataset may select its categories by id
            return
        classes = loader.source.classes
        first_objects = {item.class_name: item for item in reversed(objects)}
        absent_names = [name for name in classes if name not in first_objects]
        classes_by_spelling = {str(name).casefold(): name for name in classes}
        # A class may well be absent from an evaluation split, or from one part of a split.
        is_all_training_data = self.split == 'train' and len(list_sources(self.cfg, 'train')) == 1
        for name in sorted(first_objects.keys() - set(classes), key=str):
            item = self.unlisted_objects.setdefault(name, first_objects[name])
            if expected := classes_by_spelling.get(str(name).strip().casefold()):
                raise LabelError(_describe_misspelling(item, expected))
            similar_names = difflib.get_close_matches(str(name), absent_names, 1, 0.8)
            if is_all_training_data and similar_names:
                raise LabelError(_describe_misspelling(item, similar_names[0]))

    def _check_class_indices(self, loader: SampleLoader, objects: list[FileObject]) -> None:
        source = loader.source
        classes = source.classes
        labels = loader.dataset.cat2label
        names = {item.category_id: item.class_name for item in objects}
        if loader.is_excerpt:  # a category may have objects in the rest of the file
            names = {x['id']: x['name'] for x in coco_categories.read_categories(source.ann_file)}
        for category_id, name in names.items():
            label = labels.get(category_id)
            if label is None or name not in classes or classes[label : label + 1] == (name,):
                continue
            if self._is_label_unchanged(loader, label):
                actual = repr(classes[label]) if label < len(classes) else 'out of range'
                raise LabelError(
                    f'objects of class {name!r} in {source.ann_file} get label {label}, which is '
                    f'{actual} in metainfo.classes, instead of {classes.index(name)}. '
                    f'{coco_categories.get_category_remedy(self.cfg, source.ann_file, classes)}'
                )

    def _is_label_unchanged(self, loader: SampleLoader, label: int) -> bool:
        """Whether an object that the dataset gives `label` reaches the model with it."""
        if not loader.has_third_party_code:
            return True
        for record in list_records(loader.dataset):
            if label in _list_training_labels(record):
                instances = [x for x in record['instances'] if x['bbox_label'] == label]
                probe = loader.select_record(record | {'instances': instances})
                labels = _load_until_labelled(probe, [0])
                return label in labels if labels else not probe.is_modified
        return False

    def _check_object_count(self, loader: SampleLoader, objects: list[FileObject]) -> None:
        source = loader.source
        classes = set(source.classes)
        listed_objects = [item for item in objects if item.class_name in classes]
        records = list_records(loader.dataset)
        if not any(map(_list_training_labels, records)):
            if listed_objects and all(item.defect or item.flag for item in listed_objects):
                raise LabelError(f'no object is left: {_describe_exclusion(listed_objects)}')
            if loader.is_excerpt and objects:
                raise LabelError(f'The excerpt of {source.ann_file} has no object.')
        defective_objects = [item for item in listed_objects if item.defect]
        if len(defective_objects) > _MAX_DROPPED_FRACTION * len(listed_objects):
            unflagged_objects = [item._replace(flag=None) for item in listed_objects]
            self.warnings.append(f'objects are dropped: {_describe_exclusion(unflagged_objects)}')

    def _check_boxes(self, loader: SampleLoader) -> None:
        for record in list_records(loader.dataset):
            for left, top, right, bottom in (x['bbox'] for x in record['instances']):
                if right < left or bottom < top:
                    raise LabelError(
                        f'{record.get("xml_path", loader.source.ann_file)} has a box of width '
                        f'{right - left} and height {bottom - top}, expected both >= 0. Order its '
                        'corners as (xmin, ymin, xmax, ymax).'
                    )

    def _check_box_format(self, loader: SampleLoader) -> None:
        """Corners that are read as a width and a height put about half of the boxes outside."""
        extents = [
            max(right / record['width'], bottom / record['height'])
            for record in list_records(loader.dataset)
            for _, _, right, bottom in (x['bbox'] for x in record['instances'])
            if record['width'] and record['height']
        ]
        count = sum(extent > 1 + _SIZE_TOLERANCE for extent in extents)
        if count > _MAX_PROTRUDING_FRACTION * len(extents):
            self.warnings.append(
                f'{count} of {len(extents)} boxes in {loader.source.ann_file} extend beyond their '
                "image. Write each 'bbox' as [x, y, width, height], not as two corners."
            )

    def check_sample(self, loader: SampleLoader, sample: Sample) -> None:
        record = sample.record
        if self.split == 'train' and (counts := self.list_class_counts(loader.source)):
            key, class_count = max(counts, key=lambda entry: entry[1])
            for label in _list_output_labels(sample):
                if not 0 <= label < class_count:
                    raise LabelError(
                        f'{record.get("img_path", "an image")} reaches the model with label '
                        f'{label}, but {key} is {class_count}. Correct the label or num_classes.'
                    )
        shape = record.get('height', 0), record.get('width', 0)
        if sample.is_modified or not all(shape) or not sample.image_shape:
            return
        if not self._has_labels(loader.source):
            return
        label_file = record.get('xml_path', loader.source.ann_file)
        self.check_orientation(loader.source, sample, shape, label_file)
        self.sample_count += 1
        sizes = zip(shape, sample.image_shape, strict=True)
        if any(abs(expected - actual) > _SIZE_TOLERANCE * actual for expected, actual in sizes):
            self.size_mismatches.append(
                f'{record["img_path"]} is {format_size(sample.image_shape)}, but its width and '
                f'height in {label_file} are {format_size(shape)}. Use the images that were '
                'annotated, or rescale the annotations and their sizes.'
            )

    def check_split(self, loaders: list[SampleLoader], is_complete: bool) -> None:
        if 2 * len(self.size_mismatches) > self.sample_count:
            raise LabelError(self.size_mismatches[0])
        self.warnings += self.size_mismatches[:1]
        has_all_sources = len(loaders) == len(list_sources(self.cfg, self.split))
        loaders = [loader for loader in loaders if self._has_labels(loader.source)]
        if self.split == 'train':
            for loader in loaders:
                self._check_pipeline_output(loader)
            self._check_ignore_regions(loaders)
        is_parsed = [x.source.has_coco_file or x.source.layout == VOC_LAYOUT for x in loaders]
        if loaders and has_all_sources and all(is_parsed):
            self._check_class_coverage(loaders)
            if len(loaders) == 1 and loaders[0].source.has_coco_file:
                self.warnings += coco_categories.check_coco_metrics(loaders[0], self.read_all)

    def _check_pipeline_output(self, loader: SampleLoader) -> None:
        records = list_records(loader.dataset)
        indices = [index for index, record in enumerate(records) if _list_training_labels(record)]
        if indices and _load_until_labelled(loader, indices) == []:
            raise LabelError(
                f'the pipeline drops or ignores every object of {loader.source.ann_file}, in '
                f'{_MAX_ATTEMPT_COUNT} samples. Check the limits of its filters and crops. With '
                "with_mask=True, each 'segmentation' needs 3 points, and an RLE poly2mask=True."
            )

    def _check_ignore_regions(self, loaders: list[SampleLoader]) -> None:
        nodes = [loader.source.find_transform('LoadIgnoreRegions') for loader in loaders]
        for file in {node['file'] for node in nodes if node}:
            regions = LoadIgnoreRegions(file)
            for loader, node in zip(loaders, nodes, strict=True):
                paths = (record['img_path'] for record in list_records(loader.dataset))
                if not node and (path := next(filter(regions.find_boxes, paths), None)):
                    raise LabelError(
                        f'{file} has regions for {path}, but {loader.source.key}.pipeline does not '
                        'read them. Add LoadIgnoreRegions to it, before LoadAnnotations.'
                    )

    def _check_class_coverage(self, loaders: list[SampleLoader]) -> None:
        source = loaders[0].source
        seen_names = {
            name
            for loader in loaders
            for record in list_records(loader.dataset)
            for label in _list_training_labels(record)
            for name in loader.dataset._metainfo['classes'][label : label + 1]
        }
        unlisted_names = list(self.unlisted_objects)[:5]
        location = self.unlisted_objects[unlisted_names[0]].location if unlisted_names else None
        if not seen_names and location:
            raise LabelError(
                f'no object has one of the classes {list(source.classes[:5])}: {location} and the '
                f"other annotations have {unlisted_names}. List those in the dataset's metainfo."
            )
        if any(loader.is_modified for loader in loaders):  # custom code may create the labels
            return
        if not seen_names and self.split == 'train':
            problem = f'the images that are loaded from {source.ann_file} have no object.'
            raise LabelError(f'{problem} Add objects, or check filter_cfg and indices.')
        if location:
            self.warnings.append(
                f'objects of the classes {unlisted_names} count as background, for example in '
                f"{location}. To detect them, add them to classes in the dataset's metainfo."
            )
        if source.layout and not any(loader.is_excerpt for loader in loaders):
            self.warn_about_absent_classes([x for x in source.classes if x not in seen_names])
