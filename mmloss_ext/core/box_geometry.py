"""The geometry of two boxes, for use in formulas."""

from collections.abc import Sequence

from ..kernels import expr
from ..kernels.expr import Expr, Value, where

EPS = 1e-12


def divide_or_zero(numerator: Value, denominator: Expr, eps: Value) -> Expr:
    """Divide, or return 0 with no gradient where `denominator <= eps`. NaN propagates."""
    return where(denominator <= eps, 0, numerator / denominator)


def _sort_endpoints(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """`minimum` and `maximum` would give a zero-width box no gradient."""
    return where(b < a, b, a), where(b < a, a, b)


class Axis:
    """The intervals of the two boxes along x or y. Swapped endpoints are sorted."""

    def __init__(self, pred: Sequence[Expr], target: Sequence[Expr]) -> None:
        low, high = _sort_endpoints(*pred)
        target_low, target_high = _sort_endpoints(*target)
        self.size, self.target_size = high - low, target_high - target_low
        self.low_shift, self.high_shift = low - target_low, high - target_high
        self.shift = 0.5 * (self.low_shift + self.high_shift)
        self.size_error = self.high_shift - self.low_shift
        self.hull = expr.maximum(high, target_high) - expr.minimum(low, target_low)
        self._overlap = expr.minimum(high, target_high) - expr.maximum(low, target_low)

    def compute_overlap(self, scale: Value) -> Expr:
        """Compute the intersection length after scaling both intervals about their centres."""
        if expr.as_expr(scale).equals_constant(1):
            return expr.maximum(self._overlap, 0)
        radius, target_radius = 0.5 * scale * self.size, 0.5 * scale * self.target_size
        high = expr.minimum(self.shift + radius, target_radius)
        return expr.maximum(high - expr.maximum(self.shift - radius, -target_radius), 0)


class BoxPair:
    """A predicted box and its target, each as (x1, y1, x2, y2).

    As a denominator, an area or a squared length of at most `eps` gives a ratio of 0.
    """

    def __init__(self, pred: Sequence[Expr], target: Sequence[Expr], eps: Value = EPS) -> None:
        self.eps = eps
        self.axes = x, y = Axis(pred[0::2], target[0::2]), Axis(pred[1::2], target[1::2])
        self._area_sum = x.size * y.size + x.target_size * y.target_size
        self.union = self._area_sum - x.compute_overlap(1) * y.compute_overlap(1)
        self.hull_area = x.hull * y.hull
        self.diagonal2 = x.hull**2 + y.hull**2
        self.distance2 = x.shift**2 + y.shift**2
        self.relative_distance2 = self.area_ratio(self.distance2, self.diagonal2)

    def area_ratio(self, numerator: Value, denominator: Expr) -> Expr:
        """Divide by an area or a squared length. The result is 0 where it is at most `eps`."""
        return divide_or_zero(numerator, denominator, self.eps)

    def length_ratio(self, numerator: Value, denominator: Expr) -> Expr:
        """Divide by a length. The result is 0 where it is at most `sqrt(eps)`."""
        return divide_or_zero(numerator, denominator, self.eps**0.5)

    def iou(self, scale: Value = 1) -> Expr:
        """Compute the IoU after scaling both boxes by `scale` about their centres."""
        x, y = self.axes
        intersection = x.compute_overlap(scale) * y.compute_overlap(scale)
        return self.area_ratio(intersection, scale**2 * self._area_sum - intersection)
