"""Replacements of the dense heads, which handle all images and levels of a batch at once."""

from .....integration.source_verification import StockCode
from .....integration.specification import ReplacementSpec, index_specs, specify_subclass
from . import requirements as code
from .aligned_heads import RTMDetHead, TOODHead
from .anchor_heads import AnchorHead, ATSSHead, GFLHead
from .base import BatchedHead as BatchedHead
from .yolox import YOLOXHead

__all__ = ['SPECS', 'ATSSHead', 'AnchorHead', 'GFLHead', 'RTMDetHead', 'TOODHead', 'YOLOXHead']


def _specify_head(subclass: type, *dependencies: StockCode) -> ReplacementSpec[type]:
    samplers = code.SAMPLING_RESULT, code.PSEUDO_SAMPLER, code.RANDOM_SAMPLER
    return specify_subclass(subclass, dependencies=(*samplers, *dependencies))


SPECS = index_specs(
    _specify_head(AnchorHead, code.ANCHOR_GENERATOR, code.DELTA_CODER),
    _specify_head(ATSSHead, code.ANCHOR_GENERATOR, code.DELTA_CODER),
    _specify_head(GFLHead, code.ANCHOR_GENERATOR, code.DISTANCE_CODER, code.INTEGRAL),
    _specify_head(RTMDetHead, code.POINT_GENERATOR),
    _specify_head(TOODHead, code.ANCHOR_GENERATOR, code.ATSS_TARGETS),
    _specify_head(YOLOXHead, code.POINT_GENERATOR),
)
