"""Generates small street scenes in the layout of Cityscapes."""

from pathlib import Path

import cv2
import numpy as np

HEIGHT, WIDTH = 64, 128
SPLIT_SIZES = {'train': 128, 'val': 32}
ROAD, BUILDING, POLE, SIGN, SKY, PERSON, CAR, VOID = 0, 2, 5, 7, 10, 11, 13, 255  # train ids
COLORS = {
    ROAD: (90, 90, 90),
    BUILDING: (90, 120, 150),
    POLE: (40, 50, 40),
    SIGN: (40, 200, 220),
    SKY: (220, 180, 130),
    PERSON: (60, 60, 200),
    CAR: (170, 70, 40),
    VOID: (20, 20, 20),
}


def _generate_label_map(rng: np.random.Generator) -> np.ndarray:
    """Road, sky and buildings fill most of a scene. Signs and people get about 1% each."""
    labels = np.full((HEIGHT, WIDTH), SKY, np.uint8)
    horizon = int(rng.integers(30, 40))
    labels[horizon:] = ROAD
    for left in rng.integers(0, WIDTH - 10, 4):
        labels[rng.integers(4, 24) : horizon, left : left + rng.integers(14, 32)] = BUILDING
    for label, height, width in (CAR, 10, 22), (PERSON, 14, 6), (POLE, 26, 4):
        bottom, left = int(rng.integers(horizon + 4, HEIGHT - 6)), int(rng.integers(WIDTH - width))
        labels[bottom - height : bottom, left : left + width] = label
        if label == POLE:
            cv2.circle(labels, (left + 2, bottom - height), 5, [SIGN], cv2.FILLED)
    labels[-3:] = VOID  # the ego vehicle's hood
    return labels


def write_cityscapes(root: Path) -> None:
    """Write the dataset under `root`. The output is deterministic."""
    rng = np.random.default_rng(0)
    for split, count in SPLIT_SIZES.items():
        images, annotations = (root / part / split / 'drawn' for part in ('leftImg8bit', 'gtFine'))
        images.mkdir(parents=True, exist_ok=True)
        annotations.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            labels = _generate_label_map(rng)
            image = rng.normal(0, 25, (HEIGHT, WIDTH, 3))
            for label, color in COLORS.items():
                image[labels == label] += rng.normal(color, 12)
            name = f'drawn_{index:06}_000019'
            pixels = image.clip(0, 255).astype(np.uint8)
            cv2.imencode('.png', pixels)[1].tofile(images / f'{name}_leftImg8bit.png')
            cv2.imencode('.png', labels)[1].tofile(annotations / f'{name}_gtFine_labelTrainIds.png')
