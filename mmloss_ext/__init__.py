"""Losses and hard-example mining for MMSegmentation and MMDetection.

Importing the package registers its classes with mmseg or mmdet, as soon as that is imported too.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from . import formula, functional, nn
from .acceleration import accelerate
from .config_lookup import stock_config
from .core.schedules import Schedule, set_step
from .ops import finish_checks
from .pickle_migration import install_stub_importer
from .registry import register_all
from .version import __version__

__all__ = [
    'Schedule',
    '__version__',
    'accelerate',
    'finish_checks',
    'formula',
    'functional',
    'nn',
    'set_step',
    'stock_config',
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        if name not in ('seg', 'det'):  # they need mmengine
            raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
        return import_module(f'{__name__}.{name}')


register_all()
install_stub_importer()
