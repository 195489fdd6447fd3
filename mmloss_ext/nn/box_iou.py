"""The IoU family of box losses."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from ..core.box_geometry import EPS, Axis, BoxPair, divide_or_zero
from ..core.distributed import get_world_size, sum_across_ranks
from ..core.options import Scheduled, option
from ..core.reduction import Reduction, align_weight
from ..kernels import expr
from ..kernels.expr import Expr, Value, where
from ..ops.formula import Columns, Formula, sum_formula
from .base import Loss, call_formula_method, create_shape_error

Box = tuple[Expr, Expr, Expr, Expr]
Kind = Literal['iou', 'giou', 'diou', 'ciou', 'eiou', 'siou', 'wiou', 'mpdiou', 'shape', 'nwd']

_MIN_LOG_MODE_IOU = 1e-6
_KIND_SPECIFIC_OPTIONS = {
    ('iou',): ['mode'],
    ('ciou',): ['aspect_gate'],
    ('siou', 'shape'): ['theta'],
    ('shape',): ['shape_scale'],
    ('wiou',): ['version', 'gamma', 'alpha', 'delta', 'momentum'],
    ('mpdiou',): ['image_size'],
    ('nwd',): ['constant'],
}


def _compute_aspect_penalty(pair: BoxPair, aspect_gate: bool) -> Expr:
    def compute_angle(width: Expr, height: Expr) -> Expr:
        """Return atan(width / height) - pi / 4, in a form that is finite at height 0."""
        return expr.atan(pair.length_ratio(width - height, width + height))

    x, y = pair.axes
    angle_error = compute_angle(x.target_size, y.target_size) - compute_angle(x.size, y.size)
    aspect = 4 / math.pi**2 * angle_error**2
    trade_off = expr.detach(divide_or_zero(aspect, expr.maximum(1 - pair.iou(), 0) + aspect, EPS))
    return (where(pair.iou() > 0.5, trade_off, 0) if aspect_gate else trade_off) * aspect


def _compute_size_penalty(pair: BoxPair, x_weight: Value, theta: Value) -> Expr:
    """Return the size term of SIoU and Shape-IoU. The weights of the two axes sum to 2."""

    def compute_axis_term(axis: Axis, weight: Value) -> Expr:
        error = pair.length_ratio(abs(axis.size_error), expr.maximum(axis.size, axis.target_size))
        return 0.5 * (1 - expr.exp(-weight * error)) ** theta

    x, y = pair.axes
    return compute_axis_term(x, x_weight) + compute_axis_term(y, 2 - x_weight)


def _compute_penalties(pair: BoxPair, options: 'BoxIoULoss') -> list[Expr]:
    """Return the terms that `options.kind` adds to the overlap term."""
    x, y = pair.axes
    match options.kind:
        case 'giou':
            return [pair.area_ratio(pair.hull_area - pair.union, pair.hull_area)]
        case 'diou':
            return [pair.relative_distance2]
        case 'ciou':
            return [pair.relative_distance2, _compute_aspect_penalty(pair, options.aspect_gate)]
        case 'eiou':
            size_terms = [pair.length_ratio(axis.size_error, axis.hull) ** 2 for axis in (x, y)]
            return [pair.relative_distance2, *size_terms]
        case 'siou':
            rate = 2 - pair.area_ratio(2 * abs(x.shift * y.shift), pair.distance2)
            offsets = (pair.length_ratio(axis.shift, axis.hull) for axis in (x, y))
            x_decay, y_decay = (expr.exp(-rate * offset**2) for offset in offsets)
            return [1 - 0.5 * (x_decay + y_decay), _compute_size_penalty(pair, 1, options.theta)]
        case 'shape':
            # Each axis is weighted by the other side: an error along the short side costs more.
            x_weight: Value = 1
            if not expr.as_expr(options.shape_scale).equals_constant(0):
                width, height = (axis.target_size**options.shape_scale for axis in (x, y))
                x_weight = 1 + divide_or_zero(height - width, height + width, 0)
            distance2 = x_weight * x.shift**2 + (2 - x_weight) * y.shift**2
            size_term = _compute_size_penalty(pair, x_weight, options.theta)
            return [pair.area_ratio(distance2, pair.diagonal2), size_term]
        case 'mpdiou':
            assert options.image_size is not None
            scale = 1 / sum(side * side for side in options.image_size)
            distances2 = x.low_shift**2 + y.low_shift**2, x.high_shift**2 + y.high_shift**2
            return [scale * distance2 for distance2 in distances2]
    return []


def _compute_overlap_term(pair: BoxPair, options: 'BoxIoULoss') -> Expr:
    if options.kind == 'nwd':
        x, y = pair.axes
        distance = (pair.distance2 + 0.25 * (x.size_error**2 + y.size_error**2)) ** 0.5
        return 1 - expr.exp(-options.power / options.constant * distance)
    iou = pair.iou(options.inner_ratio)
    if options.mode == 'log':
        return -options.power * expr.log(expr.maximum(iou, _MIN_LOG_MODE_IOU))
    return 1 - iou ** (options.power * (2 if options.mode == 'square' else 1))


def _compute_wiou_gain(pair: BoxPair, statistics: Sequence[Expr], options: 'BoxIoULoss') -> Expr:
    gain = expr.exp(pair.area_ratio(pair.distance2, expr.detach(pair.diagonal2)))
    if options.version == 1:
        return gain
    outlier_degree = divide_or_zero(expr.detach(1 - pair.iou()), statistics[0], EPS)
    if options.version == 2:
        return gain * outlier_degree**options.gamma
    decay = expr.exp(expr.log(options.get_wiou_base()) * (options.delta - outlier_degree))
    return gain * outlier_degree * decay / options.delta


def _compute_detached_iou(pred: Box, target: Box, *, options: 'BoxIoULoss') -> Expr:
    return expr.detach(BoxPair(pred, target).iou())


def _compute_focal_weight(pred: Box, target: Box, *, options: 'BoxIoULoss') -> Expr:
    return expr.detach(BoxPair(pred, target, options.eps).iou() ** options.focal_gamma)


class BoxFormulaLoss(Loss):
    """Base class of the losses that are a formula of two boxes, each (..., 4) as (x1, y1, x2, y2).

    `weight` has shape (...), or (..., 4), which is averaged over the last dimension. A pair with
    weight 0 is not read. A mean divides by `avg_factor`, or else by the number of pairs.
    """

    def formula(self, pred: Box, target: Box) -> Value:
        """Return the loss of one pair."""
        raise NotImplementedError(f'{type(self).__name__} must define formula(pred, target).')

    def compute_statistics(self, pred: Tensor, target: Tensor, weight: Tensor | None) -> list:
        """Return scalar tensors of the whole batch, which `formula` receives after the boxes."""
        return []

    def compute_loss(
        self, pred: Tensor, target: Tensor, weight: Tensor | None, reduction: Reduction
    ) -> Tensor:
        if pred.shape != target.shape or pred.shape[-1:] != (4,):
            raise create_shape_error(pred, target, 'one shape (..., 4), as (x1, y1, x2, y2)')
        if weight is not None and weight.ndim >= pred.ndim:
            align_weight(weight, pred.shape)  # validates the shape
            weight = (weight if weight.is_floating_point() else weight.float()).mean(-1)
        weight = align_weight(weight, pred.shape[:-1])
        operands = Columns(pred), Columns(target), *self.compute_statistics(pred, target, weight)
        kwargs: dict = self.get_formula_kwargs() | {'weight': weight, 'count': pred.numel() // 4}
        return reduction.reduce_formula(call_formula_method, *operands, **kwargs)


class BoxIoULoss(BoxFormulaLoss):
    """IoU, GIoU, DIoU, CIoU, EIoU, SIoU, WIoU, MPDIoU, Shape-IoU or NWD on decoded boxes.

    Let dx, dy, dw and dh be the differences of the centres and sizes, d^2 = dx^2 + dy^2, U the
    union's area, and cw, ch, c and C the enclosing box's width, height, diagonal and area:

        iou:    1 - IoU
        giou:   1 - IoU + (C - U) / C
        diou:   1 - IoU + d^2 / c^2
        ciou:   diou + a v,  v = 4 / pi^2 (difference of atan(w / h))^2,  a = v / (1 - IoU + v)
        eiou:   diou + dw^2 / cw^2 + dh^2 / ch^2
        siou:   1 - IoU + (2 - exp(-g dx^2 / cw^2) - exp(-g dy^2 / ch^2) + S) / 2,
                g = 2 - 2 |dx dy| / d^2,  S = sum over w, h of (1 - exp(-|dw| / max w))^theta
        shape:  diou + S / 2, with the two axes weighted according to `shape_scale`
        wiou:   r exp(d^2 / c^2) (1 - IoU),  b = (1 - IoU) / running mean of (1 - IoU),
                r = 1 (version 1), b^gamma (2) or b / (delta alpha^(b - delta)) (3)
        mpdiou: 1 - IoU + sum of the two squared corner distances / squared image diagonal
        nwd:    1 - exp(-sqrt(d^2 + (dw^2 + dh^2) / 4) / constant)

    CIoU's a and WIoU's b and c are detached. A box with swapped corners is treated as the
    rectangle that the two points span.

    Shape:
        - pred, target: (..., 4) as (x1, y1, x2, y2).
        - weight: (...), or (..., 4), which is averaged over the last dimension.
        - output: a scalar, or (...) if unreduced.

    Reference:
        arXiv 1902.09630 (GIoU), 1911.08287 (DIoU, CIoU), 2101.08158 (EIoU), 2205.12740 (SIoU),
        2301.10051 (WIoU), 2307.07662 (MPDIoU), 2312.17663 (Shape-IoU), 2110.13389 (NWD),
        2110.13675 (Alpha-IoU) and 2311.02877 (Inner-IoU).

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import BoxIoULoss
        >>> pred = torch.tensor([[10.0, 10.0, 50.0, 40.0]])
        >>> BoxIoULoss(kind='diou')(pred, torch.tensor([[20.0, 15.0, 70.0, 65.0]]))
        tensor(0.8137)
    """

    kind: Kind = option('giou', 'The IoU variant.')
    power: Scheduled[float] = option(1, 'Alpha-IoU: exponent of IoU and each penalty.', above=0)
    focal_gamma: Scheduled[float] = option(
        0, 'Focal-EIoU: weight each pair by its detached IoU to this power.', at_least=0
    )
    focal_normalize: bool = option(True, 'Scale the focal weights to mean 1, as in the paper.')
    inner_ratio: Scheduled[float] = option(
        1, 'Inner-IoU: scale both boxes about their centres for the IoU term.', above=0
    )
    eps: Scheduled[float] = option(EPS, 'Areas up to this value are treated as 0.', above=0)
    mode: Literal['linear', 'square', 'log'] = option(
        'linear', "For 'iou': 1 - IoU, 1 - IoU^2 or -ln IoU."
    )
    aspect_gate: bool = option(False, "For 'ciou': no aspect term if IoU <= 0.5, as in mmdet.")
    theta: Scheduled[float] = option(4, "For 'siou', 'shape': size term exponent.", above=0)
    shape_scale: Scheduled[float] = option(
        0, "For 'shape': exponent of the target's sides in the axis weights.", at_least=0
    )
    version: Literal[1, 2, 3] = option(3, "For 'wiou': the Wise-IoU version.")
    gamma: Scheduled[float] = option(0.5, 'Wise-IoU v2: exponent of the outlier degree.', above=0)
    alpha: Scheduled[float] = option(1.9, 'Wise-IoU v3: base of the decay.', above=0)
    delta: Scheduled[float] = option(3, 'Wise-IoU v3: outlier degree with gain 1.', above=0)
    momentum: Scheduled[float] = option(
        0.01, "Wise-IoU: each call's weight in the running mean of 1 - IoU.", at_least=0, at_most=1
    )
    image_size: tuple[float, float] | None = option(
        None, "For 'mpdiou': image width and height, in box units.", above=0
    )
    constant: Scheduled[float] = option(12.8, "For 'nwd': distance scale, in box units.", above=0)

    def check(self) -> None:
        for kinds, names in _KIND_SPECIFIC_OPTIONS.items():
            condition = f'kind={" or ".join(map(repr, kinds))}'
            self.reject_options_unless(self.kind in kinds, condition, *names)
        self.reject_options_unless(self.version == 2, 'version=2', 'gamma')
        self.reject_options_unless(self.version == 3, 'version=3', 'alpha', 'delta')
        self.reject_options_unless(self.version > 1, 'version=2 or 3', 'momentum')
        self.reject_options_unless(self.kind != 'nwd', "a kind other than 'nwd'", 'inner_ratio')
        is_focal = self.is_enabled('focal_gamma')
        self.reject_options_unless(is_focal, 'focal_gamma > 0', 'focal_normalize')
        if self.kind == 'mpdiou' and self.image_size is None:
            raise ValueError("kind='mpdiou' requires image_size, got None. Pass (width, height).")

    def on_options_changed(self) -> None:
        super().on_options_changed()
        mean = getattr(self, 'running_mean', None)
        mean = torch.ones(()) if mean is None else mean
        self.running_mean: Tensor | None
        self.register_buffer('running_mean', mean if self.has_outlier_gain() else None)

    def get_wiou_base(self) -> float:
        return self.alpha

    def has_outlier_gain(self) -> bool:
        return self.kind == 'wiou' and self.version > 1

    def formula(self, pred: Box, target: Box, *statistics: Expr) -> Expr:
        """`statistics` holds Wise-IoU's mean and then the focal scale, each only if it is used."""
        pair = BoxPair(pred, target, self.eps)
        loss = _compute_overlap_term(pair, self)
        penalties = _compute_penalties(pair, self)
        for penalty in penalties:
            loss += penalty**self.power
        if self.kind == 'wiou':
            loss *= _compute_wiou_gain(pair, statistics, self)
        loss *= _compute_focal_weight(pred, target, options=self)
        if len(statistics) > int(self.has_outlier_gain()):
            loss *= statistics[-1]
        if penalties:
            return loss
        # An infinite box can have a finite loss, but its gradient would be 0 * inf.
        x, y = pair.axes
        extent = (x.size + x.target_size) + (y.size + y.target_size)
        return where(extent == math.inf, expr.detach(loss), loss)

    def compute_statistics(self, pred: Tensor, target: Tensor, weight: Tensor | None) -> list:
        """The focal scale is 0 if no pair overlaps."""
        is_focal = self.focal_normalize and self.is_enabled('focal_gamma')
        if not (is_focal or self.has_outlier_gain()):
            return []
        count: int | Tensor = pred.numel() // 4
        if weight is not None:
            weight = weight.detach()
            dtype = torch.promote_types(pred.dtype, torch.float32)
            count = weight.expand(pred.shape[:-1]).sum(dtype=dtype)
        boxes = Columns(pred.detach()), Columns(target.detach())

        def sum_pairs(formula: Formula) -> Tensor:
            return sum_formula(formula, *boxes, weight=weight, **self.get_formula_kwargs())

        statistics = []
        if self.has_outlier_gain():
            with self.replay_on_recomputation(pred, target):
                statistics.append(self._update_mean_loss(sum_pairs, count, pred.device))
        if is_focal:
            statistics.append((count / sum_pairs(_compute_focal_weight)).nan_to_num(0, 0))
        return statistics

    def _update_mean_loss(
        self, sum_pairs: Callable[[Formula], Tensor], count: int | Tensor, device: torch.device
    ) -> Tensor:
        """Return Wise-IoU's running mean of 1 - IoU, or the batch mean in the functional form.

        A call without foreground, or with a non-finite IoU, does not update the mean. The result
        is a copy, because the next call may update the buffer before this call's backward pass.
        """
        if self.running_mean is None or not self.is_stateful:
            return 1 - sum_pairs(_compute_detached_iou) / count
        mean = self.running_mean = self.running_mean.to(device)
        if self.is_training():
            iou_sum = sum_pairs(_compute_detached_iou)
            if self.sync_across_ranks and get_world_size() > 1:
                iou_sum, count = sum_across_ranks(torch.stack([iou_sum, 0 * mean + count]))
            mean += self.momentum * (1 - iou_sum / count - mean).nan_to_num(0, 0, 0)
        return mean.clone()


