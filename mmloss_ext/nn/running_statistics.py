"""Running statistics, which are stored in the state dict and are equal on all ranks."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, ClassVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from typing_extensions import Self

from ..core.distributed import get_world_size, sum_across_ranks
from ..ops import cast_scalar, is_tracing

# A graph's arguments cannot hold a class, so `tracing` passes its key in this table.
CLASSES_BY_KEY: 'WeakValueDictionary[str, type[StatefulModule]]' = WeakValueDictionary()
# Each module's calls under `torch.utils.checkpoint`, newest first: an input checksum, and buffers.
_snapshots: WeakKeyDictionary[nn.Module, deque[tuple[Tensor, dict]]] = WeakKeyDictionary()
_MAX_SNAPSHOTS = 64


def _has_saved_tensor_hooks() -> bool:
    """True in the forward pass of a non-reentrant checkpoint."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks('probe'):
            return False
    except RuntimeError:
        return True


def _compute_checksum(inputs: tuple[Tensor, ...]) -> Tensor:
    finite_inputs = [tensor.detach().float().nan_to_num(0, 0, 0) for tensor in inputs]
    return torch.stack([moment for x in finite_inputs for moment in (x.sum(), x.norm())])


def _clone_buffers(buffers: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
    return {name: buffer.clone() for name, buffer in buffers.items() if buffer is not None}


class StatefulModule(nn.Module):
    """A module whose buffers are running statistics, and which `tracing` can rebuild.

    The buffers follow the module's device, but are never cast below 32 bits, where a running mean
    would stop changing. A training call sums the observations of all ranks, as SyncBatchNorm does.
    Where a rank may skip a call, the parent module sets `sync_across_ranks` to False and averages
    the buffers itself.
    """

    sync_across_ranks = True
    observer: Callable[..., object] | None = None  # set by the monitor for one step
    _class_key: ClassVar[str]
    # Extended by each assignment, because Dynamo 2.10 cannot list an instance's attributes.
    _attribute_names: tuple[str, ...] = 'training', 'sync_across_ranks', 'observer'

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        cls._class_key = f'{cls.__qualname__}@{id(cls):x}'
        CLASSES_BY_KEY[cls._class_key] = cls

    if not TYPE_CHECKING:  # otherwise a type checker accepts any attribute

        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name not in self._attribute_names and name != '_symbols':  # `_symbols` is a cache
                vars(self)['_attribute_names'] = *self._attribute_names, name

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if '_attribute_names' not in state:  # pickled by release 0.3
            options = getattr(self, 'OPTIONS', ())
            for name in state.keys() - {*vars(nn.Module()), *options, 'explicit_options', 'handle'}:
                setattr(self, name, state[name])

    def is_training(self) -> bool:
        """False in evaluation mode, and in a sampler's pass without gradients."""
        return self.training and torch.is_grad_enabled()

    @contextmanager
    def replay_on_recomputation(self, *inputs: Tensor) -> Iterator[None]:
        """Make a block that reads and updates the buffers safe under `torch.utils.checkpoint`.

        The forward pass updates the buffers, and stores their previous values. The recomputation
        in the backward pass runs on a copy of those values, so it repeats the forward pass exactly.
        A module may be called several times in a step, so a checksum of `inputs` identifies the
        call. Outside a checkpoint, this launches no kernel.

        In `autograd.Function.forward`, which runs a reentrant checkpoint, `torch.no_grad` cannot be
        detected. So there every call in training mode updates the buffers.
        """
        if not self.training or is_tracing():
            yield
        elif torch._C._current_graph_task_id() >= 0 and self in _snapshots:
            checksum, current_buffers = _compute_checksum(inputs), dict(self._buffers)
            checksums = torch.stack([key.to(checksum.device) for key, _ in _snapshots[self]])
            index = int((checksums - checksum).abs().sum(1).argmin())
            self._buffers.update(_clone_buffers(_snapshots[self][index][1]))
            try:
                yield
            finally:
                self._buffers.update(current_buffers)
        else:
            # A reentrant checkpoint runs in `Function.forward`, where both autograd modes are off.
            is_reentrant = (
                not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
            )
            if is_reentrant or _has_saved_tensor_hooks():
                snapshot = _compute_checksum(inputs), _clone_buffers(self._buffers)
                _snapshots.setdefault(self, deque(maxlen=_MAX_SNAPSHOTS)).appendleft(snapshot)
            with torch.set_grad_enabled(is_reentrant or torch.is_grad_enabled()):
                yield

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        originals = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, converted in list(self.named_buffers(recurse=False)):
            if converted.element_size() < min(originals[name].element_size(), 4):
                setattr(self, name, originals[name].to(converted.device))
        return self


class RunningCounts(StatefulModule):
    """GHM's moving average of each bin count.

    The first nonzero count initializes a bin, and a count of 0 leaves the bin unchanged.
    """

    counts: Tensor

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.register_buffer('counts', torch.zeros(bins))

    def forward(self, counts: Tensor, momentum: float) -> Tensor:
        with self.replay_on_recomputation(counts):
            running = self.counts.to(counts)
            if self.is_training():
                if self.sync_across_ranks and get_world_size() > 1:
                    counts = sum_across_ranks(counts / get_world_size())
                averaged = counts.lerp(running, cast_scalar(momentum, counts.dtype))
                updated = torch.where(running > 0, averaged, counts)
                running = torch.where(counts > 0, updated, running)
                self.counts = self.counts.to(counts.device).copy_(running)
        return torch.where(running > 0, running, counts)
