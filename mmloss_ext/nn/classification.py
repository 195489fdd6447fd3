"""Classification losses with the calling conventions of detection heads."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss

from .. import ops
from ..core import focal, ghm
from ..core.class_table import ClassWeights, PerClass, get_class_table
from ..core.class_targets import Targets, compute_log_softmax, get_column_indices, read_targets
from ..core.options import Scheduled, option
from ..core.reduction import Count, Divisor, Reduction
from ..core.soft_targets import check_probabilities
from ..kernels import expr
from ..kernels.expr import Expr, Value, where
from ..ops.deferred_checks import defer_check
from ..ops.formula import Formula, Operand
from .base import GHMLoss, Loss
from .label_noise import MIN_OBJECT_SCORE, LabelNoiseOptions

IGNORE_INDEX = -100
_MIN_LABELS_TO_CHECK_BACKGROUND = 128


def _weight_nll(weight: Value, nll: Expr) -> Expr:
    """Return weight * nll, with 0 * inf = 0. The gradient is that of the plain product."""
    product = weight * nll
    return where(expr.abs(weight) <= 0, 0, expr.detach(product)) + expr.keep_gradient_only(product)


class _LogitScore(focal.Score):
    """A `Score` whose cross-entropy is 0 at (logit, target) = (-inf, 0) and (inf, 1)."""

    def compute_cross_entropy(self, target: Value) -> Expr:
        return _weight_nll(target, self.nll_p) + _weight_nll(1 - target, self.nll_q)


def create_score(pred: Expr, activated: bool) -> focal.Score:
    """Only logits need `_LogitScore`: the NLL of a probability is clamped to a finite value."""
    return (focal.Score if activated else _LogitScore).from_prediction(pred, activated)


def _encode_target(target: Expr, column: Expr, has_labels: bool) -> Expr:
    """Return the one-hot encoding of a label, or a soft target unchanged."""
    return where(target == column, 1, 0) if has_labels else target


def _compute_focal(
    pred: Expr, target: Expr, column: Expr, *alpha: Expr, has_labels: bool, options: 'ClsFocalLoss'
) -> Expr:
    parameters = (alpha[0], 1 - alpha[0], options.gamma) if alpha else (1, 1, options.gamma)
    if has_labels and not options.activated:
        loss = focal.compute_sigmoid_focal(pred, target == column, *parameters)
    else:
        score = create_score(pred, options.activated)
        soft_target = _encode_target(target, column, has_labels)
        loss = focal.compute_soft_sigmoid_focal(score, soft_target, *parameters)
    return where(target < 0, 0, loss) if has_labels else loss


def _compute_softmax_focal(score: Expr, weight: Expr, *, options: 'ClsFocalLoss') -> Expr:
    """`score` is p if `options.activated`, and -ln p otherwise."""
    nll = -focal.compute_log_probability(score) if options.activated else score
    return where(weight == 0, 0, weight * focal.compute_softmax_focal(nll, options.gamma))


def _compute_bce(
    logit: Expr,
    target: Expr,
    column: Expr,
    pos_weight: Value = 1,
    *,
    has_labels: bool,
    options: 'ClassificationLoss',
) -> Expr:
    smoothing = expr.as_expr(options.get_label_smoothing())
    if has_labels and smoothing.equals_constant(0):
        loss = focal.compute_sigmoid_focal(logit, target == column, pos_weight, 1, 0)
    else:
        smoothed = _encode_target(target, column, has_labels) * (1 - smoothing) + 0.5 * smoothing
        loss = pos_weight * _weight_nll(smoothed, expr.softplus(-logit))
        loss += _weight_nll(1 - smoothed, expr.softplus(logit))
    return where(target < 0, 0, loss) if has_labels else loss


def _compute_softmax_term(logit: Expr, normalizers: tuple, label: Expr, column: Expr) -> Expr:
    loss = ops.compute_cross_entropy_term(logit, normalizers, where(label == column, 1, 0))
    return where(label < 0, 0, loss)


def _compute_ghm_bin(pred: Expr, target: Expr, column: Expr, has_labels: bool, bins: int) -> Expr:
    difficulty = abs(expr.sigmoid(pred) - _encode_target(target, column, has_labels))
    position = ghm.compute_bin_position(difficulty, bins=bins)
    return where(target < 0, ghm.NO_BIN, position) if has_labels else position


def reduce_row_terms(
    formula: Formula,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: Reduction,
    count: Count,
) -> Tensor:
    """Reduce a softmax loss of `(N, C)` logits and `(N,)` targets that is a sum over the columns.

    `formula` receives a logit, its row's softmax normalizers and target, and its column index.
    """
    normalizers = ops.compute_row_normalizers(pred)
    operands = pred, normalizers, target.unsqueeze(1), get_column_indices(pred)
    weight = None if weight is None else weight.unsqueeze(1)
    losses = reduction.reduce_formula(formula, *operands, weight=weight, count=count)
    return losses.sum(1) if reduction.kind == 'none' else losses


def _compute_row_losses(
    log_p: Tensor, target: Tensor, weights: Tensor | None, smoothing: float | Tensor
) -> Tensor:
    """Return the unreduced cross-entropy of log-probabilities, given the class `weights`."""
    if isinstance(smoothing, Tensor):  # torch accepts only a float; the loss is linear in it
        plain, uniform = (_compute_row_losses(log_p, target, weights, x) for x in (0.0, 1.0))
        return (1 - smoothing) * plain + torch.where(smoothing > 0, smoothing * uniform, 0)
    if target.is_floating_point():
        if smoothing:
            target = target * (1 - smoothing) + smoothing / log_p.shape[1]
        if weights is not None:
            target = target * weights.view(-1, *[1] * (log_p.ndim - 2))
        # Mask log_p where the target is 0, to avoid 0 * -inf. A target's gradient needs the rest.
        mask = target + log_p.isfinite() if target.requires_grad else target
        return -(ops.threshold_to_zero(log_p, mask.detach(), 0) * target).sum(1)
    if smoothing:
        return cross_entropy(
            log_p, target, weights, ignore_index=-1, reduction='none', label_smoothing=smoothing
        )
    if log_p.ndim == 2 and not log_p.is_contiguous():  # avoids a copy of the column-major layout
        log_p, target = log_p.T[None], target[None]
        return nll_loss(log_p, target, weights, ignore_index=-1, reduction='none').squeeze(0)
    return nll_loss(log_p, target, weights, ignore_index=-1, reduction='none')


def _check_default_background(labels: Tensor, valid: Tensor, background: int) -> None:
    """Defer an error if the labels have the distribution of torchvision's RoIs.

    There label 0 is the background and fills at least 3/4 of a large batch. As positives, they
    would all be kept, and so would all negatives.
    """
    valid_count = valid.sum()
    zero_count = (valid & (labels == 0)).sum()
    is_mostly_zero = (4 * zero_count >= 3 * valid_count) & (zero_count < valid_count)
    defer_check(
        is_mostly_zero & (valid_count >= _MIN_LABELS_TO_CHECK_BACKGROUND),
        f'{{}} labels, at least 3/4 of the batch, are 0, but background=None means the label '
        f'{background}, so nothing is mined. Set background=0 if 0 is the background, as in '
        f'torchvision, or else background={background}.',
        lambda: zero_count,
    )


class ClassificationLoss(Loss):
    """Base class of the classification losses."""

    use_sigmoid: bool = option(False, 'Apply a sigmoid to each class instead of a softmax.')
    ignore_index: int | None = option(IGNORE_INDEX, 'Rows with this label are excluded.')

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Divisor | None = None,
        reduction_override: str | None = None,
        ignore_index: int | None = None,
    ) -> Tensor:
        """Compute one loss per element with a sigmoid, or per row with a softmax, and reduce.

        pred: With a sigmoid, the classes are the last dimension, and the label C is the
            background. With a softmax they are dimension 1, as in torch.
        target: Labels, or values in [0, 1] with the shape of `pred`.
        avg_factor: Replaces the divisor of the mean, which is the number of non-ignored losses.
        """
        arguments = pred, target, weight, avg_factor, reduction_override
        return self.dispatch_loss(*arguments, ignore_index=ignore_index)

    def compute_loss(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None,
        reduction: Reduction,
        ignore_index: int | None = None,
    ) -> Tensor:
        targets = self.parse_targets(pred, target, weight, ignore_index)
        return self.compute_from_targets(pred, targets, reduction)

    def parse_targets(
        self, pred: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int | None
    ) -> Targets:
        """The call's `ignore_index` takes precedence over the option."""
        if ignore_index is None:
            ignore_index = IGNORE_INDEX if self.ignore_index is None else self.ignore_index
        return read_targets(pred, target, weight, self.use_sigmoid, ignore_index)

    def compute_from_targets(self, pred: Tensor, targets: Targets, reduction: Reduction) -> Tensor:
        return self.compute_cross_entropy(pred, targets, reduction)

    def expand_class_option(self, name: str, pred: Tensor) -> Tensor | None:
        """Return the option `name` as one value per class of `pred`, or None if it is unset."""
        if name not in self.OPTIONS or (values := getattr(self, name)) is None:
            return None
        column_count = pred.shape[-1 if self.use_sigmoid else 1]
        table = get_class_table(values, pred.device, torch.promote_types(pred.dtype, torch.float32))
        if table.shape not in ((), (column_count,)):
            raise ValueError(
                f'{name} has {table.numel()} values, expected {column_count}. Pass one per column '
                'of pred. In a RoI head or with a softmax, the last column is the background.'
            )
        return table.expand(column_count)

    def reduce_sigmoid_formula(
        self, formula: Formula, pred: Tensor, targets: Targets, reduction: Reduction, *args: Operand
    ) -> Tensor:
        """Reduce `formula(pred, target, column, *args, has_labels=..., options=...)`."""
        kwargs = dict(self.get_formula_kwargs(), has_labels=not targets.soft, weight=targets.weight)
        operands = pred, *targets.operands, *args
        return reduction.reduce_formula(formula, *operands, count=targets.divisor, **kwargs)

    def get_label_smoothing(self) -> float:
        return 0

    def compute_cross_entropy(self, pred: Tensor, targets: Targets, reduction: Reduction) -> Tensor:
        """Apply the options `class_weight` and `label_smoothing`, if the class has them."""
        class_weight = self.expand_class_option('class_weight', pred)
        if self.use_sigmoid:
            args = () if class_weight is None else (class_weight,)
            return self.reduce_sigmoid_formula(_compute_bce, pred, targets, reduction, *args)
        smoothing = self.get_label_smoothing()
        target, weight, count = targets.values, targets.weight, targets.divisor
        is_dense = targets.soft or isinstance(smoothing, Tensor) or smoothing > 0
        is_fused = pred.ndim == 2 and not is_dense and ops.get_backend(pred).IS_FUSED
        is_default_mean = reduction.kind == 'mean' and reduction.avg_factor is None
        if class_weight is not None and not targets.soft and (is_fused or is_default_mean):
            label_weight = ops.gather_by_group(class_weight, target)
            if is_default_mean:
                count = label_weight.sum()
            if is_fused:
                weight = label_weight if weight is None else weight * label_weight
        if is_fused:
            return reduce_row_terms(_compute_softmax_term, pred, target, weight, reduction, count)
        weight = None if weight is None else targets.get_valid_weight()
        log_p = compute_log_softmax(pred, targets, weight)
        target = target.to(log_p.dtype if targets.soft else torch.long)
        losses = _compute_row_losses(log_p, target, class_weight, smoothing)
        return reduction.reduce_losses(losses if weight is None else losses * weight, count)


