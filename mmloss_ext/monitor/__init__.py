"""Monitors hard example mining: statistics for the log, visualizations and the validation loss."""

from .hook import MiningHook
from .validation import ValidationLossHook

__all__ = ['MiningHook', 'ValidationLossHook']
