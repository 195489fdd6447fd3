"""Replacements of stock heads' `loss_by_feat`, which pass low-resolution logits to the losses."""

import torch
from mmseg.models.decode_heads import DDRHead, PIDHead
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn

from ...integration.specification import SkipCondition, index_specs, specify_subclass
from ..head_specs import get_losses, has_plugin_components
from ..shared_pass import SharedPass


class FusedHead(BaseDecodeHead):
    @torch.compiler.disable
    def loss_by_feat(self, seg_logits: Tensor, batch_data_samples: list) -> dict[str, Tensor]:
        losses = get_losses(self)
        shared = SharedPass(self, seg_logits, self._stack_batch_gt(batch_data_samples), losses)
        results: dict[str, Tensor] = {}
        for loss, value in zip(losses, shared.compute_losses(), strict=True):
            name = str(loss.loss_name)
            results[name] = results[name] + value if name in results else value
        return results | {'acc_seg': shared.compute_accuracy()}


class FusedDDRHead(DDRHead):
    @torch.compiler.disable
    def loss_by_feat(self, seg_logits: tuple, batch_data_samples: list) -> dict[str, Tensor]:
        labels = self._stack_batch_gt(batch_data_samples)
        context, spatial = (
            SharedPass(self, logits, labels, [loss])
            for logits, loss in zip(seg_logits, _get_positional_losses(self, 2), strict=True)
        )
        del labels
        use_sampler = has_plugin_components(self)  # the stock head never calls its sampler
        return {
            'loss_context': context.compute_losses(use_sampler)[0],
            'loss_spatial': spatial.compute_losses(use_sampler)[0],
            'acc_seg': context.compute_accuracy(),
        }


class FusedPIDHead(PIDHead):
    @torch.compiler.disable
    def loss_by_feat(self, seg_logits: tuple, batch_data_samples: list) -> dict[str, Tensor]:
        p_logits, i_logits, d_logits = seg_logits
        labels, edges = self._stack_batch_gt(batch_data_samples)
        p_loss, i_loss, edge_loss, near_edge_loss = _get_positional_losses(self, 4)
        detail = SharedPass(self, p_logits, labels, [p_loss])
        main = SharedPass(self, i_logits, labels, [i_loss])
        boundary = SharedPass(self, d_logits, edges, [edge_loss])
        is_predicted_edge = boundary.upsampled_logits.detach().sigmoid() > 0.8
        edge_labels = torch.where(is_predicted_edge, labels, self.ignore_index)
        near_edges = SharedPass(self, i_logits, edge_labels, [near_edge_loss])
        use_sampler = has_plugin_components(self)
        return {
            'loss_sem_p': detail.compute_losses(use_sampler)[0],
            'loss_sem_i': main.compute_losses(use_sampler)[0],
            'loss_bd': boundary.compute_losses(use_sampler=False)[0],
            'loss_sem_bd': near_edges.compute_losses(use_sampler)[0],
            'acc_seg': main.compute_accuracy(),
        }


def _get_positional_losses(head: BaseDecodeHead, count: int) -> list[nn.Module]:
    losses = get_losses(head)
    if len(losses) < count or (len(losses) > count and has_plugin_components(head)):
        raise ValueError(
            f'loss_decode of {type(head).__name__} must be a list of {count} losses, which it uses '
            f'by position, got {len(losses)}.'
        )
    return losses[:count]


_NON_INTEGER_IGNORE_INDEX = SkipCondition(
    'its ignore_index is no integer', lambda head, _: not isinstance(head.ignore_index, int)
)
_UNPASSED_IGNORE_INDEX = SkipCondition(
    'its ignore_index is not 255, and it does not pass that to its stock losses',
    lambda head, _: head.ignore_index != 255 and not has_plugin_components(head),
)
SPECS = index_specs(
    specify_subclass(FusedHead, _NON_INTEGER_IGNORE_INDEX),
    specify_subclass(FusedDDRHead, _NON_INTEGER_IGNORE_INDEX, _UNPASSED_IGNORE_INDEX),
    specify_subclass(FusedPIDHead, _NON_INTEGER_IGNORE_INDEX, _UNPASSED_IGNORE_INDEX),
)
