"""Generates a small detection dataset in the layout of PASCAL VOC."""

from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np

SIZE = 96
SPLIT_SIZES = {'trainval': 256, 'test': 64}
CLASS_FRACTIONS = {'disc': 0.65, 'square': 0.25, 'triangle': 0.1}

Box = tuple[int, int, int, int]


def _draw_shape(image: np.ndarray, name: str, box: Box, color: list[int]) -> None:
    left, top, right, bottom = box
    center_x = (left + right) // 2
    if name == 'disc':
        axes = (right - left) // 2, (bottom - top) // 2
        cv2.ellipse(image, (center_x, (top + bottom) // 2), axes, 0, 0, 360, color, cv2.FILLED)
    elif name == 'square':
        cv2.rectangle(image, (left, top), (right, bottom), color, cv2.FILLED)
    else:
        cv2.fillPoly(image, [np.array([(center_x, top), (right, bottom), (left, bottom)])], color)


def _generate_scene(rng: np.random.Generator) -> tuple[np.ndarray, list[tuple[str, Box]]]:
    """One to three shapes, each in its own quadrant, among lines that are hard negatives."""
    image = rng.integers(20, 90, (SIZE, SIZE, 3), dtype=np.uint8)
    for _ in range(4):
        start, end = rng.integers(0, SIZE, (2, 2)).tolist()
        cv2.line(image, start, end, rng.integers(60, 256, 3).tolist(), 2)
    half = SIZE // 2
    objects = []
    for quadrant in rng.permutation(4)[: rng.integers(1, 4)].tolist():
        name = str(rng.choice(list(CLASS_FRACTIONS), p=list(CLASS_FRACTIONS.values())))
        width, height = (2 * rng.integers(11, 20, 2)).tolist()
        left = quadrant % 2 * half + int(rng.integers(half - width))
        top = quadrant // 2 * half + int(rng.integers(half - height))
        box = left, top, left + width, top + height
        _draw_shape(image, name, box, rng.integers(130, 256, 3).tolist())
        objects.append((name, box))
    return image, objects


def _add_fields(parent: ElementTree.Element, **fields: object) -> ElementTree.Element:
    for tag, value in fields.items():
        ElementTree.SubElement(parent, tag).text = str(value)
    return parent


def _build_annotation(file_name: str, objects: list[tuple[str, Box]]) -> ElementTree.ElementTree:
    root = _add_fields(ElementTree.Element('annotation'), filename=file_name)
    _add_fields(ElementTree.SubElement(root, 'size'), width=SIZE, height=SIZE, depth=3)
    for name, box in objects:
        node = _add_fields(ElementTree.SubElement(root, 'object'), name=name, difficult=0)
        # VOC coordinates are 1-based.
        corners = {k: v + 1 for k, v in zip(('xmin', 'ymin', 'xmax', 'ymax'), box, strict=True)}
        _add_fields(ElementTree.SubElement(node, 'bndbox'), **corners)
    return ElementTree.ElementTree(root)


def write_voc(root: Path) -> None:
    """Write the dataset under `root/VOC2007`. The output is deterministic."""
    images, annotations, lists = (
        root / 'VOC2007' / name for name in ('JPEGImages', 'Annotations', 'ImageSets/Main')
    )
    for directory in (images, annotations, lists):
        directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for split, count in SPLIT_SIZES.items():
        names = [f'{split}_{index:04}' for index in range(count)]
        for name in names:
            image, objects = _generate_scene(rng)
            cv2.imencode('.jpg', image)[1].tofile(images / f'{name}.jpg')
            _build_annotation(f'{name}.jpg', objects).write(annotations / f'{name}.xml')
        (lists / f'{split}.txt').write_text('\n'.join(names) + '\n')
