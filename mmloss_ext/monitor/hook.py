"""The hook that reports on mining during training."""

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch
from mmengine.hooks import Hook, LoggerHook
from mmengine.structures import BaseDataElement

from ..core.checks import check_count, check_flag
from ..integration.random_state import fork_random_state
from ..integration.stock import unwrap_model
from .class_names import get_class_name, merge_class_names
from .images import is_loaded_as_bgr, select_images
from .isolation import FailureLog
from .recording import Recording
from .statistics import compute_mining_statistics

if TYPE_CHECKING:
    from mmengine.runner import Runner

_RECORDING_TASK = 'record a step'


def _list_image_paths(batch: object) -> list[str]:
    """The paths in the data samples of `batch`, including those of its branches and frames."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        return [path for item in batch for path in _list_image_paths(item)]
    if not isinstance(batch, BaseDataElement):
        return []
    frames = getattr(batch, 'video_data_samples', [batch])
    return [str(getattr(frame, 'img_path', '(no img_path)')) for frame in frames]


class MiningHook(Hook):
    """Logs mining statistics, visualizes the mined examples, and lists the images of a NaN loss.

    If one of these fails, the hook logs one warning, and training continues unchanged.

    Args:
        statistics: Add mining statistics to the iterations that `LoggerHook` logs.
        draw_interval: The number of iterations between visualizations. None disables them.
        draw_images: The number of images of the batch to visualize.
    """

    priority = 'ABOVE_NORMAL'  # before LoggerHook, and before a hook that raises on NaN

    def __init__(
        self, statistics: bool = True, draw_interval: int | None = None, draw_images: int = 2
    ) -> None:
        check_flag('statistics', statistics)
        if draw_interval is not None:
            check_count('draw_interval', draw_interval, 1)
        check_count('draw_images', draw_images, 1)
        self.statistics = statistics
        self.draw_interval = draw_interval
        self.draw_images = draw_images
        self._recording: Recording | None = None
        self._previous_paths: list[str] = []
        self._was_finite = True
        self._failures = FailureLog(type(self).__name__)

    def _is_logged(self, runner: 'Runner', batch_idx: int) -> bool:
        loader = runner.train_dataloader
        is_last = self.end_of_epoch(loader, batch_idx)
        return self.statistics and any(
            self.every_n_inner_iters(batch_idx, hook.interval)
            or (is_last and (not hook.ignore_last or len(loader) <= hook.interval))
            for hook in runner.hooks
            if isinstance(hook, LoggerHook)
        )

    def before_train_iter(
        self, runner: 'Runner', batch_idx: int, data_batch: object = None
    ) -> None:
        if self._recording is not None:  # the previous step raised, and the caller continued
            self._recording.close()
            self._recording = None
        with self._failures.catch_errors(runner.logger, _RECORDING_TASK):
            is_drawn = self.every_n_train_iters(runner, self.draw_interval or 0)
            if runner.rank == 0 and (is_drawn or self._is_logged(runner, batch_idx)):
                self._recording = Recording(unwrap_model(runner.model), for_drawing=is_drawn)

    def after_train_iter(
        self,
        runner: 'Runner',
        batch_idx: int,
        data_batch: object = None,
        outputs: dict | None = None,
    ) -> None:
        catch_errors = partial(self._failures.catch_errors, runner.logger)
        with catch_errors('check the loss for NaN'):
            self._report_nan(runner, _list_image_paths(data_batch), outputs or {})
        recording, self._recording = self._recording, None
        if recording is None:
            return
        recording.close()
        with catch_errors(_RECORDING_TASK), fork_random_state():
            recording.raise_observer_error()
            if self._is_logged(runner, batch_idx):
                with catch_errors('log the mining statistics'):
                    self._log_statistics(runner, recording)
            if recording.for_drawing:
                with catch_errors('draw the mined examples'):
                    self._draw_images(runner, recording)

    def _draw_images(self, runner: 'Runner', recording: Recording) -> None:
        from .visualization import draw_step  # matplotlib is slow to import

        is_bgr = is_loaded_as_bgr(runner.train_dataloader.dataset)
        images, _ = select_images(recording.batch)
        for index in range(min(self.draw_images, len(images))):
            grid = draw_step(recording, index, is_bgr=is_bgr)
            runner.visualizer.add_image(f'mining_{index}', grid, runner.iter + 1)

    def _log_statistics(self, runner: 'Runner', recording: Recording) -> None:
        """Per-class fractions get their own line: LoggerHook would repeat stale classes."""
        statistics, class_fractions = compute_mining_statistics(recording)
        for key, value in statistics.items():
            runner.message_hub.update_scalar(f'train/{key}', value, resumed=False)
        class_names = merge_class_names(runner.message_hub.get_info('dataset_meta') or {})
        for miner, fractions in class_fractions.items():
            by_name = {get_class_name(class_names, label): x for label, x in fractions.items()}
            line = '  '.join(f'{name}: {value:.2f}' for name, value in by_name.items())
            runner.logger.info(f'{miner}.kept by class  {line}')
            scalars = {f'{miner}.kept/{name}': value for name, value in by_name.items()}
            runner.visualizer.add_scalars(scalars, step=runner.iter + 1)

    @torch.no_grad()  # torch warns when a tensor that requires grad is converted to a float
    def _report_nan(self, runner: 'Runner', paths: list[str], outputs: dict) -> None:
        """Log only the first of consecutive non-finite steps, as NaN weights affect all later ones.

        mmengine has already read `outputs` for its log, so this adds no device synchronization.
        """
        is_finite = math.isfinite(float(outputs.get('loss', 0)))
        if self._was_finite and not is_finite:
            values = {name: float(value) for name, value in outputs.items()}
            terms = ', '.join(f'{name}={x}' for name, x in values.items() if not math.isfinite(x))
            lines = [f'Non-finite loss at iteration {runner.iter + 1}: {terms}. Images:', *paths]
            if self._previous_paths:
                lines.append('Images of the previous batch, whose gradient may be the cause:')
                lines += self._previous_paths
            runner.logger.error('\n'.join(lines))  # the only level that every rank prints
        self._was_finite = is_finite
        self._previous_paths = paths
