"""Segmentation losses. `PixelLoss.forward` in `base.py` documents their common arguments."""