class ClsFocalLoss(ClassificationLoss):
    """Sigmoid or softmax focal loss, on labels or soft targets, from logits or probabilities.

        loss = -alpha_t (1 - p_t)^gamma ln p_t

    With a sigmoid, p_t is p for a positive and 1 - p for a negative, and a soft target y gives
    BCE(p, y) (alpha y + (1 - alpha)(1 - y)) (y (1 - p) + (1 - y) p)^gamma, as in mmdet. With a
    softmax, p_t is the probability of the labelled class, and a soft target weights the classes.

    Shape:
        - pred: (..., C) with a sigmoid, or (N, C, ...) with a softmax.
        - target: labels, without the class dimension, or soft targets with the shape of pred.
        - output: a scalar. Unreduced, the shape of pred with a sigmoid, or (N, ...) with a softmax.

    Reference:
        Lin et al. 2017, arXiv 1708.02002.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import ClsFocalLoss
        >>> pred = torch.tensor([[2.0, -1.0], [0.5, -2.0]])
        >>> ClsFocalLoss()(pred, torch.tensor([0, 2]))  # the label 2 is the background
        tensor(0.0755)
    """

    use_sigmoid = option(True)
    gamma: Scheduled[float] = option(2.0, 'Exponent of 1 - p_t.', at_least=0)
    alpha: Scheduled[float | PerClass | None] = option(
        0.25, 'Positive weight, scalar or per class. Sigmoid negatives get 1 - alpha.', at_least=0
    )
    activated: bool = option(False, 'pred holds probabilities instead of logits.')

    def check(self) -> None:
        if self.use_sigmoid:
            self.require_at_most('alpha', 1)

    def compute_from_targets(self, pred: Tensor, targets: Targets, reduction: Reduction) -> Tensor:
        if self.activated:
            check_probabilities('pred', pred, 'For logits, set activated=False.')
        alpha = self.alpha
        if isinstance(alpha, (Sequence, Tensor)):
            alpha = self.expand_class_option('alpha', pred)
        if self.use_sigmoid:
            args = () if alpha is None else (alpha,)
            return self.reduce_sigmoid_formula(_compute_focal, pred, targets, reduction, *args)
        target, weight = targets.values, targets.get_valid_weight()
        factor = 1.0 if alpha is None else alpha
        if targets.soft:
            scores = pred if self.activated else -compute_log_softmax(pred, targets, weight)
            scores, factor = scores.movedim(1, -1), target.movedim(1, -1) * factor
            weight = None if weight is None else weight[..., None]
        elif self.activated:
            scores = pred.gather(1, target.long().clamp(min=0).unsqueeze(1)).squeeze(1)
        else:
            mask = targets.weight
            mask = None if mask is None or mask.requires_grad else mask.ne(0)
            masked = targets._replace(weight=mask)
            scores = self.compute_cross_entropy(pred, masked, Reduction('none'))
        if isinstance(factor, Tensor) and not targets.soft:
            factor = ops.gather_by_group(factor, target)
        kwargs: dict = self.get_formula_kwargs() | {'weight': weight, 'count': targets.divisor}
        losses = reduction.reduce_formula(_compute_softmax_focal, scores, factor, **kwargs)
        return losses.sum(-1) if targets.soft and reduction.kind == 'none' else losses


