"""How mmseg's decode heads call their losses."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from ..framework_bases import SegSampler
from ..integration.loss_spec import LossSpec
from ..integration.patching import get_unpatched_class
from ..integration.stock import get_stock_class
from ..nn.base import Loss
from ..nn.pixel.base import PixelLoss
from ..nn.pixel.shape import CentrelineDiceLoss, DistanceLoss


class DecodeHeadSpec(NamedTuple):
    """How a head computes its loss.

    Attributes:
        is_fusable: Whether `replacements/heads.py` can replace its `loss_by_feat`.
        calls_sampler: Whether it calls its sampler and passes its `ignore_index`, unfused too.
        is_known: False if a class that is not stock overrides a loss method.
        inner_head: The attribute of another head that computes the loss for it.
        find_incompatibility: Returns why one of our losses cannot work in it, or None.
        edge_loss_index: The index of a loss that gets edges in place of classes.
        main_loss_index: Where each loss gets other logits, that of the predicted ones.
    """

    is_fusable: bool = False
    calls_sampler: bool = False
    is_known: bool = True
    inner_head: str | None = None
    find_incompatibility: Callable[[Loss], str | None] = lambda loss: None
    edge_loss_index: int | None = None
    main_loss_index: int | None = None


def _find_point_incompatibility(loss: Loss) -> str | None:
    if isinstance(loss, DistanceLoss | CentrelineDiceLoss):
        return 'the head passes points, which have no shapes. Use SoftDiceLoss.'
    if 'edge_radius' in loss.OPTIONS and loss.is_enabled('edge_radius'):
        return 'the head passes points, which have no edges. Use OhemCELoss without edge_radius.'
    return None


def _find_query_incompatibility(loss: Loss) -> str | None:
    if (name := getattr(loss, 'loss_name', None)) != 'loss_cls_ce':
        return (
            f"only the loss named 'loss_cls_ce' gets class labels, got loss_name={name!r}. "
            "Keep mmseg's losses for the masks."
        )
    return _find_point_incompatibility(loss)


_PIXELS = LossSpec(('pixel',), 'gets pixels. Use a loss such as PixelCrossEntropyLoss.')
LOSS_SPECS = {'loss_decode': _PIXELS, 'loss_se_decode': _PIXELS.require_options(use_sigmoid=True)}

_CALLS_SUPER = None  # it overrides a loss method, and calls its base class's
# Every stock class that defines `loss` or `loss_by_feat`, in mmseg.models.decode_heads.
HEAD_SPECS = {
    'decode_head.BaseDecodeHead': DecodeHeadSpec(is_fusable=True, calls_sampler=True),
    'ddr_head.DDRHead': DecodeHeadSpec(is_fusable=True, main_loss_index=0),
    'pid_head.PIDHead': DecodeHeadSpec(is_fusable=True, edge_loss_index=2, main_loss_index=1),
    'cascade_decode_head.BaseCascadeDecodeHead': _CALLS_SUPER,
    'da_head.DAHead': _CALLS_SUPER,
    'enc_head.EncHead': _CALLS_SUPER,
    'stdc_head.STDCHead': _CALLS_SUPER,
    'knet_head.IterativeDecodeHead': DecodeHeadSpec(inner_head='kernel_generate_head'),
    'mask2former_head.Mask2FormerHead': DecodeHeadSpec(),
    'maskformer_head.MaskFormerHead': DecodeHeadSpec(),
    'point_head.PointHead': DecodeHeadSpec(find_incompatibility=_find_point_incompatibility),
    'san_head.SideAdapterCLIPHead': DecodeHeadSpec(
        find_incompatibility=_find_query_incompatibility
    ),
    'vpd_depth_head.VPDDepthHead': DecodeHeadSpec(
        find_incompatibility=lambda _: 'the head predicts depth. Keep SiLogLoss.'
    ),
}


def _get_head_class(name: str) -> type | None:
    return get_stock_class(f'mmseg.models.decode_heads.{name}')


def _list_loss_classes(head: object) -> list[type]:
    """Return the classes that define `loss` or `loss_by_feat`, in MRO order."""
    classes = get_unpatched_class(head).__mro__
    return [cls for cls in classes if vars(cls).keys() & {'loss', 'loss_by_feat'}]


def is_decode_head(module: object) -> bool:
    return not set(map(_get_head_class, HEAD_SPECS)).isdisjoint(type(module).__mro__)


def get_head_spec(head: object) -> DecodeHeadSpec:
    specs = {_get_head_class(name): spec for name, spec in HEAD_SPECS.items()}
    is_known = True
    for cls in _list_loss_classes(head):
        if spec := specs.get(cls):
            return spec._replace(is_known=is_known)
        is_known &= cls in specs
    return DecodeHeadSpec(is_known=False)


def has_base_loss(head: object) -> bool:
    """Whether `loss` and `loss_by_feat` are BaseDecodeHead's, which take one tensor of logits."""
    return _list_loss_classes(head) == [_get_head_class('decode_head.BaseDecodeHead')]


def get_losses(head: object) -> list[nn.Module]:
    losses = getattr(head, 'loss_decode', [])
    return list(losses) if isinstance(losses, nn.ModuleList | list) else [losses]


def has_plugin_components(head: object) -> bool:
    has_loss = any(isinstance(x, PixelLoss) and hasattr(x, 'loss_name') for x in get_losses(head))
    return has_loss or isinstance(getattr(head, 'sampler', None), SegSampler)
