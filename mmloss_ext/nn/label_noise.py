"""Label-noise suppression, which down-weights labels of unusually high loss for their class."""

import torch
from torch import Tensor

from .. import ops
from ..core.distributed import get_world_size, sum_across_ranks
from ..core.options import Options, option
from ..core.schedules import Schedule
from ..kernels import expr
from ..kernels.expr import Expr, where
from .running_statistics import StatefulModule

_MAX_CLASSES = 4096  # the state has a fixed size, as averaged models and checkpoints require
_MOMENTUM = 0.98
_SAMPLE_SIZE = 2**15  # approximate number of labels of a call that update the statistics
_INITIAL_PROBABILITY = 0.1
_MAX_SCALE = 10.0
_SUPPRESSED_BELOW = 0.5  # the monitor reports a label of lower confidence as `doubted`
MIN_OBJECT_SCORE = 0.3  # the lowest score at which a detector's background label is suppressed

NOISY_LABELS_OPTION = option(False, 'Down-weight the labels that are likely to be wrong.')
WARM_UP_OPTION = option(
    (0.02, 0.15), 'Fractions of training in which suppression ramps up.', at_least=0, at_most=1
)


def check_warm_up(options: Options) -> None:
    is_enabled = options.is_enabled('noisy_labels')
    options.reject_options_unless(is_enabled, 'noisy_labels=True', 'warm_up')
    options.require_in_order('warm_up')


def get_suppression_strength(options: Options, warm_up: tuple[float, float]) -> float:
    """Return 0 before `warm_up` and 1 after it, and interpolate linearly in between."""
    begin, end = map(float, warm_up)
    return options.evaluate_schedule('noisy_labels', Schedule(0.0, 1.0, begin, end)) if end else 1.0


class LabelNoiseOptions(Options):
    """The options of a detection miner that suppresses high-scoring background labels."""

    noisy_labels: bool = NOISY_LABELS_OPTION
    warm_up: tuple[float, float] = WARM_UP_OPTION

    def check(self) -> None:
        super().check()
        check_warm_up(self)

    def get_suppression_threshold(self, score: float | Tensor = MIN_OBJECT_SCORE) -> float | Tensor:
        """Return the score above which background is suppressed. It falls from 1 to `score`."""
        return 1 - (1 - score) * get_suppression_strength(self, self.warm_up)


def _compute_confidence(nll: Expr, threshold: Expr, strength: Expr) -> Expr:
    return expr.exp(-strength * expr.minimum(expr.maximum(nll - threshold, 0), 12))


def _compute_weight(nll: Expr, threshold: Expr, scale: Expr, strength: Expr) -> Expr:
    return _compute_confidence(nll, threshold, strength) * scale


def _compute_moment(nll: Expr, threshold: Expr, strength: Expr, row: Expr) -> Expr:
    """Rows 0 to 2 are 1, the confidence, and the confidence times p. A non-finite `nll` gives 0."""
    confidence = _compute_confidence(nll, threshold, strength)
    moment = where(row < 1, 1, confidence * where(row < 2, 1, expr.exp(-nll)))
    return where(nll < 1e30, moment, 0)


def _update_running_sum(running_sum: Expr, batch_sum: Expr, count: Expr) -> Expr:
    return where(count > 0, _MOMENTUM * running_sum + batch_sum, running_sum)


def _compute_class_table(count: Expr, confidence: Expr, probability: Expr, row: Expr) -> Expr:
    """From the running sums of a class, row 0 is its NLL threshold and row 1 its scale."""
    threshold = -expr.log((probability + 0.01 * _INITIAL_PROBABILITY) / (confidence + 0.01))
    return where(row < 1, threshold, expr.minimum((count + 1) / (confidence + 1), _MAX_SCALE))


class LabelConfidence(StatefulModule):
    """Weights of labels by their confidence, min(1, p / m)^strength.

    m is the running, confidence-weighted mean of p in the label's class. A label's weight is its
    confidence divided by the mean confidence of its class. So weight moves only within a class,
    and a class that is hard to learn keeps its total weight.
    """

    sums: Tensor  # (3, classes): the running sums of `_compute_moment`
    rows: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer('sums', torch.zeros(3, _MAX_CLASSES))
        self.register_buffer('rows', torch.arange(3.0)[:, None], persistent=False)

    def forward(
        self, nll: Tensor, classes: Tensor, num_classes: int, strength: float, kept: Tensor
    ) -> Tensor:
        """Return the weights of the `kept` labels. `classes` is -1 at ignored labels."""
        if num_classes > _MAX_CLASSES:
            raise ValueError(
                f'noisy_labels=True supports at most {_MAX_CLASSES} classes, got {num_classes}. '
                'Set noisy_labels=False.'
            )
        if self.sums.device != nll.device:
            self.to(nll.device)
        with self.replay_on_recomputation(nll, classes):
            sums = self.sums[:, :num_classes]
            tables = ops.map_formula(_compute_class_table, *sums, self.rows[:2]).to(nll.dtype)
            thresholds, scales = (ops.gather_by_group(table, classes) for table in tables)
            if self.is_training():
                stride = nll.numel() // _SAMPLE_SIZE | 1  # odd, so that it covers many columns
                *samples, labels = (x.flatten()[::stride] for x in (nll, thresholds, classes))
                moments = ops.map_formula(_compute_moment, *samples, strength, self.rows)
                labels = labels.expand(3, -1)
                observed = ops.sum_by_group(moments, labels, num_classes, batched=True)
                if self.sync_across_ranks and get_world_size() > 1:
                    observed = sum_across_ranks(observed)
                sums.copy_(ops.map_formula(_update_running_sum, sums, observed, observed[0]))
        if self.observer is not None:
            confidence = ops.map_formula(_compute_confidence, nll, thresholds, strength)
            self.observer((confidence < _SUPPRESSED_BELOW) & (classes >= 0))
        return ops.map_formula(_compute_weight, nll, thresholds, scales, strength, weight=kept)
