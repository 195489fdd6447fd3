"""The hook that records one training as a `Run`."""

import math
import statistics
from dataclasses import asdict
from numbers import Real
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..integration.stock import unwrap_model
from ..version import __version__
from .class_scores import ClassScores, observe_class_scores
from .study import Run, write_json

RUN_FILE = 'run.json'
# These keys are in the MessageHub, so that a checkpoint stores them for a resume.
_CURVES_KEY, _FIRST_LOSS_KEY = 'compare/curves', 'compare/first_loss'
_CURVE_POINT_COUNT = 100
_DIVERGENCE_RATIO = 100  # of the final loss to the first loss


def _mask_non_finite(value: float | Real) -> float | None:
    return float(value) if math.isfinite(value) else None


def _serialize_scores(scores: dict) -> dict[str, float | None]:
    return {str(key): _mask_non_finite(x) for key, x in scores.items() if isinstance(x, Real)}


class RecordRunHook(Hook):
    priority = 'LOW'  # after IterTimerHook, before CheckpointHook

    def before_train(self, runner: Runner) -> None:
        self.curves = runner.message_hub.get_info(_CURVES_KEY) or {'training': [], 'validation': []}
        runner.message_hub.update_info(_CURVES_KEY, self.curves)
        self.window: list[tuple[float, float]] = []  # loss and seconds, since the last point
        self.validated_iteration = None
        self.class_scores: ClassScores = '', {}
        for metric in runner.val_loop.evaluator.metrics:
            observe_class_scores(metric, lambda scores: setattr(self, 'class_scores', scores))

    def after_train_iter(self, runner: Runner, **_: object) -> None:
        hub = runner.message_hub
        loss = float(hub.get_scalar('train/loss').current())
        if not hub.get_info(_FIRST_LOSS_KEY):  # a batch without labels has a loss of 0
            hub.update_info(_FIRST_LOSS_KEY, _mask_non_finite(loss))
        self.window.append((loss, float(hub.get_scalar('train/time').current())))
        interval = math.ceil(runner.max_iters / _CURVE_POINT_COUNT)
        if self.every_n_train_iters(runner, interval) or self.is_last_train_iter(runner):
            losses, seconds = zip(*self.window, strict=True)
            mean_loss = _mask_non_finite(sum(losses) / len(losses))
            point = {'loss': mean_loss, 'iteration': runner.iter + 1}
            self.curves['training'].append(point | {'step_seconds': statistics.median(seconds)})
            self.window = []

    def after_val_epoch(self, runner: Runner, metrics: dict) -> None:
        self.validated_iteration = runner.iter
        point = {'iteration': runner.iter, 'scores': _serialize_scores(metrics)}
        self.curves['validation'].append(point)

    def _has_diverged(self, runner: Runner) -> bool:
        first_loss = runner.message_hub.get_info(_FIRST_LOSS_KEY) or math.inf
        final_losses = [point['loss'] or 0 for point in self.curves['training'][-3:]] or [0]
        is_finite = all(x.isfinite().all() for x in unwrap_model(runner.model).parameters())
        return not is_finite or statistics.median(final_losses) > _DIVERGENCE_RATIO * abs(
            first_loss
        )

    def after_train(self, runner: Runner) -> None:
        if self.validated_iteration != runner.iter:  # as after a resume from the last checkpoint
            runner.val_loop.run()
        if runner.rank != 0:
            return
        scores = self.curves['validation'][-1]['scores']
        run = Run(
            seed=runner.seed,
            scores=dict.fromkeys(scores) if self._has_diverged(runner) else scores,
            class_metric=self.class_scores[0],
            class_scores=_serialize_scores(self.class_scores[1]),
            environment={
                'device': torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU',
                'threads': str(torch.get_num_threads()),
                'torch': str(torch.__version__),
                'mmloss_ext': __version__,
            },
            **self.curves,
        )
        write_json(Path(runner.work_dir, RUN_FILE), asdict(run))