class ClsCrossEntropyLoss(ClassificationLoss):
    """Softmax or sigmoid cross-entropy with class weights and label smoothing.

        softmax: loss = -sum_c w_c y_c ln p_c,            y = (1 - s) target + s / C
        sigmoid: loss = -w_c y ln p - (1 - y) ln(1 - p),  y = (1 - s) target + s / 2

    Here w is `class_weight` and s is `label_smoothing`. A term whose target factor is 0 is 0, so a
    logit of -inf masks a class. Without `avg_factor`, the mean has the same divisor as in torch.

    Shape:
        - pred: (N, C, ...) with a softmax, or (..., C) with a sigmoid.
        - target: labels, without the class dimension, or soft targets with the shape of pred.
        - output: a scalar. Unreduced, (N, ...) with a softmax, or the shape of pred with a sigmoid.

    Reference:
        Label smoothing is that of the Inception-v3 paper.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import ClsCrossEntropyLoss
        >>> pred = torch.tensor([[2.0, -1.0, 0.0], [0.5, -2.0, 1.0]])
        >>> ClsCrossEntropyLoss(label_smoothing=0.1)(pred, torch.tensor([0, 2]))
        tensor(0.4789)
    """

    class_weight: ClassWeights | float = option(
        None, 'One weight per column, or a file. With a sigmoid, of positives only.', at_least=0
    )
    label_smoothing: Scheduled[float] = option(
        0.0, 'Fraction of the target that is replaced by a uniform one.', at_least=0, at_most=1
    )

    def get_label_smoothing(self) -> float:
        return self.label_smoothing


