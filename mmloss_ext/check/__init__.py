"""Validates a config, its data files and its labels before a run starts."""

from .config import check_config, stop_on_faults
from .data import require_data
from .findings import Finding
from .labels import check_labels, require_labels

__all__ = [
    'Finding',
    'check_config',
    'check_labels',
    'require_data',
    'require_labels',
    'stop_on_faults',
]
