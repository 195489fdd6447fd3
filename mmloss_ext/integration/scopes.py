"""Finds the framework of a config, also under the scope of a project that is built on one."""

from typing import TYPE_CHECKING, Literal

from mmengine.registry import MODELS, DefaultScope

if TYPE_CHECKING:
    from mmengine.config import Config

Framework = Literal['mmseg', 'mmdet']
FRAMEWORKS: tuple[Framework, ...] = 'mmseg', 'mmdet'


def get_scope(cfg: 'Config') -> str | None:
    """The registry scope. A pure-Python config may have none: then its model's package is used."""
    model_type = (cfg.get('model') or {}).get('type')
    package = model_type.__module__.partition('.')[0] if isinstance(model_type, type) else None
    return cfg.get('default_scope') or package


def get_framework(cfg: 'Config') -> Framework | None:
    """The framework that the model's class derives from, or None if it is neither."""
    scope = get_scope(cfg)
    packages = [scope] if scope in FRAMEWORKS else _list_model_packages(cfg, scope)
    return next((name for name in FRAMEWORKS if name in packages), None)


def _list_model_packages(cfg: 'Config', scope: str | None) -> list[str | None]:
    model = cfg.get('model') or {}
    model_type = model.get('type')
    if isinstance(model_type, str):
        with (
            DefaultScope.overwrite_default_scope(scope),
            MODELS.switch_scope_and_registry(model.get('_scope_')) as registry,
        ):
            model_type = registry.get(model_type)
    return [base.__module__.partition('.')[0] for base in getattr(model_type, '__mro__', ())]
