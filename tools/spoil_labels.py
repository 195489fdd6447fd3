"""Copy CamVid or BCCD with wrong training labels, for the studies in docs/choosing.md."""

import argparse
import random
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from scipy import ndimage

# The class that each class is confused with: Sky with Building, Building with Fence, and so on.
SIMILAR_CLASSES = 1, 7, 6, 4, 3, 1, 2, 1, 1, 10, 9
MIN_REGION_AREA = 200


def relabel_regions(
    labels: np.ndarray, kind: str, fraction: float, rng: random.Random
) -> np.ndarray:
    corrupted = labels.copy()
    for label in np.unique(labels[labels != 255]).tolist():
        regions, _ = ndimage.label(labels == label)
        others = [other for other in range(len(SIMILAR_CLASSES)) if other != label]
        for index in np.flatnonzero(np.bincount(regions.ravel())[1:] > MIN_REGION_AREA):
            if rng.random() < fraction:
                wrong_label = SIMILAR_CLASSES[label] if kind == 'similar' else rng.choice(others)
                corrupted[regions == index + 1] = wrong_label
    return corrupted


def delete_boxes(path: Path, fraction: float, rng: random.Random) -> None:
    """The first box of an image is never deleted."""
    root = ElementTree.parse(path).getroot()
    for box in root.findall('object')[1:]:
        if rng.random() < fraction:
            root.remove(box)
    ElementTree.ElementTree(root).write(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('source', type=Path)
    parser.add_argument('copy', type=Path, help='output directory; must not exist')
    parser.add_argument('kind', choices=['random', 'similar', 'deleted'])
    parser.add_argument('fraction', type=float, help='fraction of the regions or boxes to corrupt')
    parser.add_argument('--seed', type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    shutil.copytree(args.source, args.copy, copy_function=shutil.copyfile)
    if args.kind == 'deleted':
        for name in (args.copy / 'VOC2007/ImageSets/Main/train.txt').read_text().split():
            delete_boxes(args.copy / f'VOC2007/Annotations/{name}.xml', args.fraction, rng)
        return
    for path in sorted((args.copy / 'annotations/train').iterdir()):
        labels = relabel_regions(np.array(Image.open(path)), args.kind, args.fraction, rng)
        Image.fromarray(labels).save(path)


if __name__ == '__main__':
    main()
