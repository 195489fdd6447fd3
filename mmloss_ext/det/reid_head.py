"""A head for mmdet's ReID model that passes the embedding to all its losses."""

from types import MappingProxyType

import torch
from torch import Tensor

from ..core.embeddings import normalize_rows
from ..integration.stock import WithStockBase
from .head_specs import EMBEDDING_SPEC


class EmbeddingReIDHead(WithStockBase):
    """LinearReIDHead with unit-norm embeddings, and AMSoftmaxLoss instead of its classifier.

    mmdet's metrics and most of its trackers compare by Euclidean distance. At unit norm, that gives
    the same ranking as the cosine similarity, which the loss trains.

    Args:
        loss_cls: Receives `num_classes`, and `out_channels` as `embed_dims`.
        options: The other arguments of `LinearReIDHead`, except `topk`.
    """

    LOSS_SPECS = MappingProxyType({'loss_cls': EMBEDDING_SPEC})
    loss_cls: torch.nn.Module | None
    loss_triplet: torch.nn.Module | None

    @staticmethod
    def get_stock_base() -> type:
        from mmdet.models.reid import LinearReIDHead

        return LinearReIDHead

    def __init__(
        self,
        *,
        out_channels: int,
        num_classes: int | None = None,
        loss_cls: dict | None = None,
        **options: object,
    ) -> None:
        if 'topk' in options:
            raise ValueError(f'topk={options["topk"]} is unsupported: no class scores. Remove it.')
        if loss_cls is not None:
            loss_cls = dict(num_classes=num_classes, embed_dims=out_channels) | dict(loss_cls)
        options.update(out_channels=out_channels, num_classes=num_classes, loss_cls=loss_cls)
        super().__init__(**options)

    def _init_layers(self) -> None:
        """Hide `loss_cls` from the base class, which would otherwise add a classifier."""
        loss_cls, self.loss_cls = self.loss_cls, None
        super()._init_layers()  # type: ignore[misc]
        self.loss_cls = loss_cls

    def forward(self, feats: tuple[Tensor, ...]) -> Tensor:
        return normalize_rows(super().forward(feats))  # type: ignore[misc]

    def loss_by_feat(self, feats: Tensor, data_samples: list) -> dict[str, Tensor]:
        labels = torch.cat([sample.gt_label.label for sample in data_samples])
        labels = labels.to(feats.device, non_blocking=True)
        losses = dict(cls_loss=self.loss_cls, triplet_loss=self.loss_triplet)
        return {name: loss(feats, labels) for name, loss in losses.items() if loss is not None}
