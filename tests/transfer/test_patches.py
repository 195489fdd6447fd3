"""Windows, labels and average precision, compared with exact arithmetic."""

import random
from fractions import Fraction
from itertools import pairwise, product

import pytest
import torch

from mmloss_ext.transfer.metric import compute_average_precision
from mmloss_ext.transfer.patches import UNKNOWN, GroundTruthBoxes, PatchRule, compute_image_labels

BACKGROUND = 3


def create_boxes(*rows):
    """Each row is a box, a label and whether it is ignored."""
    values = torch.tensor(rows, dtype=torch.float64).reshape(-1, 6)
    return GroundTruthBoxes(values[:, :4], values[:, 4].long(), values[:, 5].bool())


@pytest.mark.parametrize('overlap', [0.5, 0.75])
@pytest.mark.parametrize('size', [(375, 500), (500, 333), (64, 64), (17, 301), (3, 2), (1, 1)])
def test_windows_are_squares_that_overlap_and_cover_the_image(size, overlap):
    rule = PatchRule(overlap=overlap)
    windows = rule.generate_windows(*size)
    sides = windows[:, 2:] - windows[:, :2]
    assert torch.equal(sides[:, 0], sides[:, 1])
    assert len(windows.unique(dim=0)) == len(windows)
    assert set(sides[:, 0].tolist()) == {max(round(min(size) / s), 1) for s in rule.scales}
    for side in sides.unique().tolist():
        corners = windows[sides[:, 0] == side, :2]
        lefts, tops = (sorted(set(column)) for column in corners.T.tolist())
        assert len(corners) == len(lefts) * len(tops)
        for starts, length in zip((tops, lefts), size, strict=True):
            assert (starts[0], starts[-1] + side) == (0, length)
            assert all(b - a <= max(side * (1 - overlap), 1) for a, b in pairwise(starts))


@pytest.mark.parametrize(
    ('rows', 'label'),
    [
        ([], BACKGROUND),
        ([(0, 0, 4, 5, 1, 0)], 1),  # exactly 0.2 of the patch
        ([(0, 0, 4, 4.9, 1, 0)], UNKNOWN),
        ([(4, 0, 14, 10, 2, 0)], 2),  # exactly 0.6 of the box
        ([(4.1, 0, 14.1, 10, 2, 0)], UNKNOWN),
        ([(10, 0, 20, 10, 1, 0)], BACKGROUND),  # a shared edge
        ([(5, 5, 5, 5, 1, 1)], BACKGROUND),
        ([(0, 0, 9, 9, 0, 0), (5, 5, 5, 9, 1, 1)], 0),
        ([(0, 0, 9, 9, 1, 1)], UNKNOWN),
        ([(0, 0, 5, 9, 1, 0), (5, 0, 9, 9, 1, 0)], UNKNOWN),
        ([(0, 0, 9, 9, 1, 0), (1, 1, 2, 2, 0, 1)], UNKNOWN),  # contains a small, difficult object
        ([(0, 0, 9, 9, 1, 0), (9, 9, 20, 20, 0, 0)], 1),  # slightly overlaps another
    ],
)
def test_assigns_label_to_single_patch(rows, label):
    window = torch.tensor([[0, 0, 10, 10]])
    assert PatchRule().assign_labels(window, create_boxes(*rows), BACKGROUND).tolist() == [label]


def get_pixel_set(left, top, right, bottom):
    return set(product(range(left, right), range(top, bottom)))


def compute_reference_label(window, rows, second_share):
    patch = get_pixel_set(*window)
    intersecting = [(box, *row[4:]) for row in rows if (box := get_pixel_set(*row[:4])) & patch]
    for index, (box, label, ignored) in enumerate(intersecting):
        intersection = len(box & patch)
        is_match = 5 * intersection >= len(patch) and 5 * intersection >= 3 * len(box)
        others = [other for other, *_ in intersecting[:index] + intersecting[index + 1 :]]
        is_unique = all(Fraction(len(other & patch), len(other)) < second_share for other in others)
        if is_match and is_unique and not ignored:
            return label
    return UNKNOWN if intersecting else BACKGROUND


@pytest.mark.parametrize('second_share', [Fraction(0), Fraction(3, 5)])
def test_labels_match_reference_on_random_boxes(second_share):
    rng, seen = random.Random(0), set()
    rule = PatchRule([1, 2, 4], second_share=float(second_share))
    windows = rule.generate_windows(20, 24)
    for _ in range(30):
        rows = []
        for _ in range(rng.randrange(5)):
            x, y, w, h = (rng.randrange(limit) for limit in (14, 10, 11, 11))
            rows.append((x, y, x + w, y + h, rng.randrange(3), rng.random() < 0.2))
        expected = [compute_reference_label(w, rows, second_share) for w in windows.tolist()]
        assert rule.assign_labels(windows, create_boxes(*rows), BACKGROUND).tolist() == expected
        seen.update(expected)
    assert seen == {UNKNOWN, 0, 1, 2, BACKGROUND}


def test_image_label_is_unknown_if_all_class_objects_are_ignored():
    rows = [(0, 0, 1, 1, label, ignored) for label, ignored in [(0, 0), (0, 1), (1, 1)]]
    assert compute_image_labels(create_boxes(*rows), 3).tolist() == [1, UNKNOWN, 0]


@pytest.mark.parametrize('seed', range(8))
def test_average_precision_matches_reference_with_ties(seed):
    rng = random.Random(seed)
    positive = [True] * 10 + [False] * rng.randrange(30)
    scores = [rng.randrange(1 + seed**2) / 64 for _ in positive]
    curve = []
    for threshold in set(scores):
        retrieved = [hit for hit, score in zip(positive, scores, strict=True) if score >= threshold]
        curve.append((sum(retrieved), Fraction(sum(retrieved), len(retrieved))))
    best = [max(precision for hits, precision in curve if hits >= n) for n in range(11)]
    inputs = torch.tensor(scores), torch.tensor(positive)
    assert compute_average_precision(*inputs) == pytest.approx(sum(best[1:]) / 10, abs=1e-12)
    assert compute_average_precision(*inputs, '11points') == pytest.approx(
        sum(best) / 11, abs=1e-12
    )
