"""Loads whole modules that release 0.3 pickled, as by `torch.save(model)`.

A pickle names each class by its module. So a module that has moved resolves to a stub, which has
only the names that such a pickle can hold. `core/options.py` renames the instance attributes.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType

_COMPONENT_MODULE = 'det.twins.parts'  # one subclass for each stock class, under the same name
_MOVED_NAMES = {
    'det.agreement:_after_head': 'det.buffer_sync:_schedule_sync',
    'det.agreement:_before_head': 'det.buffer_sync:_disable_loss_sync',
    'det.assigners.by_cost:FusedDynamicSoftLabelAssigner': 'det:FusedDynamicSoftLabelAssigner',
    'det.assigners.by_cost:FusedSimOTAAssigner': 'det:FusedSimOTAAssigner',
    'det.assigners.by_overlap:FusedMaxIoUAssigner': 'det:FusedMaxIoUAssigner',
    'det.assigners.by_rank:FusedATSSAssigner': 'det:FusedATSSAssigner',
    'det.assigners.by_rank:FusedTaskAlignedAssigner': 'det:FusedTaskAlignedAssigner',
    'engine.stock:WithStockBase': 'integration.stock:WithStockBase',
    'engine.twins:_new_head': 'pickle_migration:_restore_head',
    'nn.doubt:ClassTrust': 'nn.label_noise:LabelConfidence',
    'nn.running:RunningCounts': 'nn.running_statistics:RunningCounts',
    'seg.fusion:_first_step': 'seg.patching:_run_first_step',
}
_STUB_PACKAGES = 'engine', 'det.twins'
_STUB_MODULES = {_COMPONENT_MODULE, *_STUB_PACKAGES, *(x.partition(':')[0] for x in _MOVED_NAMES)}


def _restore_head(original: type, module: str, name: str) -> object:
    from .integration.patching import create_patched_instance

    task = module.split('.')[1]
    override = resolve_name(f'mmloss_ext.{task}.replacements.heads:{name}')
    head = create_patched_instance(original, override)
    vars(head)['replaces_stock_losses'] = True
    return head


class _StubModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        module = self.__name__.removeprefix('mmloss_ext.')
        if target := _MOVED_NAMES.get(f'{module}:{name}'):
            return resolve_name(f'mmloss_ext.{target}')
        if module == _COMPONENT_MODULE and name[0].isupper():
            components = import_module('mmloss_ext.det.replacements.components')
            for cls in components.SPECS:
                if cls.__name__ == name:
                    return components.get_patched_class(cls)
        raise AttributeError(f'module {self.__name__!r} has no attribute {name!r}')


class _StubImporter:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, module = name.partition('.')
        if package != 'mmloss_ext' or module not in _STUB_MODULES:
            return None
        return ModuleSpec(name, self, is_package=module in _STUB_PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StubModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A stub has no code."""


def install_stub_importer() -> None:
    sys.meta_path.append(_StubImporter())
