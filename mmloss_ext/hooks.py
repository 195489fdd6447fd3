from typing import TYPE_CHECKING

from mmengine.hooks import Hook

from .acceleration import accelerate, accelerate_evaluation
from .core.checks import check_flag
from .integration.stock import unwrap_model
from .ops import finish_checks

if TYPE_CHECKING:
    from mmengine.runner import Runner


class FusedLossHook(Hook):
    """Runs a model's stock and mmloss_ext losses and assigners as fused kernels."""

    def __init__(self, enabled: bool = True) -> None:
        check_flag('enabled', enabled)
        self.enabled = enabled

    def before_train(self, runner: 'Runner') -> None:
        if self.enabled:
            accelerate(unwrap_model(runner.model))

    def before_val(self, runner: 'Runner') -> None:
        self._accelerate_loop(runner, runner.val_loop)

    def before_test(self, runner: 'Runner') -> None:
        self._accelerate_loop(runner, runner.test_loop)

    def _accelerate_loop(self, runner: 'Runner', loop: object) -> None:
        if self.enabled:
            accelerate_evaluation(unwrap_model(runner.model), getattr(loop, 'evaluator', None))

    def after_train(self, runner: 'Runner') -> None:
        finish_checks()  # on a GPU, the label checks of the last batches are still pending
