"""The record of one suspected label error."""

from typing import Literal, NamedTuple, get_args

Kind = Literal['missing', 'spurious', 'wrong class', 'misplaced']
KINDS = get_args(Kind)
Box = tuple[float, ...]  # x1, y1, x2, y2


class Finding(NamedTuple):
    """Its fields are the keys of a finding in `audit.json`."""

    kind: Kind
    label: int | None  # None for a missing box
    suggestion: int | None  # None for a spurious box
    score: float  # from 0 to 1
    box: Box  # in the pixels of the image file. For a region, its bounding box
    suggested_box: Box | None = None
    area: int | None = None  # of a region, in pixels
