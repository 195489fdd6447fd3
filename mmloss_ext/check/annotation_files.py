"""Reads what COCO and VOC annotation files say, independently of the datasets that load them."""

import json
import os
import random
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from mmengine.dataset import BaseDataset

from .label_validator import LabelError, describe_missing_file
from .split_lists import read_split_list, read_utf8_text

MAX_FILE_BYTES = 8 << 20  # a larger annotation file would delay the start of a run
_EXCERPT_ARRAY_BYTES = 2 << 20
_EXCERPT_IMAGE_COUNT = 500
_ARRAY_SEPARATOR = re.compile(r'[\s,]*')


class FileObject(NamedTuple):
    """An annotated object. `flag` is the field that excludes it from training, if any.

    `defect` says why mmdet would drop it, and how to correct that.
    """

    location: str
    image_id: int | str
    class_name: str
    flag: str | None
    defect: str | None = None
    category_id: int | None = None


@dataclass
class AnnotationFile:
    """`excerpt` is the text of a smaller file in the same format, if only that part was read."""

    objects: list[FileObject]
    excerpt: str | None


@contextmanager
def wrap_parse_errors(location: str, format_name: str) -> Iterator[None]:
    errors = ElementTree.ParseError, AttributeError, KeyError, RecursionError, TypeError, ValueError
    try:
        yield
    except errors as error:
        cause = f'the field {error} is missing' if isinstance(error, KeyError) else str(error)
        problem = f'{location} is not a valid {format_name} annotation'
        raise LabelError(f'{problem}: {cause}. Correct the file.') from error


def _read_array_start(text: mmap, name: str) -> list[dict]:
    """The first elements of the JSON array under the key `name`."""
    elements: list[dict] = []
    if match := re.search(rb'"%s"\s*:\s*\[' % name.encode(), text):
        window = text[match.end() : match.end() + _EXCERPT_ARRAY_BYTES].decode(errors='ignore')
        decoder = json.JSONDecoder()
        offset = 0
        with suppress(ValueError):  # at the end of the array or of the window
            while separator := _ARRAY_SEPARATOR.match(window, offset):
                element, offset = decoder.raw_decode(window, separator.end())
                elements.append(element)
    return elements


def read_coco_content(path: str, read_all: bool) -> tuple[dict, bool]:
    """The content, and whether it is complete. Of a large file, only some images are read."""
    with wrap_parse_errors(path, 'COCO'):
        if read_all or os.path.getsize(path) <= MAX_FILE_BYTES:
            return {'annotations': []} | json.loads(read_utf8_text(path)), True
        with open(path, 'rb') as file, mmap(file.fileno(), 0, access=ACCESS_READ) as text:
            names = 'images', 'annotations', 'categories'
            images, annotations, categories = (_read_array_start(text, name) for name in names)
        annotated_ids = {annotation['image_id'] for annotation in annotations}
        images.sort(key=lambda image: image['id'] not in annotated_ids)
        images = images[:_EXCERPT_IMAGE_COUNT]
        image_ids = {image['id'] for image in images}
        annotations = [x for x in annotations if x['image_id'] in image_ids]
    return {'images': images, 'annotations': annotations, 'categories': categories}, False


def require_unique_ids(path: str, content: dict, array_name: str) -> None:
    with wrap_parse_errors(f'{path} ({array_name!r})', 'COCO'):
        counts = Counter(element['id'] for element in content[array_name])
    if repeated_ids := [value for value, count in counts.items() if count > 1]:
        raise LabelError(
            f"{path} has several {array_name!r} with 'id' {repeated_ids[0]!r}, and pycocotools "
            "keeps only the last. Give each a unique 'id', from 1."
        )


