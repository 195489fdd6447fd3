"""A logit and its target as formula inputs, for either activation and any target encoding."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from ..kernels import expr
from ..kernels.expr import Expr, Value, where
from .focal import Score


class Element(NamedTuple):
    logit: Expr  # under a softmax, the log-probability
    target: Expr
    is_sigmoid: bool
    is_hard: bool  # the target can only be 0 or 1

    @property
    def score(self) -> Score:
        if self.is_sigmoid:
            return Score.from_prediction(self.logit)
        p = expr.exp(self.logit)
        return Score(p, 1 - p, -self.logit, -expr.log1p(-p))

    def swap_classes(self) -> 'Element':
        """Return the element of the background class of a sigmoid."""
        return self._replace(logit=-self.logit, target=1 - self.target)

    def get_error_logit(self) -> Expr:
        """Return the sigmoid logit of predicting the opposite of the rounded target."""
        return where(self.target > 0.5, -self.logit, self.logit)

    def compute_expected_loss(
        self, loss: Callable[[Expr, Expr], Value], positive: Value, negative: Value
    ) -> Expr:
        """Compute the expectation of `loss(-ln p, 1 - p)` over the label distribution.

        The label is this class with probability `target`, and then has the weight `positive`.
        Otherwise it has the weight `negative` under a sigmoid, and belongs to another element under
        a softmax.
        """
        if self.is_sigmoid and self.is_hard:
            score = Score.from_prediction(self.get_error_logit())
            return where(self.target > 0.5, positive, negative) * loss(score.nll_q, score.p)
        score = self.score

        def compute_term(target: Expr, nll: Expr, error: Expr, weight: Value) -> Expr:
            return where((target == 0) & (nll == math.inf), 0, weight * target * loss(nll, error))

        positive_term = compute_term(self.target, score.nll_p, score.q, positive)
        if not self.is_sigmoid:
            return positive_term
        return positive_term + compute_term(1 - self.target, score.nll_q, score.p, negative)


def call_with_element(
    logit: Expr,
    target: Expr,
    *operands: Expr,
    function: Callable[..., Expr],
    encoding: Literal['index', 'mask', 'soft'],
    is_sigmoid: bool,
    **constants: object,
) -> Expr:
    """Adapt `function(element, *operands)` to `ops.map_channels` and `ops.sum_over_classes`.

    With `encoding='index'`, an extra first operand holds the class index of the channel.
    """
    if encoding == 'index':
        target = where(target == operands[0], 1, 0)
        operands = operands[1:]
    elif encoding == 'soft':  # rounding errors can exceed [0, 1]
        target = where(target < 0, 0, where(target > 1, 1, target))
    return function(Element(logit, target, is_sigmoid, encoding != 'soft'), *operands, **constants)
