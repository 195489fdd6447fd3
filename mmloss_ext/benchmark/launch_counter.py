"""Counts a step's kernel launches, host synchronizations and memory traffic, without a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten
from torch.utils.weak import WeakTensorKeyDictionary

from ..kernels import PRIMITIVES, eager
from ..ops import backend, deferred_checks

_NO_KERNEL_OPS = {
    '_unsafe_view', 'empty', 'empty_like', 'empty_strided', 'is_same_size', 'new_empty',
    'new_empty_strided', 'promote_types', 'record_stream', 'resize_', 'result_type', 'set_',
    'randperm',  # mmdet's samplers draw it on the host
}  # fmt: skip
_SYNCHRONIZING_OPS = {'_local_scalar_dense', '_unique2', 'equal', 'masked_select', 'nonzero'}
_INDEXING_OPS = {'index', 'index_put', 'index_put_', '_index_put_impl_'}
_HOST_COPY_METHODS = Tensor.cpu, Tensor.numpy, Tensor.tolist


@dataclass
class Work:
    launches: int = 0
    syncs: int = 0
    bytes: int = 0

    def add_launch(self, *arguments: object) -> None:
        """Count each tensor as read or written once, excluding its broadcast dimensions."""
        self.launches += 1
        for tensor in {id(x): x for x in _list_tensors(arguments)}.values():
            sizes = [n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
            self.bytes += torch.Size(sizes).numel() * tensor.element_size()


def _list_tensors(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(nested)[0] if isinstance(leaf, Tensor)]


class _OperatorCounter(TorchDispatchMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work

    def __torch_dispatch__(
        self, operator: OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        indices = _list_tensors(args[1]) if name in _INDEXING_OPS else []
        self.work.syncs += name in _SYNCHRONIZING_OPS or any(x.dtype == torch.bool for x in indices)
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if not is_view and name not in _NO_KERNEL_OPS and name != '_local_scalar_dense':
            self.work.add_launch(args, kwargs, result)
        return result


class _HostCopyCounter(TorchFunctionMode):
    """Counts copies to the host, which dispatch no operator when the step runs on the CPU."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work
        self._host_tensors = WeakTensorKeyDictionary()

    def __torch_function__(
        self, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = function(*args, **kwargs or {})
        is_on_host = bool(args) and isinstance(args[0], Tensor) and args[0] in self._host_tensors
        self.work.syncs += function in _HOST_COPY_METHODS and not is_on_host
        if function is Tensor.cpu:
            result = result.view_as(result)  # on the CPU, `cpu` returns its argument
        if isinstance(result, Tensor) and (function is Tensor.cpu or is_on_host):
            self._host_tensors[result] = True  # so `x.cpu().detach().numpy()` counts once
        return result


@contextmanager
def mock_triton_launches(on_launch: Callable[..., None]) -> Iterator[None]:
    """Run the losses on the Triton path, with `on_launch` called in place of each launch.

    The values come from the torch backend.
    """
    from ..kernels import gpu

    def launch_and_compute(name: str, *arguments: object) -> object:
        results = getattr(gpu, name)(*arguments)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            values = getattr(eager, name)(*arguments)
            if name == 'encode_labels':
                values = values[0], values[0] >= 0, values[2]
            for result, value in zip(*(tree_flatten(x)[0] for x in (results, values)), strict=True):
                if result is not None:
                    result.copy_(value.reshape(result.shape))
        return results

    names = [name for name in PRIMITIVES if getattr(gpu, name) is not getattr(eager, name)]
    primitives = {name: partial(launch_and_compute, name) for name in names}
    stub = SimpleNamespace(**vars(gpu) | primitives)
    with (
        patch.object(backend, '_select_backend', lambda name, device: stub),
        patch('mmloss_ext.kernels.gpu.runtime.run_kernel', on_launch),
    ):
        yield


def count_work(step: Callable[[], object], triton: bool = False) -> Work:
    """Count the work of `step` after one warm-up call, on the Triton or the torch backend."""
    work = Work()

    def count_launch(kernel: object, programs: int, arguments: tuple, constants: dict) -> None:
        work.add_launch(arguments)

    with (
        mock_triton_launches(count_launch) if triton else backend.use_backend('torch'),
        # On CUDA, the flags of the label checks are copied to the host asynchronously.
        patch.object(deferred_checks, '_start_check', lambda *_: None),
    ):
        step()
        vars(work).update(vars(Work()))
        with _OperatorCounter(work), _HostCopyCounter(work):
            step()
    return work
