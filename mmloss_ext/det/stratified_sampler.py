"""Stratified online hard example mining for RoI heads."""

import math
import warnings
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch
from mmengine.dist import all_reduce
from mmengine.logging import MessageHub
from torch import Tensor, nn

from ..core.options import Scheduled, option
from ..core.schedules import ProgressTracker, Schedule, interpolate_linearly
from .samplers import HardRoISampler, HostRanking, ScoredRoIs

_MOMENTUM = 0.02
_MAX_AUTO_WEIGHT = 4.0

Weight = float | Literal['auto']
Fractions = tuple[float, float, float, float]
_get_hub = MessageHub.get_current_instance


def _get_endpoints(value: object) -> tuple[Any, Any]:
    """The initial and the final value of an option that is a constant or a pair."""
    return value if isinstance(value, tuple) else (value, value)


def _find_high_losses(losses: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Mask of the members whose loss exceeds the members' lower median, which ignores NaN."""
    values = np.sort(losses[is_member & ~np.isnan(losses)])
    return is_member & (losses > (values[(len(values) - 1) // 2] if len(values) else np.inf))


def _assign_strata(rois: ScoredRoIs) -> np.ndarray:
    """Each RoI's stratum, by which losses are high. 0: both, 1: class, 2: box, 3: neither."""
    has_high_cls = _find_high_losses(rois.cls, np.ones_like(rois.foreground))
    return 2 * ~has_high_cls + ~_find_high_losses(rois.box, rois.foreground)


def _fill_quotas(strata: np.ndarray, quotas: Sequence[int]) -> np.ndarray:
    """Mask of the first `quotas[s]` RoIs of each stratum s."""
    members = strata == np.arange(len(quotas))[:, None]
    return (members & (members.cumsum(1) <= np.array(quotas)[:, None])).any(0)


class _LossBalance:
    """The running ratio of classification loss to box loss over the foreground candidates.

    It is stored in the MessageHub, which checkpoints include. The sums are reduced across ranks
    before the box head's training pass, which runs once per step for any number of images.
    """

    def __init__(self, bbox_head: nn.Module, stage: int | None) -> None:
        self.key = f'roi_mining/stage{stage or 0}/mean_losses'
        self.pending: dict[int | None, np.ndarray] = {}
        bbox_head.register_forward_pre_hook(self._update)

    def get_ratio(self) -> float:
        cls, box = _get_hub().get_info(self.key) or (1.0, 1.0)
        return min(cls / box, _MAX_AUTO_WEIGHT) if box else _MAX_AUTO_WEIGHT

    def accumulate_losses(self, cls: np.ndarray, box: np.ndarray) -> None:
        """Keyed by step, to discard what HTC samples after its training pass."""
        step = ProgressTracker.get_progress().step
        sums = np.array([cls.sum(), box.sum(), len(cls)], np.float32)
        self.pending = {step: sums + self.pending.get(step, 0)}

    @torch.compiler.disable
    def _update(self, bbox_head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if not (bbox_head.training and torch.is_grad_enabled()):
            return
        step = ProgressTracker.get_progress().step
        sums = self.pending.pop(step, np.zeros(3, np.float32))
        all_reduce(torch.from_numpy(sums))  # in place
        cls, box, count = sums.tolist()
        if count and math.isfinite(cls + box):
            means = cls / count, box / count
            pairs = zip(_get_hub().get_info(self.key) or means, means, strict=True)
            _get_hub().update_info(self.key, [old + _MOMENTUM * (new - old) for old, new in pairs])


class StratifiedHardRoISampler(HardRoISampler):
    """Mining that shifts from classification to localisation (after S-OHEM, Li et al. 2017).

    RoIs are ranked by `alpha * classification loss + beta * box loss`. After NMS they fall into
    four strata by which of the two losses is above its median, and each stratum gets a fraction of
    `num` as its quota. Unused quota goes to the hardest remaining RoIs.
    """

    alpha: Scheduled[float | tuple[float, float]] = option(
        1.0, 'The classification weight, or its initial and final value.', at_least=0
    )
    beta: Scheduled[Weight | tuple[Weight, Weight]] = option(
        (0.0, 'auto'),
        "The box weight, likewise. 'auto': the running classification-to-box loss ratio, up to 4.",
        at_least=0,
    )
    strata: tuple[Fractions, Fractions] | None = option(
        ((0.25, 0.75, 0, 0), (0.5, 0.25, 0.25, 0)),
        'The initial and final fractions of (both losses high, only classification, only box, '
        'neither). None: rank by the weighted loss only.',
        at_least=0,
    )
    ramp: tuple[float, float] = option(
        (0.25, 0.75), 'The training progress over which values interpolate.', at_least=0, at_most=1
    )

    def check(self) -> None:
        super().check()
        if self.negatives_only:
            raise ValueError('negatives_only must be False, got True. Use HardRoISampler instead.')
        if (0, 0) in zip(_get_endpoints(self.alpha), _get_endpoints(self.beta), strict=True):
            raise ValueError(f'alpha={self.alpha} and beta={self.beta} are both 0. Increase one.')
        for fractions in self.strata or ():
            if not math.isclose(sum(fractions), 1, abs_tol=1e-6):
                raise ValueError(f'The fractions in strata must sum to 1, got {fractions!r}.')
        self.require_in_order('ramp')

    def on_options_changed(self) -> None:
        super().on_options_changed()
        self.balance: _LossBalance | None = getattr(self, 'balance', None)
        if not self.balance and 'auto' in _get_endpoints(self.explicit_options.get('beta', 'auto')):
            self.balance = _LossBalance(self.scorer.bbox_head, self.scorer.stage)

    def _interpolate_ramp(self, first: float, last: float) -> float:
        progress = Schedule(0, 1, float(self.ramp[0]), float(self.ramp[1])).progress()
        if progress is None and self.is_training():  # `ramp` has a default, so do not raise
            warnings.warn(
                'The training step is unknown, so StratifiedHardRoISampler uses the end of ramp. '
                'Without a Runner, call mmloss_ext.set_step(step, total) before each step.',
                stacklevel=2,
            )
        return interpolate_linearly(first, last, 1 if progress is None else progress)

    def get_loss_weights(self) -> tuple[float, float]:
        """The current `alpha` and `beta`."""
        auto = self.balance.get_ratio() if self.balance else 0.0
        first, last = (auto if end == 'auto' else end for end in _get_endpoints(self.beta))
        alpha = self._interpolate_ramp(*_get_endpoints(self.alpha))
        return alpha, self._interpolate_ramp(first, last)

    def _rank_rois(self, rois: ScoredRoIs, overlap_bits: np.ndarray | None) -> HostRanking:
        if self.balance:
            self.balance.accumulate_losses(rois.cls[rois.foreground], rois.box[rois.foreground])
        alpha, beta = self.get_loss_weights()
        order = self._apply_nms(alpha * rois.cls + beta * rois.box, rois.rows, overlap_bits)
        if self.strata is None:
            return order, None, None
        fractions = accumulate(map(self._interpolate_ramp, *self.strata), initial=0.0)
        quotas = [round(self.num * b) - round(self.num * a) for a, b in pairwise(fractions)]
        strata = _assign_strata(ScoredRoIs(*(x[order] for x in rois)))
        return order, _fill_quotas(strata, quotas), strata
