"""Tracing of a loss into the graph of `torch.compile`.

Dynamo records one call of `run_loss`, whose arguments are the whole state of the loss: its class,
options, attributes and tensors. AOTAutograd then runs the loss's own code on fake tensors, which
leaves only torch's operators and those of `mmloss_ext.ops` in the graph.
"""

import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..core.options import Options
from ..core.schedules import Schedule
from ..ops.primitive import HAS_OPERATORS, is_tracing
from .running_statistics import CLASSES_BY_KEY, StatefulModule

if TYPE_CHECKING:
    from .base import Loss

# A module's path in the loss, its class key, its attributes, and its buffers.
ModuleState = tuple[str, str, dict[str, object], dict[str, Tensor | None]]


def serialize_options(loss: 'Loss', reassigned: set[str]) -> tuple[str | None, dict[str, Tensor]]:
    """Split the options of `loss` into pickled graph constants and graph inputs.

    A number that was `reassigned` after construction becomes an input, so that further assignments
    do not recompile. A schedule is a constant, which an operator evaluates. The constants are None
    if a graph cannot hold them.
    """
    constants: dict[str, object] = {}
    inputs: dict[str, Tensor] = {}
    for name, value in loss.explicit_options.items():
        types = loss.OPTIONS[name].types
        is_variable = Schedule in types and name not in loss.structural_options
        if name in reassigned and is_variable and isinstance(value, int | float):
            dtype = torch.int64 if isinstance(value, int) and int in types else torch.float64
            with torch.inference_mode(False):  # Dynamo treats a 0-d tensor as a Python float
                inputs[name] = torch.tensor([value], dtype=dtype, device='cpu')
            constants[name] = bool(value)  # for `is_enabled`
        elif isinstance(value, Tensor):
            inputs[name] = value
        else:
            constants[name] = value
    if any(isinstance(constants.get(name), Schedule) for name in loss.structural_options):
        return None, inputs
    try:
        return pickle.dumps(constants).decode('latin-1'), inputs
    except (pickle.PicklingError, AttributeError, TypeError):  # an option of a user's class
        return None, inputs


def _restore_options(loss: Options, pickled_constants: str, inputs: dict[str, Tensor]) -> None:
    """Invert `serialize_options`."""
    constants = pickle.loads(pickled_constants.encode('latin-1'))
    values = {name: entry.default for name, entry in loss.OPTIONS.items()} | constants | inputs
    for name, tensor in inputs.items():
        if name in constants:  # a reassigned number
            values[name] = tensor[0] if is_tracing() else tensor.item()
    plain_values = {name: x for name, x in values.items() if not isinstance(x, Schedule)}
    vars(loss).update(plain_values, explicit_options=inputs | constants, _symbols=None)


def _is_graph_argument(value: object) -> bool:
    if isinstance(value, dict):
        return all([_is_graph_argument(item) for item in value.values()])
    if isinstance(value, (list, tuple)):
        return all([_is_graph_argument(item) for item in value])
    return value is None or isinstance(value, (Tensor, bool, int, float, str))


def get_module_states(loss: nn.Module) -> list[ModuleState] | None:
    """Return None if `loss` holds an object that a graph cannot, such as a monitor's observer."""
    states = []
    for path, module in loss.named_modules():
        if not isinstance(module, StatefulModule):
            return None
        attributes: dict[str, object] = {
            name: getattr(module, name, None)
            for name in (*module._attribute_names, *module._parameters)
            if name not in module._buffers and name not in module._modules
        }
        if attributes.get('_constant_options', '') is None or not _is_graph_argument(attributes):
            return None
        states.append((path, module._class_key, attributes, dict(module._buffers)))
    return states


def _rebuild_modules(states: list[ModuleState]) -> dict[str, Any]:
    modules: dict[str, Any] = {}
    for path, class_key, attributes, buffers in states:
        module = modules[path] = object.__new__(CLASSES_BY_KEY[class_key])
        nn.Module.__init__(module)
        state = vars(module)
        state.update(attributes, _buffers=dict(buffers))
        if isinstance(module, Options):
            _restore_options(module, state['_constant_options'], state['_input_options'])
        if path:
            parent_path, _, name = path.rpartition('.')
            modules[parent_path]._modules[name] = module
    return modules


def run_loss(states: list[ModuleState], arguments: tuple, overrides: dict[str, object]) -> Tensor:
    """Call `run_eagerly` of the loss with these `states`. Dynamo records this as one graph node."""
    modules = _rebuild_modules(states)
    overrides = tree_map_only(torch.SymInt, int, dict(overrides))
    value = modules[''].run_eagerly(*arguments, overrides)
    # A loss moves its statistics to the device of its input. Only the originals outlive this call.
    for path, _, _, buffers in states:
        for name, original in buffers.items():
            if original is not None and (moved := modules[path]._buffers[name]) is not original:
                original.copy_(moved)
    return value


is_dynamo_tracing: Callable[[], bool] = bool  # on an older torch, a loss is a graph break
if HAS_OPERATORS:
    is_dynamo_tracing = torch.compiler.is_dynamo_compiling
    torch.compiler.allow_in_graph(run_loss)
