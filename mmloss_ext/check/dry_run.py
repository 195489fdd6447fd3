"""Runs training steps of a config's model on a synthetic batch, and records its loss calls."""

import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from mmengine.config import Config, ConfigDict
from mmengine.logging import MessageHub
from mmengine.registry import HOOKS, Registry
from torch import Tensor, nn

from ..core.schedules import Schedule
from ..integration.stock import is_stock_instance
from .config_tree import (
    get_option_name,
    get_type_name,
    is_component_key,
    is_known_class,
    list_entries,
    list_unknown_nodes,
    resolve_class,
    walk_config,
)
from .synthetic import BatchGenerator, build_model

_MAX_STEPS = 10**9
_MESSAGE_HUB_NAME = 'mmloss check'
_SAMPLER_METHODS = 'sample', '_sample_pos', '_sample_neg'


class Call(NamedTuple):
    """One call of a loss or a sampler."""

    args: tuple
    kwargs: dict
    result: Any


CallLog = dict[int, list[Call]]  # by the `id` of the loss or sampler


@contextmanager
def isolate_message_hub() -> Iterator[None]:
    """Use a temporary MessageHub. Heads and schedules read the training progress from it."""
    with patch.object(MessageHub, '_instance_dict', OrderedDict()):
        MessageHub.get_instance(_MESSAGE_HUB_NAME)
        yield


def _require_finite_rois(_: nn.Module, inputs: tuple) -> None:
    """mmcv's RoIAlign would read out of bounds for a non-finite RoI."""
    if not inputs[1].isfinite().all():
        raise FloatingPointError('the untrained network proposes RoIs with non-finite coordinates')


class DryRun:
    """Builds the model `model_cfg`, which is at `key` in `cfg`, for square images of `size`.

    `component_cfgs` maps the key of each loss and sampler to its config, and `components` to the
    objects that were built from it. `hook_names` has the classes of the enabled hooks.

    The real run may differ from the dry run. `has_known_calls` is whether it certainly calls the
    same losses and samplers, and `has_known_values` whether it also passes them the same kind of
    arguments, with the same outcome.
    """

    def __init__(
        self, key: str, model_cfg: ConfigDict, size: int, cfg: Config, registries: ModuleType
    ) -> None:
        self.key = key
        self.model_cfg = model_cfg
        self.batch_generator = BatchGenerator(cfg, size)
        default_hooks = list((cfg.get('default_hooks') or {}).values())
        hooks = list_entries('', [default_hooks, cfg.get('custom_hooks')])
        self.hook_names = {get_type_name(hook) for _, hook in hooks if hook.get('enabled', True)}
        unknown_keys = [name for name, _ in list_unknown_nodes(model_cfg)]
        hook_classes = [resolve_class(hook, HOOKS) for _, hook in hooks if 'type' in hook]
        self.has_known_calls = all(map(is_component_key, unknown_keys))
        self.has_known_values = (
            not unknown_keys
            and self.batch_generator.is_stock
            and all(map(is_known_class, filter(None, hook_classes)))
        )
        nodes = walk_config(key, model_cfg)
        self.component_cfgs = {k: dict(x) for k, x in nodes if 'type' in x and is_component_key(k)}
        builds = []
        original_build = Registry.build

        def record_build(registry: Registry, node: dict, *args: object, **kwargs: object) -> object:
            builds.append((copy(node), result := original_build(registry, node, *args, **kwargs)))
            return result

        with patch.object(Registry, 'build', record_build):
            self.model = build_model(model_cfg, registries.MODELS)
        self.modules = dict(self.model.named_modules(prefix=key, remove_duplicate=False))
        self.components: dict[str, list] = {}
        for name, node in self.component_cfgs.items():
            attribute = getattr(self.get_parent(name), get_option_name(name), None)
            candidates = [component for built_node, component in builds if built_node == node]
            if name in self.modules:
                candidates = [self.modules[name]]
            self.components[name] = [attribute] if attribute in candidates else candidates
        for module in self.modules.values():
            if is_stock_instance(module, 'mmcv.ops.RoIAlign'):
                module.register_forward_pre_hook(_require_finite_rois)

    def get_parent(self, key: str) -> nn.Module | None:
        """The module that has the option `key`."""
        return self.modules.get(key[: key.rindex(get_option_name(key)) - 1])

    def _list_components(self) -> list:
        return list({id(x): x for built in self.components.values() for x in built}.values())

    def get_phases(self) -> list[bool]:
        """The `is_late` of each step to run. A late step is needed if the losses change."""
        options = (getattr(x, 'explicit_options', {}) for x in self._list_components())
        has_schedule = any(isinstance(x, Schedule) for values in options for x in values.values())
        has_schedule |= 'initial_epoch' in str(self.model_cfg)  # a head switches its loss then
        has_late_phase = has_schedule or 'YOLOXModeSwitchHook' in self.hook_names
        return [False, True] if has_late_phase else [False]

    def run_step(self, is_late: bool, with_ignored: bool = True) -> dict:
        """Run the first step of training, or the last if `is_late`. Returns the losses."""
        step = _MAX_STEPS if is_late else 0
        MessageHub.get_current_instance().update_info_dict(
            {'iter': step, 'epoch': step, 'max_iters': _MAX_STEPS, 'max_epochs': _MAX_STEPS}
        )
        if 'YOLOXModeSwitchHook' in self.hook_names:  # mmdet and mmyolo name the flag differently
            self.model.bbox_head.use_l1 = self.model.bbox_head.use_bbox_aux = is_late
        batch = self.batch_generator.create_batch(self.model, self.model_cfg, with_ignored)
        with torch.enable_grad():
            losses = self.model(**batch, mode='loss')
            total = self.model.parse_losses(losses)[0]
            if isinstance(total, Tensor) and total.requires_grad:
                total.backward()
        return losses

    @contextmanager
    def record_calls(self) -> Iterator[CallLog]:
        calls: CallLog = defaultdict(list)

        def record_call(owner: object, method: Callable, *args: object, **kwargs: object) -> object:
            result = method(*args, **kwargs)
            snapshot = result.clone() if isinstance(result, Tensor) else result
            calls[id(owner)].append(Call(args, kwargs, snapshot))
            return result

        with ExitStack() as stack:
            for component in self._list_components():
                names = ('forward',) if isinstance(component, nn.Module) else _SAMPLER_METHODS
                for name in filter(partial(hasattr, component), names):
                    wrapper = partial(record_call, component, getattr(component, name))
                    stack.enter_context(patch.object(component, name, wrapper))
            yield calls

    def locate_error(self, error: Exception) -> tuple[str, object] | None:
        """The key and the instance of the loss, sampler or head that raised `error`.

        None for a network's forward pass, which may not support the synthetic batch or the CPU.
        """
        head_keys = {id(x): k for k, x in self.modules.items() if 'head' in get_option_name(k)}
        component_keys = {id(x): key for key, built in self.components.items() for x in built}
        location = None
        for frame, _ in traceback.walk_tb(error.__traceback__):
            instance = frame.f_locals.get('self')
            # A fused head computes its losses without calling them.
            for candidate in instance, frame.f_locals.get('loss'):
                if id(candidate) in component_keys:
                    return component_keys[id(candidate)], candidate
            if location and frame.f_code.co_name in ('forward', 'forward_single'):
                return None
            if id(instance) in head_keys:
                location = head_keys[id(instance)], instance
        return location
