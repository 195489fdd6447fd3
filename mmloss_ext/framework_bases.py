"""What mmseg and mmdet require of a loss or a sampler beyond its call. It imports neither."""

from typing import Any

import torch
from torch import Tensor

from .core.options import option
from .core.pixel_batch import PixelBatch
from .nn.base import Loss
from .nn.box_iou import BoxFormulaLoss
from .nn.pixel.mining import PixelMask

LOSS_NAME_DOC = "Key of the loss in the log. It must contain 'loss'."


class SegSampler(PixelMask):
    """Base of the samplers of an mmseg head."""

    context: Any = option(None, 'The decode head, which passes itself.')

    def is_training(self) -> bool:
        return getattr(self.context, 'training', True) and torch.is_grad_enabled()

    def uses_sigmoid(self) -> bool:
        """Unless `use_sigmoid` is set, the sampler takes the activation of its head's losses."""
        losses = getattr(self.context, 'loss_decode', None)
        if 'use_sigmoid' in self.explicit_options or losses is None:
            return self.use_sigmoid
        losses = losses if isinstance(losses, torch.nn.ModuleList | list) else [losses]
        return all(getattr(loss, 'use_sigmoid', False) for loss in losses)

    @torch.compiler.disable
    def sample(self, seg_logit: Tensor, seg_label: Tensor) -> Tensor:
        ignore_index = getattr(self.context, 'ignore_index', self.ignore_index)
        align_corners = getattr(self.context, 'align_corners', self.align_corners)
        pixels = PixelBatch(seg_logit.detach(), seg_label, ignore_index, align_corners)
        return pixels.reshape_as_labels(self.forward_batch(pixels)).float()


class DetLoss(Loss):
    """Base of the losses of an mmdet head, which may skip a loss on a rank without foreground."""


class DetBoxLoss(DetLoss, BoxFormulaLoss):
    """Base of the losses that require decoded boxes."""

    assume_decoded: bool = option(
        False, 'Skip the check of reg_decoded_bbox, for a custom head that always decodes boxes.'
    )
