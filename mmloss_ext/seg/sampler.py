"""Hard pixel mining as the `sampler` of a decode head."""

from torch import nn

from ..framework_bases import SegSampler
from .head_specs import get_head_spec
from .patching import fuse_on_first_step


def get_sampler_unsupported_reason(head: nn.Module) -> str | None:
    spec = get_head_spec(head)
    if spec.is_known and not spec.is_fusable:
        return f'{type(head).__name__} never calls a sampler. Remove sampler, and use OhemCELoss.'
    return None


class HardPixelSampler(SegSampler):
    """The selection of `OhemCELoss` as a weight map, for all losses of a head.

        weight = 1 where p < thresh or p is among the min_kept lowest, and 0 elsewhere

    p is the probability of a pixel's true class. With noisy_labels=True, each weight is multiplied
    by its label's relative confidence.

    Shape:
        seg_logit: (N, C, h, w), which is resized to the labels.
        seg_label: (N, 1, H, W) class indices, or (N, C, H, W) targets.
        Result of `sample`: (N, H, W) weights.

    Reference:
        Shrivastava, Gupta and Girshick 2016, arXiv 1604.03540, applied to pixels.

    Example:
        >>> import torch
        >>> from mmloss_ext.seg import HardPixelSampler
        >>> logits = torch.tensor([[[[0.9, 0.6, 0.2]], [[0.1, 0.4, 0.8]]]]).log()
        >>> HardPixelSampler(thresh=0.85).sample(logits, torch.tensor([[[[0, 1, 1]]]]))
        tensor([[[0., 1., 1.]]])
    """

    def check(self) -> None:
        super().check()
        if self.class_weight is not None and self.thresh is not None:
            raise ValueError(
                f"HardPixelSampler's class_weight only ranks top-k mining, got thresh={self.thresh}"
                '. Set thresh=None, or pass class_weight to the loss.'
            )
        if reason := get_sampler_unsupported_reason(self.context):
            raise ValueError(reason)

    def on_options_changed(self) -> None:
        super().on_options_changed()
        head = self.context
        if head is not None and (self.trust or hasattr(head, 'sampler_trust')):
            head.sampler_trust = self.trust  # for the state dict, as a sampler is not a module
        # DDRHead and PIDHead build a sampler, but call it only after they are fused.
        spec = get_head_spec(head)
        if spec.is_fusable and not spec.calls_sampler and not hasattr(head, 'is_fused'):
            fuse_on_first_step(head)
