"""RoI selection for hard example mining. All functions expect RoIs sorted by descending loss."""

from typing import TYPE_CHECKING, TypeVar

from torch import Tensor

if TYPE_CHECKING:
    import numpy as np

Mask = TypeVar('Mask', Tensor, 'np.ndarray')


def _select_first(candidates: Mask, count: float | Mask, preferred: Mask | None) -> Mask:
    if preferred is None:
        return candidates & (candidates.cumsum(-1) <= count)
    first = _select_first(candidates & preferred, count, None)
    return first | _select_first(candidates & ~preferred, count - first.sum(), None)


def select_rois(
    foreground: Mask,
    num: int,
    *,
    pos_fraction: float | None = None,
    neg_pos_ub: float = -1,
    preferred: Mask | None = None,
) -> Mask:
    """Mask of the `num` hardest RoIs. The masks are tensors, or NumPy arrays.

    Args:
        foreground: (N,) bool.
        num: The maximum number of RoIs to keep.
        pos_fraction: The foreground quota, as a fraction of `num`. Background fills the
            remainder. With None, both are selected by rank only.
        neg_pos_ub: The maximum ratio of background to foreground RoIs. Negative: no limit.
        preferred: (N,) bool. These RoIs are selected before all others.
    """
    background = ~foreground
    if pos_fraction is None:
        positives = foreground & _select_first(foreground | background, num, preferred)
    else:
        positives = _select_first(foreground, int(num * pos_fraction), preferred)
    negatives = _select_first(background, num - positives.sum(), preferred)
    if neg_pos_ub >= 0:
        negatives = _select_first(negatives, neg_pos_ub * positives.sum().clip(min=1), preferred)
    return positives | negatives