class EfficientIoULoss(BoxIoULoss):
    """Efficient IoU loss. mmdet's `EIoULoss` is a different loss, Extended IoU.

        loss = 1 - IoU + d^2 / c^2 + dw^2 / cw^2 + dh^2 / ch^2

    Here d is the distance of the centres, dw and dh are the differences of the sizes, and cw, ch
    and c are the enclosing box's width, height and diagonal.

    Shape:
        - pred, target: (..., 4) as (x1, y1, x2, y2).
        - output: a scalar, or (...) if unreduced.

    Reference:
        Zhang et al. 2021, arXiv 2101.08158.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import EfficientIoULoss
        >>> pred = torch.tensor([[10.0, 10.0, 50.0, 40.0]])
        >>> EfficientIoULoss()(pred, torch.tensor([[20.0, 15.0, 70.0, 65.0]]))
        tensor(0.9737)
    """

    kind = option('eiou')


class FocalEIoULoss(EfficientIoULoss):
    """Efficient IoU loss that gives more weight to boxes with a high IoU.

        loss = sum_i w_i EIoU_i / sum_i w_i,  w = detached IoU^focal_gamma

    Here EIoU is `EfficientIoULoss`. The loss is 0 if no pair overlaps.

    Shape:
        - pred, target: (..., 4) as (x1, y1, x2, y2).
        - output: a scalar, or (...) if unreduced.

    Reference:
        Zhang et al. 2021, arXiv 2101.08158.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import FocalEIoULoss
        >>> pred = torch.tensor([[10.0, 10.0, 50.0, 40.0], [22.0, 18.0, 68.0, 55.0]])
        >>> FocalEIoULoss()(pred, torch.tensor([[20.0, 15.0, 70.0, 65.0]]).repeat(2, 1))
        tensor(0.6149)
    """

    focal_gamma = option(0.5)


