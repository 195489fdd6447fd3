"""Fused equivalents of mmdet's classes, and their specifications."""
