"""Additive-margin softmax, with partial-FC class sampling and sharding."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import ops
from ..core.distributed import get_local_span, get_world_size, sum_across_ranks
from ..core.embeddings import compute_row_norms, create_embedding_batch, multiply_full_precision
from ..core.options import Scheduled, option, required_option
from ..core.reduction import Reduction
from ..ops.primitive import Floats, Primitive, Tensors, TensorSpec
from .base import EmbeddingLoss


def _remove_radial_component(gradient: Tensor, rows: Tensor, norms: Tensor) -> Tensor:
    """Project `gradient` orthogonally to each row, in place: the loss ignores a row's norm."""
    radial = torch.bmm(gradient[:, None], rows[:, :, None], out=rows.new_empty(rows.shape[0], 1, 1))
    return gradient.addcmul_(rows, radial[:, 0] / norms.square(), value=-1)


class _CosineCrossEntropy(torch.autograd.Function):
    """Per-row loss. It saves one (N, classes) tensor, and no normalized copy of `centres`.

    `columns` (N, 1) holds each row's class where `is_local` is 1. Where it is 0, the class belongs
    to another rank or the row is ignored. The centres in the mask `unused` are excluded.

    The saved `slopes`, divided by `exp_sum` and `norms`, are the derivatives of a row's loss with
    respect to its dot products. The gradient of the centres is divided by the world size, because
    DDP averages the model's gradients across ranks but skips the shards.
    """

    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        centres: Tensor,
        columns: Tensor,
        is_local: Tensor,
        unused: Tensor | None,
        scale: float,
        margin: float,
        sharded: bool,
    ) -> Tensor:
        norms, centre_norms = compute_row_norms(embeddings), compute_row_norms(centres)
        column_divisors = centre_norms.T / scale
        logits = multiply_full_precision(embeddings / norms, centres.T).div_(column_divisors)
        logits.scatter_add_(1, columns, is_local * (-scale * margin))
        target_logit = logits.gather(1, columns)
        if unused is not None:
            logits.masked_fill_(unused, -torch.inf)
        max_logit = logits.amax(1, keepdim=True)
        if sharded:
            dist.all_reduce(max_logit, dist.ReduceOp.MAX)
        target_logit.sub_(max_logit)
        exponentials = logits.sub_(max_logit).exp_()
        exp_sum = exponentials.sum(1, keepdim=True)
        if sharded:
            partial_sums = torch.stack([exp_sum, target_logit * is_local])
            exp_sum, target_logit = sum_across_ranks(partial_sums)
        slopes = exponentials.scatter_add_(1, columns, -exp_sum * is_local).div_(column_divisors)
        ctx.save_for_backward(embeddings, centres, norms, centre_norms, slopes, exp_sum)
        ctx.world_size = get_world_size() if sharded else 1
        return (exp_sum.log() - target_logit)[:, 0]

    @staticmethod
    @ops.forbid_double_backward
    def backward(ctx: Any, saved: tuple[Tensor, ...], upstream: Tensor) -> tuple:
        embeddings, centres, norms, centre_norms, slopes, exp_sum = saved
        upstream = sum_across_ranks(upstream) if ctx.world_size > 1 else upstream
        factor = upstream[:, None] / (exp_sum * norms)
        embedding_grad = centre_grad = None
        if ctx.needs_input_grad[0]:
            embedding_grad = multiply_full_precision(slopes, centres).mul_(factor)
            embedding_grad = _remove_radial_component(embedding_grad, embeddings, norms)
        if ctx.needs_input_grad[1]:
            centre_grad = multiply_full_precision(slopes.T, embeddings * (factor / ctx.world_size))
            centre_grad = _remove_radial_component(centre_grad, centres, centre_norms)
        return embedding_grad, centre_grad, *[None] * 6


@dataclass
class _DrawPriorities(Primitive, name='draw_priorities'):
    """One uniform random value per centre, from torch's generator. Inductor's values differ."""

    has_side_effect = True

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        return [torch.rand(len(tensors[0]), dtype=torch.float32, device=tensors[0].device)]

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        return [TensorSpec(tensors[0].shape[:1], torch.float32)]


