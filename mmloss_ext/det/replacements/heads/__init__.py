"""Replacements of the stock head methods that stay slow with fused losses and assigners."""

from . import dense, masks, query, roi
from .dense import AnchorHead, ATSSHead, GFLHead, RTMDetHead, TOODHead
from .query import DETRHead

SPECS = dense.SPECS | query.SPECS | roi.SPECS | masks.SPECS

# Pickled models name these classes by this package.
__all__ = ['SPECS', 'ATSSHead', 'AnchorHead', 'DETRHead', 'GFLHead', 'RTMDetHead', 'TOODHead']
