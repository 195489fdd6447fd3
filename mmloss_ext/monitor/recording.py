"""Records what the losses and samplers of a model, fused or stock, select in one step."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from ..core.pixel_batch import PixelBatch
from ..nn.classification import ClsOhemLoss
from ..nn.pixel.base import PixelLoss, PixelTerms
from ..nn.pixel.mining import PixelMining
from ..seg.head_specs import get_head_spec, get_losses
from ..seg.patching import get_fused_losses

if TYPE_CHECKING:
    from mmdet.models.task_modules import BaseSampler, SamplingResult
    from mmengine.model import BaseModel
    from mmseg.models.decode_heads.decode_head import BaseDecodeHead


class PixelSelection(NamedTuple):
    """The result of one miner: a mining loss or a head's sampler. Maps have the labels' shape."""

    num_classes: int
    classes: Tensor  # -1 where ignored
    nll: Tensor
    kept: Tensor
    suppressed: Tensor | None = None


class LossMap(NamedTuple):
    """The per-pixel values of one call of a loss."""

    name: str
    miners: list[str]  # the keys of `Recording.pixel_selections` that this call added
    classes: Tensor  # -1 where ignored
    losses: Tensor


class Recording:
    """Observes `model` until `close`. It changes no result and does not synchronize the device.

    Args:
        for_drawing: Also record what only a visualization needs: the batch and the loss maps.
    """

    def __init__(self, model: 'BaseModel', for_drawing: bool = False) -> None:
        self.for_drawing = for_drawing
        self.preprocessor = model.data_preprocessor
        self.batch: dict = {}
        self.loss_maps: list[LossMap] = []
        self.pixel_selections: dict[str, PixelSelection] = {}
        self.rois: dict[str, list[SamplingResult]] = defaultdict(list)  # one for each image
        self.example_counts: dict[str, list[Tensor]] = defaultdict(list)  # valid, kept, suppressed
        self._suppressed: dict[str, Tensor] = {}
        self._recorded_heads: set[str] = set()
        self._observer_error: Exception | None = None
        self._cleanup = ExitStack()
        self.close = self._cleanup.close
        try:
            self._attach_observers(model)
        except BaseException:
            self.close()
            raise

    def raise_observer_error(self) -> None:
        """Raise the error that an observer withheld from the step, if there was one."""
        if self._observer_error is not None:
            raise self._observer_error

    def _call_observer(self, observer: Callable, *args: object) -> None:
        """An observer runs inside the training step, which its failure must not end."""
        try:
            observer(*args)
        except Exception as error:
            self._observer_error = error

    def _record_batch(self, preprocessor: nn.Module, args: tuple, batch: dict | tuple) -> None:
        """mmengine accepts a dict or a sequence from a data preprocessor."""
        keys = 'inputs', 'data_samples'
        self.batch = dict(batch if isinstance(batch, dict) else zip(keys, batch, strict=False))

    def _attach_observers(self, model: 'BaseModel') -> None:
        if self.for_drawing:
            observer = partial(self._call_observer, self._record_batch)
            hook = self.preprocessor.register_forward_hook(observer)
            self._cleanup.enter_context(hook)
        for name, module in model.named_modules():
            head_name = name.replace('_head', '')
            if get_losses(module):
                self._observe_decode_head(head_name.replace('auxiliary', 'aux'), module)
            roi_name = name.replace('roi_head', 'roi')
            if isinstance(samplers := getattr(module, 'bbox_sampler', None), list):
                for stage, sampler in enumerate(samplers):
                    self._observe_roi_sampler(f'{roi_name}.s{stage}', sampler)
            elif samplers:
                self._observe_roi_sampler(roi_name, samplers)
            if isinstance(module, ClsOhemLoss):
                counts = self.example_counts[head_name.removesuffix('.loss_cls')]
                self._patch_attribute(module, 'observer', counts.append)

    def _patch_attribute(self, instance: object, name: str, value: object) -> None:
        """Set an attribute of `instance` until `close`."""
        attributes = vars(instance)
        if name in attributes:
            self._cleanup.callback(attributes.__setitem__, name, attributes[name])
        else:
            self._cleanup.callback(attributes.pop, name, None)
        attributes[name] = value

    def _observe_roi_sampler(self, name: str, sampler: 'BaseSampler') -> None:
        self._patch_attribute(sampler, 'sample', partial(self._record_rois, name, sampler.sample))

    def _record_rois(self, name: str, sample: Callable, *args: object, **kwargs: object) -> object:
        result = sample(*args, **kwargs)
        # PISA's samplers return a tuple of the result and its weights.
        self.rois[name].append(result[0] if isinstance(result, tuple) else result)
        return result

    def _observe_decode_head(self, head_name: str, head: 'BaseDecodeHead') -> None:
        """If each loss gets other logits, as in PIDNet, only the main one reports the sampler."""
        losses = get_losses(head)
        names = [str(getattr(loss, 'loss_name', type(loss).__name__)) for loss in losses]
        fused_losses = get_fused_losses(head) if hasattr(head, 'is_fused') else losses
        sampler = getattr(head, 'sampler', None)
        self._observe_suppression(head_name, sampler)
        for index, (name, loss) in enumerate(zip(names, losses, strict=True)):
            suffix = index if names.count(name) > 1 else ''
            loss_name = f'{head_name}.{name.removeprefix("loss_")}{suffix}'
            is_main = get_head_spec(head).main_loss_index in (None, index)
            self._observe_suppression(loss_name, loss)
            if isinstance(loss, PixelLoss) or isinstance(fused_losses[index], PixelLoss):
                observer = partial(self._record_pixels, head_name if is_main else None, loss_name)
                self._patch_attribute(loss, 'observer', partial(self._call_observer, observer))
            elif is_main and (self.for_drawing or sampler is not None):
                hook = partial(self._call_observer, self._record_stock_loss, head_name, head)
                self._cleanup.enter_context(loss.register_forward_pre_hook(hook, with_kwargs=True))

    def _observe_suppression(self, name: str, miner: object) -> None:
        if isinstance(miner, PixelMining) and miner.trust is not None:
            observer = partial(self._suppressed.__setitem__, name)
            self._patch_attribute(miner.trust, 'observer', observer)

    def _record_pixels(
        self, head_name: str | None, loss_name: str, pixels: PixelBatch, terms: PixelTerms
    ) -> None:
        """`head_name` is None for a loss that does not report its head's sampler."""
        weights = {}
        if head_name is not None and pixels.weight is not pixels.valid:
            weights[head_name] = pixels.weight
        if terms.weight is not pixels.weight:
            weights[loss_name] = terms.weight
        miners = [miner for miner in weights if miner not in self.pixel_selections]
        for miner in miners:
            maps = [pixels.classes, pixels.compute_nll(), weights[miner].bool()]
            if miner in self._suppressed:
                maps.append(self._suppressed[miner])
            reshaped = map(pixels.reshape_as_labels, maps)
            self.pixel_selections[miner] = PixelSelection(pixels.num_classes, *reshaped)
        if self.for_drawing:
            reshaped = map(pixels.reshape_as_labels, (pixels.classes, terms.losses.detach()))
            self.loss_maps.append(LossMap(loss_name, miners, *reshaped))
        if head_name is not None and (weights or self.for_drawing):
            self._recorded_heads.add(head_name)

    @torch.compiler.disable
    @torch.no_grad()
    def _record_stock_loss(
        self, head_name: str, head: 'BaseDecodeHead', _: nn.Module, args: tuple, kwargs: dict
    ) -> None:
        """A stock loss exposes no loss map, so cross-entropy is recorded, once for each head."""
        if head_name in self._recorded_heads:
            return
        if len(args) != 2 or args[1].is_floating_point() or args[0].ndim != args[1].ndim + 1:
            return  # not logits and labels: a depth or mask loss
        logits, labels = args
        # Some stock losses accept any label, while PixelBatch would defer an error on a GPU.
        is_class = (labels >= 0) & (labels < max(logits.shape[1], 2))
        labels = labels.long().where(is_class, head.ignore_index)
        pixels = PixelBatch(logits, labels, head.ignore_index).with_weight(kwargs.get('weight'))
        terms = PixelTerms(pixels.softmax.nll, pixels.weight, 1)
        self._record_pixels(head_name, f'{head_name}.cross-entropy', pixels, terms)