class ClsOhemLoss(LabelNoiseOptions, ClsCrossEntropyLoss):
    """Cross-entropy of the hardest examples: OHEM for an RPN or a one-stage head.

        loss = sum of the cross-entropy over the kept examples / number of kept examples

    The kept examples are the `num` of highest loss, or else all P positives and the
    max(neg_pos_ratio P, min_neg) negatives of highest loss. An example is a label, whose loss is
    summed over the classes, or one element of a soft target. `avg_factor` replaces the divisor.

    Shape:
        - pred: (N, C, ...) with a softmax, or (..., C) with a sigmoid.
        - target: labels, without the class dimension. A sigmoid also accepts soft targets.
        - output: a scalar. Unreduced, as in `ClsCrossEntropyLoss`, with 0 for dropped examples.

    Reference:
        Shrivastava et al. 2016, arXiv 1604.03540. `neg_pos_ratio` is SSD's hard negative mining.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import ClsOhemLoss
        >>> pred = torch.tensor([[1.0, 0.0], [2.0, 0.0], [-2.0, 0.0]])
        >>> loss = ClsOhemLoss(neg_pos_ratio=1, min_neg=0)
        >>> loss(pred, torch.tensor([0, 1, 1]))  # keeps the positive and the harder negative
        tensor(1.2201)
    """

    num: Scheduled[int | None] = option(None, 'Number of examples to keep, in total.', at_least=1)
    neg_pos_ratio: Scheduled[float | None] = option(
        None, 'Without num: negatives kept per positive. None means 3.', at_least=0
    )
    min_neg: Scheduled[int] = option(
        16, 'Minimum negative count, so that a level without positives is trained.', at_least=0
    )
    background: int | None = option(
        None, 'Label of negatives; by default the highest. In a soft target, negatives are 0.'
    )
    # Whether the caller's convention for the background label is unknown.
    _checks_background: ClassVar[bool] = True

    def check(self) -> None:
        super().check()
        if self.num is not None and self.neg_pos_ratio is not None:
            raise ValueError(
                f'num and neg_pos_ratio are mutually exclusive, got num={self.num} and '
                f'neg_pos_ratio={self.neg_pos_ratio}. Set one to None.'
            )
        self.reject_options_unless(self.num is None, 'num=None', 'min_neg')

    def compute_from_targets(self, pred: Tensor, targets: Targets, reduction: Reduction) -> Tensor:
        if targets.soft and not self.use_sigmoid:
            raise ValueError(
                f'target has the shape of pred, {tuple(pred.shape)}, but use_sigmoid=False expects '
                'labels. Pass labels, or set use_sigmoid=True.'
            )
        target, weight = targets.values, targets.get_valid_weight()
        losses = self.compute_cross_entropy(pred.detach(), targets, Reduction('none'))
        valid = torch.ones_like(target, dtype=torch.bool) if weight is None else weight > 0
        if targets.columns is not None:
            losses, valid = losses.sum(-1, keepdim=True), valid.any(-1, keepdim=True)
        candidates = valid = valid.expand_as(losses)
        background = self.background
        if background is None:
            background = pred.shape[-1] if self.use_sigmoid else pred.shape[1] - 1
            if self._checks_background and not self.use_sigmoid and self.num is None:
                _check_default_background(target, valid, background)
        positives = valid & (target != (0 if targets.soft else background))
        if self.noisy_labels:
            background_column = None if targets.soft else background
            candidates = valid & ~self._find_noisy(pred.detach(), background_column, positives)
        if self.num is not None:
            keep = ops.select_hardest_mask(losses, self.num, candidates)
        else:
            ratio: float | Tensor | None = self.neg_pos_ratio
            ratio = 3 if ratio is None else ops.cast_scalar(ratio, torch.float32)
            count = (positives.sum() * ratio).clamp(min=self.min_neg)
            keep = positives | ops.select_hardest_mask(losses, count, candidates & ~positives)
        if self.observer is not None:
            suppressed = [(valid & ~candidates).sum()] if self.noisy_labels else []
            self.observer(torch.stack([valid.sum(), keep.sum(), *suppressed]))
        if reduction.avg_factor is None and reduction.kind == 'mean':
            reduction = reduction._replace(avg_factor=keep.sum())
        kept_targets = targets._replace(weight=keep if weight is None else weight * keep)
        return self.compute_cross_entropy(pred, kept_targets, reduction)

    def _find_noisy(self, pred: Tensor, background: int | None, positives: Tensor) -> Tensor:
        """Mask the negatives whose foreground score exceeds the mean of this call's positives.

        With `background=None`, each element is an example. Without positives, the mean is NaN and
        the mask is empty.
        """
        dim = -1 if self.use_sigmoid else 1
        scores = pred if self.use_sigmoid else pred.float().softmax(1)
        if background is not None:
            if 0 <= background < pred.shape[dim]:
                scores = scores.clone()
                scores.select(dim, background).fill_(-torch.inf)
            scores = scores.amax(dim, keepdim=self.use_sigmoid)
        scores = scores.float().sigmoid() if self.use_sigmoid else scores
        mean_score = torch.where(positives, scores, 0).sum() / positives.sum()
        threshold = self.get_suppression_threshold(mean_score.clamp(min=MIN_OBJECT_SCORE))
        return ~positives & (scores > threshold)


