"""Replacements of the RoI heads and of their box and mask heads, for all images of a batch."""

from mmdet.models import roi_heads as stock_heads
from mmdet.structures.mask import BitmapMasks

from .....integration.source_verification import StockCode
from .....integration.specification import index_specs, specify_subclass
from ..dense import requirements as code
from .bbox_head import BBoxHead
from .mask_head import FCNMaskHead
from .roi_heads import CascadeRoIHead, StandardRoIHead

_SAMPLING = code.SAMPLING_RESULT, code.RANDOM_SAMPLER
_BOX_LOSS = StockCode(stock_heads.BBoxHead, ('loss', '_get_targets_single'))
_MASK_CROP = StockCode(BitmapMasks, ('crop_and_resize', 'to_ndarray'))

SPECS = index_specs(
    specify_subclass(StandardRoIHead, dependencies=_SAMPLING),
    specify_subclass(CascadeRoIHead, dependencies=_SAMPLING),
    specify_subclass(BBoxHead, dependencies=(_BOX_LOSS, code.DELTA_CODER)),
    specify_subclass(FCNMaskHead, dependencies=(_MASK_CROP,)),
)