def _sample_centres(
    centres: Tensor, columns: Tensor, is_local: Tensor, sample_rate: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Select the centres of the batch's classes and of random other classes.

    Return them, the remapped `columns`, and a mask of the unused ones. Counting the batch's classes
    would synchronize the GPU, so the selection is padded to at least one centre per row.
    """
    target_count = max(1, int(sample_rate * len(centres) + 1e-6))
    (priority,) = _DrawPriorities()(centres.detach())
    priority.index_add_(0, columns, 2 * is_local.float())
    is_padded = bool(columns.shape[0] > target_count)
    selected_count = min(len(centres), max(target_count, columns.shape[0]))
    priority, selected = priority.topk(selected_count, sorted=is_padded)
    indices = torch.arange(selected_count, device=centres.device)
    unused = (indices >= target_count) & (priority < 2) if is_padded else None
    remapped = indices.new_zeros(len(centres)).index_put_((selected,), indices)
    return centres.index_select(0, selected), remapped[columns], unused


class _AMSoftmaxBase(EmbeddingLoss):
    scale: Scheduled[float] = option(30.0, 'Multiplier of the cosines.', above=0)
    margin: Scheduled[float] = option(
        0.35, 'Subtracted from the cosine of the labelled class.', at_least=0, at_most=2
    )
    sample_rate: Scheduled[float] = option(
        1.0, "Fraction of classes used in training: the batch's, then random.", above=0, at_most=1
    )

    structural_options = ('sample_rate',)

    def compute_from_centres(
        self, pred: Tensor, target: Tensor, centres: Tensor, sharded: bool, reduction: Reduction
    ) -> Tensor:
        sharded = sharded and get_world_size() > 1
        batch = create_embedding_batch(pred, target, self.ignore_index, sharded)
        if centres.shape[1:] != pred.shape[1:] or not len(centres):
            raise ValueError(
                f'centres has shape {tuple(centres.shape)}, expected (C, {pred.shape[1]}) with '
                'C > 0 to match the embeddings. Pass embeddings, not class scores.'
            )
        shard, class_count = slice(0, len(centres)), len(centres)
        if sharded:
            shard, class_count = get_local_span(len(centres))
        classes, valid_count = ops.encode_labels(batch.labels, class_count, self.ignore_index)
        local_classes = classes.long() - shard.start if shard.start else classes.long()
        columns = local_classes.clamp(0, len(centres) - 1)
        is_local = columns == local_classes
        unused = None
        if self.training and self.sample_rate < 1:
            centres, columns, unused = _sample_centres(centres, columns, is_local, self.sample_rate)
        dtype = torch.promote_types(batch.embeddings.dtype, centres.dtype)
        inputs = batch.embeddings.to(dtype), centres.to(dtype), columns[:, None]
        losses = _CosineCrossEntropy.apply(
            *inputs, is_local[:, None].to(dtype), unused, self.scale, self.margin, sharded
        )
        reduced = reduction.reduce_losses(losses * batch.valid, valid_count)
        return reduced[batch.local_rows] if reduction.kind == 'none' else reduced


class FunctionalAMSoftmaxLoss(_AMSoftmaxBase):
    """Additive-margin softmax over class centres that the caller owns.

        loss = CE(scale (cos(embedding, centre_c) - margin [c = label]), label)

    Shape:
        - embeddings: (N, D).
        - labels: (N,).
        - centres: (C, D), with any norm. With `sharded=True`, this rank's classes, which follow
          those of the previous rank. The loss is then that of the batches of all ranks.
        - output: a scalar, or (N,) if unreduced.

    Reference:
        Wang et al. 2018, arXiv 1801.05599. Partial FC: An et al. 2020, arXiv 2010.05222.

    Example:
        >>> import torch
        >>> from mmloss_ext.functional import am_softmax_loss
        >>> embeddings = torch.tensor([[2.0, 1.0], [1.0, 3.0]])
        >>> am_softmax_loss(embeddings, torch.tensor([0, 1]), torch.eye(2), scale=8)
        tensor(0.2387)
    """

    sharded: bool = option(False, "centres is this rank's shard. Exclude the shards from DDP.")

    def forward(self, embeddings: Tensor, labels: Tensor, centres: Tensor) -> Tensor:  # type: ignore[override]
        return self.dispatch_loss(embeddings, labels, centres)

    def compute_loss(
        self, pred: Tensor, target: Tensor, weight: Any, reduction: Reduction
    ) -> Tensor:
        """`weight` holds the centres."""
        return self.compute_from_centres(pred, target, weight, self.sharded, reduction)


class AMSoftmaxLoss(_AMSoftmaxBase):
    """Additive-margin softmax over learned class centres, with partial-FC class sampling.

        loss = CE(scale (cos(embedding, centre_c) - margin [c = label]), label)

    The parameter `centres` has shape (num_classes, embed_dims). Pass it to the optimizer.

    Shape:
        - embeddings: (N, embed_dims).
        - labels: (N,) in [0, num_classes).
        - output: a scalar, or (N,) if unreduced.

    Reference:
        Wang et al. 2018, arXiv 1801.05599. Partial FC: An et al. 2020, arXiv 2010.05222.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import AMSoftmaxLoss
        >>> loss = AMSoftmaxLoss(num_classes=2, embed_dims=2, scale=8)
        >>> loss.centres = torch.nn.Parameter(torch.eye(2))  # replaces the random initialization
        >>> loss(torch.tensor([[2.0, 1.0], [1.0, 3.0]]), torch.tensor([0, 1])).detach()
        tensor(0.2387)
    """

    num_classes: int = required_option('Number of class centres.', kw_only=False, at_least=2)
    embed_dims: int = required_option('Dimension of an embedding.', kw_only=False, at_least=1)

    def check(self) -> None:
        shape = self.num_classes, self.embed_dims
        if (expected_shape := vars(self).get('_shape', shape)) != shape:
            raise ValueError(
                f'num_classes and embed_dims are immutable: expected {expected_shape}, '
                f'got {shape}. Construct a new AMSoftmaxLoss.'
            )

    def on_options_changed(self) -> None:
        super().on_options_changed()
        if not hasattr(self, 'centres'):
            self._shape = self.num_classes, self.embed_dims
            self.centres = torch.nn.Parameter(torch.empty(self._shape).normal_(std=0.01))
            self.shard_slice: slice | None = None  # set by ShardCentresHook

    def compute_loss(
        self, pred: Tensor, target: Tensor, weight: Tensor | None, reduction: Reduction
    ) -> Tensor:
        sharded = self.shard_slice is not None
        return self.compute_from_centres(pred, target, self.centres, sharded, reduction)
