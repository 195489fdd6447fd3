"""Helpers for the tests of detection losses. They import neither mmdet nor mmengine."""

import torch


def compute_loss_and_gradient(loss, pred, *args, **options):
    pred = pred.clone().requires_grad_()
    value = loss(pred, *args, **options)
    return value.detach(), torch.autograd.grad(value, pred, torch.ones_like(value))[0]


def compute_ghm_mean(losses, difficulty, bins):
    """Return the mean, over the non-empty bins, of each bin's mean loss."""
    bin_indices = (difficulty * bins).long().clamp(max=bins - 1)
    return torch.stack(
        [losses[bin_indices == index].mean() for index in bin_indices.unique()]
    ).mean()
