"""Replacements of the heads that predict instance masks by dynamic convolutions."""

from mmdet.models import dense_heads

from .....integration.source_verification import StockCode
from .....integration.specification import index_specs, specify_subclass
from .. import dense
from .condinst import CondInstMaskHead
from .rtmdet_ins import RTMDetInsHead
from .solov2 import SOLOV2Head

SPECS = index_specs(
    specify_subclass(RTMDetInsHead, dependencies=dense.SPECS[dense_heads.RTMDetHead].dependencies),
    specify_subclass(
        CondInstMaskHead, dependencies=(StockCode(dense_heads.CondInstMaskHead, ('forward',)),)
    ),
    specify_subclass(SOLOV2Head),
)