def _describe_coco_defect(annotation: dict, image: dict | None) -> str | None:
    if image is None:
        return "an 'image_id' that 'images' lacks. Add the image, or correct the id"
    numbers_by_field = {
        'bbox': annotation['bbox'],
        'area': [annotation['area']],
        'width': [image['width']],
        'height': [image['height']],
    }
    for name, values in numbers_by_field.items():
        for value in values:
            if not isinstance(value, int | float):
                raise TypeError(f'{name!r} has {value!r}, expected a number')
    left, top, width, height = annotation['bbox']
    is_inside = -width < left < image['width'] and -height < top < image['height']
    if min(width, height) < 1 or not is_inside:
        return (
            "a 'bbox' that is under 1 pixel or outside the image. Write [x, y, width, height] "
            "with coordinates in pixels, and check the image's 'width' and 'height'"
        )
    if annotation['area'] <= 0:
        return "an 'area' of 0 or less. Set it to the mask's area, or to width * height"
    return None


def _iter_coco_objects(path: str, content: dict) -> Iterator[FileObject]:
    with wrap_parse_errors(path, 'COCO'):
        names = {category['id']: category['name'] for category in content['categories']}
        images = {image['id']: image for image in content['images']}
        image_ids = [annotation['image_id'] for annotation in content['annotations']]
    ids_by_text = {str(image_id): image_id for image_id in images}
    for image_id, annotation in zip(image_ids, content['annotations'], strict=True):
        location = f'{path} (image {image_id!r})'
        with wrap_parse_errors(location, 'COCO'):
            if image_id not in images and str(image_id) in ids_by_text:
                raise LabelError(
                    f"{path} has 'image_id' {image_id!r} for the image with 'id' "
                    f'{ids_by_text[str(image_id)]!r}. Write both as integers.'
                )
            for segment in annotation.get('segments_info', [annotation]):  # a panoptic file's
                if (category_id := segment['category_id']) not in names:
                    problem = f"{location} has category_id {category_id!r}, which 'categories'"
                    raise LabelError(f'{problem} lacks. Add the category, or correct the id.')
                flag = next((name for name in ('iscrowd', 'ignore') if segment.get(name)), None)
                defect = _describe_coco_defect(segment, images.get(image_id))
                yield FileObject(location, image_id, names[category_id], flag, defect, category_id)


def read_coco_file(dataset: BaseDataset, read_all: bool) -> AnnotationFile:
    path = dataset.ann_file
    content, is_complete = read_coco_content(path, read_all)
    objects = list(_iter_coco_objects(path, content))
    # Repeated entries for one image are harmless.
    images = {(image['id'], image.get('file_name')): image for image in content['images']}
    require_unique_ids(path, {'images': images.values()}, 'images')
    if dataset.ANN_ID_UNIQUE:
        require_unique_ids(path, content, 'annotations')
    return AnnotationFile(objects, None if is_complete else json.dumps(content))


def _get_text(element: ElementTree.Element, name: str) -> str:
    if not (text := element.findtext(name)):
        raise KeyError(name)
    return text


def _iter_voc_objects(path: str, image_id: str, classes: list[str]) -> Iterator[FileObject]:
    with wrap_parse_errors(path, 'VOC'):
        root = ElementTree.parse(path).getroot()
        if root.find('size') is not None:
            int(_get_text(root, 'size/width'))
            int(_get_text(root, 'size/height'))
        for element in root.findall('object'):
            name = _get_text(element, 'name')
            is_difficult = False
            if name in classes:
                is_difficult = bool(int(element.findtext('difficult', '0')))
                for corner in 'xmin', 'ymin', 'xmax', 'ymax':
                    float(_get_text(element, f'bndbox/{corner}'))
            yield FileObject(path, image_id, name, 'difficult' if is_difficult else None)


def read_voc_files(dataset: BaseDataset, read_all: bool) -> AnnotationFile:
    image_ids = read_split_list(dataset.ann_file)
    excerpt = None
    if not read_all and len(image_ids) > _EXCERPT_IMAGE_COUNT:
        image_ids = random.Random(0).sample(image_ids, _EXCERPT_IMAGE_COUNT)
        excerpt = '\n'.join(image_ids)
    classes = dataset.metainfo.get('classes') or []
    objects: list[FileObject] = []
    for image_id in image_ids:
        path = os.path.join(dataset.sub_data_root, dataset.ann_subdir, f'{image_id}.xml')
        if not Path(path).is_file():
            raise LabelError(describe_missing_file(path, dataset.ann_file))
        objects += _iter_voc_objects(path, image_id, classes)
    return AnnotationFile(objects, excerpt)
