"""The softmax pass in torch. It keeps the full-size log-probabilities, as stock losses do."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ..constants import get_constant
from .resize import Upsampled


class Softmax:
    """The results of `compute_softmax`, tracked by autograd. Some are computed lazily."""

    def __init__(
        self,
        logits: Tensor,
        classes: Tensor,
        align_corners: bool,
        with_sums: bool,
        weight: Tensor | None,
        active: Tensor,
    ) -> None:
        self._classes = classes.long()
        self._active = active
        self._scores = Upsampled.apply(logits, active, align_corners)
        self._log_probabilities = self._scores.log_softmax(1)
        self._zero = get_constant(0, self._scores.dtype, logits.device)
        self.nll = F.nll_loss(
            self._log_probabilities, self._classes, ignore_index=-1, reduction='none'
        )
        self.class_sums = self._compute_class_sums(weight) if with_sums else None

    @cached_property
    def _predicted(self) -> Tensor:
        return self._scores.detach().max(1, keepdim=True).indices  # on a CPU, argmax is slower

    @cached_property
    def correct(self) -> Tensor:
        return (self._predicted[:, 0] == self._classes).sum(dtype=self.nll.dtype)

    @cached_property
    def log_sum(self) -> Tensor:
        max_logit = self._scores.gather(1, self._predicted)
        max_log_p = self._log_probabilities.gather(1, self._predicted)
        return torch.where(self._active, (max_logit - max_log_p)[:, 0], self._zero)

    def _compute_class_sums(self, weight: Tensor | None) -> Tensor:
        class_ids = torch.arange(self._scores.shape[1], device=self._classes.device)
        is_target = self._classes[:, None] == class_ids[:, None, None]
        probability = torch.where(self._active[:, None], self._log_probabilities.exp(), self._zero)
        label_weight = is_target
        if weight is not None:
            probability, label_weight = probability * weight[:, None], is_target * weight[:, None]
        terms = probability, probability * is_target, label_weight
        return torch.stack([term.sum((2, 3), dtype=probability.dtype) for term in terms], 2)


def compute_softmax(
    logits: Tensor, classes: Tensor, align_corners: bool, with_sums: bool, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    softmax = Softmax(logits.detach(), classes, align_corners, with_sums, weight, classes >= 0)
    return softmax.nll, softmax.log_sum, softmax.class_sums, softmax.correct


def compute_row_normalizers(logits: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    max_logit = logits.amax(1, keepdim=True)
    return torch.stack([max_logit, (logits - max_logit).exp_().sum(1, keepdim=True).log_()], 2)
