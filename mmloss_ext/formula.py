"""Base classes and operations for a custom loss that is one formula.

The loss is differentiated automatically, fused on every backend, and usable in a config.
docs/formulas.md has more examples, and the limits.
"""

from .core.box_geometry import BoxPair
from .core.options import Scheduled, option
from .framework_bases import LOSS_NAME_DOC, DetBoxLoss
from .kernels.expr import (
    Expr,
    atan,
    detach,
    exp,
    log,
    log1p,
    maximum,
    minimum,
    sigmoid,
    sign,
    softplus,
    sqrt,
    where,
)
from .nn.box_iou import Box
from .nn.pixel.base import PixelFormulaLoss

__all__ = [
    'Box',
    'BoxLoss',
    'BoxPair',
    'Expr',
    'PixelLoss',
    'Scheduled',
    'atan',
    'detach',
    'exp',
    'log',
    'log1p',
    'maximum',
    'minimum',
    'option',
    'sigmoid',
    'sign',
    'softplus',
    'sqrt',
    'where',
]


class PixelLoss(PixelFormulaLoss):
    """Base of a custom segmentation loss: options as fields, and a method `formula(self, nll)`.

        loss = mean of formula(-ln p) over the valid pixels

    p is the probability of a pixel's true class. A soft target gives the expectation of the formula
    over the classes.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) targets from 0 to 1.
        Result: a scalar, or (N, ...) with reduction='none'.

    Reference:
        docs/formulas.md lists the operations and the limits of a formula.

    Example:
        >>> import torch
        >>> from mmloss_ext import formula
        >>> class PolyLoss(formula.PixelLoss):
        ...     epsilon: float = 2.0
        ...     def formula(self, nll):
        ...         return nll + self.epsilon * (1 - formula.exp(-nll))
        >>> PolyLoss(epsilon=1)(torch.zeros(1, 2, 4, 4), torch.zeros(1, 4, 4, dtype=torch.long))
        tensor(1.1931)
    """

    loss_name: str = option('loss_formula', LOSS_NAME_DOC)


class BoxLoss(DetBoxLoss):
    """Base of a custom box loss: options as fields, and a method `formula(self, pred, target)`.

        loss = mean of formula(pred, target) over the pairs of boxes

    Shape:
        pred, target: (N, 4) boxes as (x1, y1, x2, y2).
        Result: a scalar, or (N,) with reduction='none'.

    Reference:
        docs/formulas.md lists the operations and the limits of a formula.

    Example:
        >>> import torch
        >>> from mmloss_ext import formula
        >>> class SquaredIoULoss(formula.BoxLoss):
        ...     def formula(self, pred, target):
        ...         return 1 - formula.BoxPair(pred, target).iou() ** 2
        >>> SquaredIoULoss()(torch.tensor([[0.0, 0, 2, 1]]), torch.tensor([[0.0, 0, 2, 2]]))
        tensor(0.7500)
    """
