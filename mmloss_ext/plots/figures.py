"""Creates the figures. No display is required."""

from collections.abc import Sequence

import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from ..functional import cls_focal_loss
from .box_simulation import CASES_PER_CENTRE, RADIUS, SimulationResult

_ERROR_RANGE = 1e-3, 10


def compute_focal_curve(probabilities: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Return a positive example's loss, and its gradient magnitude with respect to the logit."""
    logits = probabilities.logit()[:, None].requires_grad_()
    targets = torch.ones_like(logits)
    losses = cls_focal_loss(logits, targets, gamma=gamma, alpha=None, reduction='none')
    return losses.detach()[:, 0], -torch.autograd.grad(losses.sum(), logits)[0][:, 0]


def create_focal_figure(gammas: Sequence[float]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout='constrained')
    losses, gradients = panels = figure.subplots(1, 2)
    probabilities = torch.linspace(0.002, 0.998, 499, dtype=torch.float64)
    for gamma in gammas:
        label = f'$\\gamma$ = {gamma:g}' + (' (cross-entropy)' if gamma == 0 else '')
        for panel, values in zip(panels, compute_focal_curve(probabilities, gamma), strict=True):
            panel.plot(probabilities, values, label=label)
    losses.set(title='Focal loss', ylim=(0, 5))
    gradients.set(title='Gradient magnitude w.r.t. the logit', ylim=(0, None))
    for panel in panels:
        panel.set(xlabel='probability of the true class', xlim=(0, 1))
        panel.grid(alpha=0.3)
    losses.legend()
    return figure


def format_loss_name(kind: str) -> str:
    return 'Shape-IoU' if kind == 'shape' else f'{kind.removesuffix("iou").upper()}IoU'


def create_box_figure(results: dict[str, SimulationResult]) -> Figure:
    """Plot the mean error per step, and below it the final error per initial centre."""
    figure = Figure(figsize=(9, 5.8), layout='constrained')
    top, bottom = figure.subfigures(2, 1, height_ratios=(3, 2), squeeze=False)[:, 0]
    linear, logarithmic = curves = top.subplots(1, 2)
    maps = bottom.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for (kind, result), panel in zip(results.items(), maps, strict=True):
        for axes in curves:
            axes.plot(result.mean_errors, label=format_loss_name(kind))
        final_errors = result.errors[-1].clamp(*_ERROR_RANGE)
        mesh = panel.tripcolor(*result.centres.T, final_errors, norm=LogNorm(*_ERROR_RANGE))
        extent = -RADIUS, RADIUS
        panel.set(title=format_loss_name(kind), aspect='equal', xlim=extent, ylim=extent)
    for axes in curves:
        axes.set(xlabel='step', ylabel='mean error', xmargin=0)
        axes.grid(alpha=0.3)
    linear.set_ylim(0)
    logarithmic.set_yscale('log')
    logarithmic.legend()
    top.suptitle(f'Regression of {len(result.centres) * CASES_PER_CENTRE:,} boxes')
    bottom.suptitle('Final error by initial box centre, relative to the target centre')
    bottom.colorbar(mesh, ax=maps, shrink=0.7, pad=0.02)
    return figure
