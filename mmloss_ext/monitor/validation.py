"""The hook that adds the loss on the validation set to the metrics."""

import copy
from collections import ChainMap, Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from mmengine.dist import all_gather_object, get_dist_info
from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook, ParamSchedulerHook
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.checks import check_count
from ..integration.random_state import fork_random_state
from ..integration.stock import unwrap_model
from .isolation import FailureLog, describe_error, disable_collectives
from .metric_consumers import is_loss_key, list_monitored_keys, minimize_loss_keys
from .pipelines import check_single_image_model

if TYPE_CHECKING:
    from mmengine.runner import Runner

ImageLosses = dict[int, dict[str, float]]  # the loss terms by dataset index


class _DetachOnDeepcopy(TorchFunctionMode):
    """`deepcopy` rejects a non-leaf tensor, which a head may have stored as an attribute."""

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if function is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def _copy_with_shared_parameters(model: nn.Module) -> nn.Module:
    """Some heads and losses update buffers or plain attributes in each call."""
    with _DetachOnDeepcopy():
        return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


class ValidationLossHook(Hook):
    """Logs the mean training loss of the validation images, and its terms, with the metrics.

    `save_best`, early stopping and plateau schedulers see these keys only if they name one.
    If the pass fails, the hook logs one warning, and that validation has no loss.

    Args:
        limit: The size of a fixed random subset of the images. None uses all of them.
    """

    priority = 'HIGHEST'  # before the metrics are logged, and before EMA weights are swapped out

    def __init__(self, limit: int | None = None) -> None:
        if limit is not None:
            check_count('limit', limit, 1)
        self.limit = limit
        self._dataset = None
        self._added_keys: list[str] = []  # by the latest validation; empty if its pass failed
        self._failures = FailureLog(type(self).__name__)
        self._consumers: list[Hook] = []

    def before_train(self, runner: 'Runner') -> None:
        for hook in runner.hooks:
            is_consumer = isinstance(hook, CheckpointHook | EarlyStoppingHook | ParamSchedulerHook)
            if is_consumer and hook not in self._consumers:
                self._consumers.append(hook)
                minimize_loss_keys(hook, runner.logger)
                hook.after_val_epoch = partial(self._call_consumer, hook, hook.after_val_epoch)

    def _call_consumer(
        self, hook: Hook, after_val_epoch: Callable, runner: 'Runner', metrics: dict
    ) -> None:
        """Call a hook that acts on the metrics, so that no added or absent loss misleads it.

        A detector without detections has no task metrics, and CheckpointHook skips only an
        empty dict or a score of None.
        """
        task_metrics = {key: x for key, x in metrics.items() if key not in self._added_keys}
        keys = list_monitored_keys(hook, runner)
        if not any(map(is_loss_key, keys)):
            after_val_epoch(runner, metrics=task_metrics)
        elif isinstance(hook, CheckpointHook):
            absent_keys = [
                key for key in keys if not (self._added_keys if is_loss_key(key) else task_metrics)
            ]
            after_val_epoch(runner, metrics=dict.fromkeys(absent_keys) | metrics)
        elif self._added_keys:
            after_val_epoch(runner, metrics=metrics)

    def _compute_rank_losses(self, runner: 'Runner', rank: int, world_size: int) -> ImageLosses:
        from . import inference  # it imports mmengine.runner

        check_single_image_model(runner.cfg)
        self._dataset = self._dataset or inference.build_dataset(runner.cfg, 'val')
        model = _copy_with_shared_parameters(unwrap_model(runner.model))
        model = inference.select_evaluated_model(model)
        inference.set_loss_mode(model)
        indices = inference.select_indices(self._dataset, self.limit)
        # A head that has imported a collective by name still calls it, so every rank is padded
        # to the same call count.
        offsets = range(rank, len(indices) + -len(indices) % world_size, world_size)
        rank_indices = [indices[offset % len(indices)] for offset in offsets]
        items = inference.iterate_items(self._dataset, rank_indices, runner.cfg.val_dataloader)
        return {i: inference.compute_image_losses(model, item, runner.cfg) for i, item in items}

    def _compute_mean_losses(self, runner: 'Runner') -> dict[str, float]:
        """Empty on every rank if any rank fails, as a partial mean is not comparable."""
        rank, world_size = get_dist_info()
        losses, cause = {}, None
        try:
            with fork_random_state(), disable_collectives():
                losses = self._compute_rank_losses(runner, rank, world_size)
        except Exception as error:
            cause = describe_error(error)
        losses_by_rank, causes = zip(*all_gather_object((losses, cause)), strict=True)
        if cause := next(filter(None, causes), None):
            self._failures.warn_once(runner.logger, 'compute the validation loss', cause)
            return {}
        image_losses = ChainMap(*losses_by_rank)  # a padded index counts once
        totals = Counter[str]()
        for terms in image_losses.values():
            totals.update(terms)
        return {f'val_{name}': total / len(image_losses) for name, total in totals.items()}

    def after_val_epoch(self, runner: 'Runner', metrics: dict | None = None) -> None:
        mean_losses = self._compute_mean_losses(runner)
        self._added_keys = list(mean_losses)
        if metrics is not None:
            metrics.update(mean_losses)
        # LogProcessor would average each over the last ten validations, or repeat an old value.
        history = runner.message_hub.log_scalars
        for key in list(history):
            if key.startswith('val/') and is_loss_key(key.removeprefix('val/')):
                del history[key]
