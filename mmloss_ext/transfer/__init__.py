"""Transfer learning from patches, after Oquab et al. 2014, for MMDetection's datasets."""

from .classifier import PatchClassifier
from .metric import PatchAPMetric

__all__ = ['PatchAPMetric', 'PatchClassifier']
