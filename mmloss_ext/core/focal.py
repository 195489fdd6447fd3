"""The focal loss formulas (Lin et al. 2017), shared by the pixel and the detection losses."""

from typing import NamedTuple

from ..kernels import expr
from ..kernels.expr import Expr, Value

_MIN_PROBABILITY = 1e-12


def compute_log_probability(p: Expr) -> Expr:
    """Compute ln max(p, 1e-12), with a non-zero gradient below that bound."""
    return expr.log(p + expr.detach(expr.maximum(p, _MIN_PROBABILITY) - p))


def _compute_nll(p: Expr) -> Expr:
    """Compute -ln p as torch's binary cross-entropy does: value <= 100 and |derivative| <= 1e12."""
    logarithm = expr.detach(expr.maximum(expr.log(expr.maximum(p, 0)), -100))
    return -(logarithm + expr.keep_gradient_only(compute_log_probability(p)))


class Score(NamedTuple):
    """A probability p and its complement q, each with its negative logarithm."""

    p: Expr
    q: Expr
    nll_p: Expr
    nll_q: Expr

    @classmethod
    def from_prediction(cls, pred: Expr, activated: bool = False) -> 'Score':
        """`pred` is a probability if `activated`, and otherwise a sigmoid logit."""
        if activated:
            return cls(pred, 1 - pred, _compute_nll(pred), _compute_nll(1 - pred))
        p, q = expr.sigmoid(pred), expr.sigmoid(-pred)
        return cls(p, q, expr.softplus(-pred), expr.softplus(pred))

    def compute_cross_entropy(self, target: Value) -> Expr:
        return target * self.nll_p + (1 - target) * self.nll_q


def compute_sigmoid_focal(
    logit: Expr, is_positive: Expr, positive_weight: Value, negative_weight: Value, gamma: Value
) -> Expr:
    """Compute -w (1 - p_t)^gamma ln p_t. With `gamma=0` it is the cross-entropy."""
    error_logit = logit * expr.where(is_positive, -1, 1)
    weight = expr.where(is_positive, positive_weight, negative_weight)
    return weight * expr.sigmoid(error_logit) ** gamma * expr.softplus(error_logit)


def compute_soft_sigmoid_focal(
    score: Score, target: Expr, positive_weight: Value, negative_weight: Value, gamma: Value
) -> Expr:
    """Compute the sigmoid focal loss of a target y in [0, 1], in mmdet's convention.

    BCE(p, y) (y w+ + (1 - y) w-) (y (1 - p) + (1 - y) p)^gamma
    """
    weight = target * positive_weight + (1 - target) * negative_weight
    error = target * score.q + (1 - target) * score.p
    return weight * error**gamma * score.compute_cross_entropy(target)


def compute_softmax_focal(nll: Expr, gamma: Value) -> Expr:
    """Compute (1 - p)^gamma nll, for the probability p = exp(-nll) of one class."""
    return (1 - expr.exp(-nll)) ** gamma * nll
