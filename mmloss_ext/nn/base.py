"""Base classes of all losses: the common options, and the dispatch of a call."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ..core.checks import check_choice
from ..core.ghm import CountSmoother
from ..core.options import Options, Scheduled, option
from ..core.reduction import Divisor, Reduction
from ..kernels.expr import Value
from ..ops.primitive import get_result_dtype
from . import tracing
from .running_statistics import RunningCounts, StatefulModule

LossInputs = tuple[Tensor, Tensor, Tensor | None]  # pred, target and weight


def call_formula_method(*operands: object, options: Any) -> Value:
    """Call the method `formula` on `options`, the symbolic proxy from `get_formula_kwargs`."""
    try:
        return options.formula(*operands)
    except AttributeError as error:
        if error.obj is not options:
            raise
        raise AttributeError(
            f'{type(options).__name__}.formula reads self.{error.name}, but a formula can read '
            'only numeric, boolean and string options, not attributes that are set in __init__ or '
            f'later. Declare it in the class body, as in `{error.name}: float = ...`.'
        ) from error


def create_shape_error(pred: Tensor, target: Tensor, expected: str) -> ValueError:
    shapes = f'{tuple(pred.shape)} and {tuple(target.shape)}'
    return ValueError(f'pred and target have shapes {shapes}, expected {expected}.')


class Loss(Options, StatefulModule):
    """Base of all losses."""

    reduction: Literal['mean', 'sum', 'none'] = option(
        'mean', "Reduction of the element-wise losses: 'mean', 'sum' or 'none'."
    )
    loss_weight: Scheduled[float] = option(1.0, 'Factor of the result.', at_least=0)

    structural_options: ClassVar[tuple[str, ...]] = ()  # numbers that determine shapes or loops
    is_stateful = True  # False for the module behind a function of `mmloss_ext.functional`
    _avg_factor_epsilon = 0.0  # nonzero in the replacement of an mmdet loss

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Divisor | None = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """`weight` multiplies each loss, and `avg_factor` replaces the divisor of a mean."""
        return self.dispatch_loss(pred, target, weight, avg_factor, reduction_override)

    def dispatch_loss(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Divisor | None = None,
        reduction: str | None = None,
        **overrides: object,
    ) -> Tensor:
        """Compute the loss eagerly or as a graph node. `overrides` are passed to `compute_loss`."""
        inputs = pred, target, weight
        kind = reduction or self.reduction
        is_traceable = tracing.is_dynamo_tracing() and self.has_static_shapes()
        if is_traceable and (states := tracing.get_module_states(self)):
            if avg_factor is not None and not isinstance(avg_factor, Tensor):
                # As a tensor, it may change from step to step without a recompilation.
                avg_factor = pred.new_zeros((), dtype=get_result_dtype(pred)) + avg_factor
            return tracing.run_loss(states, (inputs, avg_factor, kind), overrides)
        return self.run_eagerly(inputs, avg_factor, kind, overrides)

    def has_static_shapes(self) -> bool:
        """Whether the input shapes determine all other shapes, as a compiled graph requires."""
        return True

    @torch.compiler.disable
    def run_eagerly(
        self, inputs: LossInputs, avg_factor: Divisor | None, kind: str, overrides: Mapping
    ) -> Tensor:
        if kind not in ('mean', 'none'):
            check_choice('reduction', kind, ('mean', 'sum', 'none'))
            if avg_factor is not None:
                raise ValueError(f"avg_factor requires reduction='mean', got reduction={kind!r}.")
        reduction = Reduction(kind, avg_factor, self.loss_weight, self._avg_factor_epsilon)
        return self.compute_loss(*inputs, reduction, **overrides)

    def compute_loss(
        self, pred: Tensor, target: Tensor, weight: Tensor | None, reduction: Reduction, /
    ) -> Tensor:
        raise NotImplementedError

    def set_options(self, **options: object) -> None:
        inputs = vars(self).get('_input_options')  # None during construction
        super().set_options(**options)
        reassigned = set() if inputs is None else {*inputs, *options}
        self._constant_options, self._input_options = tracing.serialize_options(self, reassigned)

    def on_options_changed(self) -> None:
        for name, value in self.explicit_options.items():
            self._parameters.pop(name, None)
            if isinstance(value, torch.nn.Parameter):
                self._parameters[name] = value

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        reassigned = set(vars(self).get('_input_options', ()))
        self._constant_options, self._input_options = tracing.serialize_options(self, reassigned)

    def extra_repr(self) -> str:
        return ', '.join(f'{name}={value!r}' for name, value in self.explicit_options.items())


class EmbeddingLoss(Loss):
    """Base of the losses of `(N, D)` embeddings and their `(N,)` labels."""

    ignore_index: int = option(-100, 'Label of the rows to ignore.')

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        return self.dispatch_loss(embeddings, labels)


class GHMLoss(Loss):
    """Base of the GHM losses, in which every non-empty difficulty bin has the same total weight."""

    bins: int = option(10, "GHM's number of equal-width difficulty bins.", at_least=1)
    momentum: Scheduled[float] = option(
        0.0, "Fraction of GHM's running bin counts that each call keeps.", at_least=0, at_most=1
    )

    def check(self) -> None:
        super().check()
        if self.momentum == 1:
            raise ValueError('momentum=1 never updates the bin counts. Expected momentum < 1.')

    def on_options_changed(self) -> None:
        super().on_options_changed()
        running: RunningCounts | None = getattr(self, 'running', None)
        if not self.is_enabled('momentum'):
            running = None
        elif running is None or len(running.counts) != self.bins:
            running = RunningCounts(self.bins).train(self.training)
        self.running = running

    def get_count_smoother(self) -> CountSmoother | None:
        return self.running and partial(self.running, momentum=self.momentum)