class AlphaIoULoss(BoxIoULoss):
    """Power form of an IoU loss.

        loss = 1 - IoU^alpha + sum of penalty^alpha over the penalties of `kind`

    `BoxIoULoss` lists the penalties. The default, kind='iou', has none.

    Shape:
        - pred, target: (..., 4) as (x1, y1, x2, y2).
        - output: a scalar, or (...) if unreduced.

    Reference:
        He et al. 2021, arXiv 2110.13675.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import AlphaIoULoss
        >>> pred = torch.tensor([[22.0, 18.0, 68.0, 55.0]])
        >>> AlphaIoULoss(alpha=3)(pred, torch.tensor([[20.0, 15.0, 70.0, 65.0]]))
        tensor(0.6845)
    """

    kind = option('iou')
    power = option(3)
    alpha: Scheduled[float] = option(3, "Alias of power: the paper's name.", above=0)

    def set_options(self, **options: object) -> None:
        for name, alias in ('alpha', 'power'), ('power', 'alpha'):
            if name in options and options.setdefault(alias, options[name]) != options[name]:
                raise ValueError(f'alpha and power must be equal, got {options}. Pass only one.')
        super().set_options(**options)

    def reject_options_unless(self, applies: object, use: str, *names: str) -> None:
        super().reject_options_unless(applies, use, *(name for name in names if name != 'alpha'))

    def get_wiou_base(self) -> float:
        return BoxIoULoss.OPTIONS['alpha'].default
