"""What the replacements of the dense heads share: when they batch, and stock's target lists."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, TypeVar

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from ..... import ops
from .....integration.specification import UnsupportedError
from .....nn.base import Loss
from .....ops.formula import Operand
from ....assigners.pairwise import Assigner
from . import requirements
from .batch_targets import Annotations, BatchTargets, assign_targets
from .prior_grid import PriorGrid, find_inside

if TYPE_CHECKING:
    from mmdet.models.dense_heads import AnchorHead as _DenseHead
else:
    _DenseHead = object  # at run time, a mixin has no stock base class

T = TypeVar('T')
Levels = Sequence[Tensor]

_MAX_CPU_BATCH_SIZE = 1 << 12  # in priors; see `BatchedHead.loops_on_cpu`


def resolve_or_none(resolve: Callable[[], T], instances: Sequence[InstanceData]) -> T | None:
    try:
        requirements.require_plain_boxes(instances)
        return resolve()
    except UnsupportedError:
        return None


def find_unsupported_reason(resolve: Callable[[], object]) -> str | None:
    try:
        resolve()
    except UnsupportedError as error:
        return str(error)
    return None


class BatchedHead(_DenseHead):
    """A head that assigns all images at once, and calls each loss once for all levels.

    Where only its losses do not allow that, stock's `loss_by_feat` calls them after batched
    targets. Where its assignment does not either, stock's `get_targets` loops over the images.
    """

    assignment_method: ClassVar[str] = 'get_targets'  # for the log: it replaces a RandomSampler
    # The stock methods that batched targets and batched losses do not call.
    target_methods: ClassVar[tuple[str, ...]] = ('_get_targets_single',)
    loss_methods: ClassVar[tuple[str, ...]] = ('get_anchors', 'get_targets', 'loss_by_feat_single')
    # Launches cost a CPU little. If a batch does much work on the background, a large one loops.
    loops_on_cpu: ClassVar[bool] = False

    def resolve_assigners(self) -> Sequence[Assigner]:
        """Return the assigners of batched targets, or raise `UnsupportedError`."""
        raise NotImplementedError

    def resolve_losses(self) -> Sequence[Loss]:
        """Return the losses of a batch, or raise `UnsupportedError`."""
        raise NotImplementedError

    def _resolve_targets(self) -> Sequence[Assigner]:
        requirements.require_methods(self, self.target_methods)
        assigners = self.resolve_assigners()
        requirements.require_sampler(self)
        return assigners

    def _resolve_step(self, scores: Tensor) -> tuple[Sequence[Assigner], Sequence[Loss]]:
        requirements.require_methods(self, self.loss_methods)
        assigners, losses = self._resolve_targets(), self.resolve_losses()
        requirements.require_fused_backend(scores)
        return assigners, losses

    def get_fallback_reasons(self) -> dict[str, str | None]:
        """For the log: why each method now runs stock's loop, or None if it does not."""
        scores = next(self.parameters(), torch.empty(0))
        return {
            'get_targets': find_unsupported_reason(self._resolve_targets),
            'loss_by_feat': find_unsupported_reason(lambda: self._resolve_step(scores)),
        }

    def _is_loop_faster(self, like: Tensor, prior_count: int) -> bool:
        """`prior_count` is that of the whole batch."""
        is_large = self.loops_on_cpu and prior_count > _MAX_CPU_BATCH_SIZE
        return is_large and ops.get_backend(like).NAME == 'numba'

    def find_assigners(
        self, anchor_list: Sequence[Levels], annotations: Annotations, unmap_outputs: bool
    ) -> Sequence[Assigner] | None:
        """Return the assigners of a batched `get_targets`, or None to fall back."""
        if not (unmap_outputs and _has_shared_priors(anchor_list)):
            return None
        priors = anchor_list[0]
        if self._is_loop_faster(priors[0], len(anchor_list) * sum(map(len, priors))):
            return None
        return resolve_or_none(self._resolve_targets, annotations.instances)

    def find_components(
        self, cls_scores: Levels, annotations: Annotations
    ) -> tuple[Sequence[Assigner], Sequence[Loss]] | None:
        """Return the assigners and the losses of a batched step, or None to fall back."""
        prior_count = sum(map(Tensor.numel, cls_scores)) // self.cls_out_channels
        if self._is_loop_faster(cls_scores[0], prior_count):
            return None
        return resolve_or_none(lambda: self._resolve_step(cls_scores[0]), annotations.instances)

    def assign_grid(
        self, assigner: Assigner, grid: PriorGrid, annotations: Annotations, **inputs: object
    ) -> BatchTargets:
        valid = grid.find_valid(annotations.metas)
        return self._assign_inside(assigner, grid.priors, valid, annotations, inputs)

    def assign_lists(
        self,
        assigner: Assigner,
        anchor_list: Sequence[Levels],
        valid_flag_list: Sequence[Levels],
        annotations: Annotations,
        **inputs: object,
    ) -> BatchTargets:
        """Assign the results of `get_anchors`."""
        valid = torch.cat([x for levels in valid_flag_list for x in levels])
        mask = None if valid.all() else valid.view(len(anchor_list), -1)
        return self._assign_inside(
            assigner, torch.cat(list(anchor_list[0])), mask, annotations, inputs
        )

    def _assign_inside(
        self,
        assigner: Assigner,
        priors: Tensor,
        valid: Tensor | None,
        annotations: Annotations,
        inputs: dict,
    ) -> BatchTargets:
        inside = find_inside(priors, valid, annotations.metas, self.train_cfg['allowed_border'])
        arguments = self.sampler, priors, inside, annotations, self.num_classes
        return assign_targets(assigner, *arguments, **inputs)

    def get_label_weights(self, targets: BatchTargets) -> Tensor:
        return targets.compute_label_weights(self.train_cfg['pos_weight'])

    def map_foreground(
        self, formula: Callable, targets: BatchTargets, *operands: Operand
    ) -> Tensor:
        """Compute a formula that is 0 unless the label, its first operand, is a class."""
        return ops.map_formula(formula, targets.labels, *operands, num_classes=self.num_classes)


def _has_shared_priors(anchor_list: Sequence[Levels]) -> bool:
    """Whether all images have the same list of float32 `(n, 4)` tensors."""
    first = anchor_list[0]
    return all(levels is first for levels in anchor_list) and all(
        isinstance(x, Tensor) and x.dtype == torch.float32 and x.shape[1:] == (4,) for x in first
    )


def join_levels(anchor_list: list, valid_flag_list: list) -> None:
    """Concatenate each image's levels in place, as all `get_targets` but AnchorHead's do."""
    anchor_list[:] = torch.cat(anchor_list[0]).repeat(len(anchor_list), 1, 1).unbind()
    flags = torch.cat([x for levels in valid_flag_list for x in levels])
    valid_flag_list[:] = flags.view(len(anchor_list), -1).unbind()


def split_levels(priors: Levels, *tensors: Tensor) -> list[list[Tensor]]:
    """Convert `(images, N, ...)` tensors to the lists that `get_targets` returns."""
    level_sizes = list(map(len, priors))
    return [list(x.split_with_sizes(level_sizes, 1)) for x in tensors]


def mask_priors(targets: BatchTargets) -> Tensor:
    """The `(images, N, 4)` priors, with 0 for those outside their image."""
    if targets.inside is None:
        return targets.priors.repeat(len(targets.labels), 1, 1)
    return targets.priors * targets.inside[..., None]
