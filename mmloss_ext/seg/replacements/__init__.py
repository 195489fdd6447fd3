"""Fused equivalents of mmseg's classes, and their specifications."""
