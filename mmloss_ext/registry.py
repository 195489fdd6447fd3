"""Registers our classes with a framework when that framework is imported, and no earlier."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from .functional import diou_nms

# For each framework: a package of ours, a registry, and the names of the classes that go there.
_MONITOR_HOOKS = 'monitor', 'HOOKS', 'MiningHook ValidationLossHook'
_REGISTRATIONS = {
    'mmseg': [
        ('seg', 'MODELS', 'PixelCrossEntropyLoss OhemCELoss EdgeOhemCELoss PixelFocalLoss'),
        ('seg', 'MODELS', 'PixelGHMLoss SoftDiceLoss SelfAdjustingDiceLoss LovaszIoULoss'),
        ('seg', 'MODELS', 'BoundaryDistanceLoss HausdorffDTLoss CentrelineDiceLoss'),
        ('seg', 'TASK_UTILS', 'HardPixelSampler'),
        ('seg', 'TRANSFORMS', 'LabelsToChannels'),
        ('seg', 'METRICS', 'MultiLabelIoUMetric'),
        ('seg', 'HOOKS', 'FusedLossHook'),
        _MONITOR_HOOKS,
    ],
    'mmdet': [
        ('det', 'MODELS', 'ClsCrossEntropyLoss ClsOhemLoss ClsFocalLoss ClsGHMLoss ClsMALLoss'),
        ('det', 'MODELS', 'ClsQualityFocalLoss ClsVarifocalLoss ClsGaussianFocalLoss'),
        ('det', 'MODELS', 'BoxIoULoss AlphaIoULoss EfficientIoULoss FocalEIoULoss'),
        ('det', 'MODELS', 'BoxCoordLoss BoxDistributionFocalLoss MaskDiceLoss'),
        ('det', 'MODELS', 'AMSoftmaxLoss BatchHardTripletLoss EmbeddingReIDHead'),
        ('det', 'TASK_UTILS', 'HardRoISampler StratifiedHardRoISampler BoxIoUCost BoxOverlaps'),
        ('det', 'TASK_UTILS', 'FusedMaxIoUAssigner FusedATSSAssigner FusedTaskAlignedAssigner'),
        ('det', 'TASK_UTILS', 'FusedSimOTAAssigner FusedDynamicSoftLabelAssigner'),
        ('det', 'TRANSFORMS', 'LoadIgnoreRegions'),
        ('det', 'HOOKS', 'FusedLossHook ShardCentresHook'),
        ('transfer', 'MODELS', 'PatchClassifier'),
        ('transfer', 'METRICS', 'PatchAPMetric'),
        _MONITOR_HOOKS,
    ],
}


def list_registered_classes(framework: str) -> list[tuple[str, type]]:
    """Return the registry name and the class of each registration."""
    return [
        (registry_name, getattr(import_module(f'mmloss_ext.{package}'), name))
        for package, registry_name, names in _REGISTRATIONS[framework]
        for name in names.split()
    ]


def _register_classes(framework: str, registries: ModuleType) -> None:
    for registry_name, cls in list_registered_classes(framework):
        registry = getattr(registries, registry_name)
        registry.register_module(module=cls)
        # A project's own scope, such as mmyolo's, sees the root registry but not the framework's.
        if registry_name == 'HOOKS' and cls.__name__ not in registry.root.module_dict:
            registry.root.register_module(module=cls)


def _register_nms(module: ModuleType) -> None:
    """mmcv has no registry for NMS: it looks a type up among the names of its own module."""
    vars(module).setdefault('diou_nms', diou_nms)


def _import_modules(names: Sequence[str], trigger: ModuleType) -> None:
    for name in names:
        import_module(f'mmloss_ext.{name}')


_AFTER_IMPORT: dict[str, Callable[[ModuleType], None]] = {
    'mmengine.logging': partial(_import_modules, ['integration.log', 'runs.progress']),
    'mmengine.runner': partial(_import_modules, ['runs.pretrained']),
    'mmcv.ops.nms': _register_nms,
    **{f'{name}.registry': partial(_register_classes, name) for name in _REGISTRATIONS},
}


class _ImportWatcher:
    """Calls the entry of `_AFTER_IMPORT` once its module has loaded. It ignores other modules."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _AFTER_IMPORT else None
        if spec is not None and spec.loader is not None:
            execute_module = spec.loader.exec_module

            def execute_and_notify(module: ModuleType) -> None:
                execute_module(module)
                _AFTER_IMPORT[name](module)

            spec.loader.exec_module = execute_and_notify  # type: ignore[method-assign]
        return spec


def register_all() -> None:
    loaded_modules = {name: sys.modules.get(name) for name in _AFTER_IMPORT}
    if not all(loaded_modules.values()):
        sys.meta_path.insert(0, _ImportWatcher())
    for name, module in loaded_modules.items():
        if module is not None:
            _AFTER_IMPORT[name](module)