class ClsGHMLoss(GHMLoss, ClassificationLoss):
    """GHM-C: cross-entropy in which every difficulty bin has the same total weight.

        loss = sum_i CE_i / (count of the bin of i) / number of non-empty bins

    The difficulty is |p - y| with a sigmoid, and 1 - p of the labelled class with a softmax. The
    mean has this divisor only: `avg_factor` is unused.

    Shape:
        - pred: (..., C) with a sigmoid, or (N, C, ...) with a softmax.
        - target: labels, without the class dimension, or soft targets with the shape of pred.
        - output: a scalar. Unreduced, the shape of pred with a sigmoid, or (N, ...) with a softmax.

    Reference:
        Li et al. 2019, arXiv 1811.05181.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import ClsGHMLoss
        >>> pred = torch.tensor([[2.0, -2.0], [0.5, -2.0]])
        >>> ClsGHMLoss(bins=10)(pred, torch.tensor([0, 2]))
        tensor(0.5505)
    """

    use_sigmoid = option(True)

    def compute_from_targets(self, pred: Tensor, targets: Targets, reduction: Reduction) -> Tensor:
        detached = targets._replace(values=targets.values.detach(), weight=None)
        if self.use_sigmoid:
            arguments = _compute_ghm_bin, pred.detach(), *detached.operands
            positions = ops.map_formula(*arguments, has_labels=not targets.soft, bins=self.bins)
        else:
            nll = self.compute_cross_entropy(pred.detach(), detached, Reduction('none'))
            labels = 0.0 if targets.soft else targets.values
            positions = ops.map_formula(ghm.compute_nll_bin_position, nll, labels, bins=self.bins)
        smooth = self.get_count_smoother()
        weight, reduction = reduction.apply_ghm(positions, targets.weight, self.bins, smooth)
        return self.compute_cross_entropy(pred, targets._replace(weight=weight), reduction)
