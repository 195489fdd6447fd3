"""Trains a small network with the OHEM loss, on fused kernels and in plain torch.

It fails unless the fused kernels ran throughout, the network converged, and the first losses match.
"""

import argparse
import logging
import sys
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmloss_ext import functional, ops
from mmloss_ext.ops.backend import use_backend

CLASSES, STEPS, COMPARED_STEPS = 6, 150, 5


def make_batch(palette: Tensor) -> tuple[Tensor, Tensor]:
    """Patches whose noisy color determines their class, with some labels ignored."""
    labels = F.interpolate(torch.randint(CLASSES, (4, 1, 4, 6)).float(), (128, 192)).long()[:, 0]
    images = palette[labels].movedim(-1, 1) + 0.5 * torch.randn(4, 3, 128, 192)
    return images, labels.masked_fill(torch.rand(labels.shape) < 0.05, 255)


def train_network(device: torch.device, use_half: bool) -> tuple[Tensor, float]:
    """Return each step's loss, and the accuracy on new images."""
    torch.manual_seed(0)
    palette = torch.cat([torch.eye(3), -torch.eye(3)])
    layers = nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, CLASSES, 3, padding=1)
    network = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    losses = []
    for _ in range(STEPS):
        images, labels = (x.to(device) for x in make_batch(palette))
        logits = network(images)
        loss = functional.ohem_cross_entropy(logits.half() if use_half else logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    images, labels = (x.to(device) for x in make_batch(palette))
    predicted = F.interpolate(network(images), labels.shape[1:], mode='bilinear').argmax(1)
    return torch.stack(losses).cpu(), (predicted == labels)[labels != 255].float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--device', default='cuda', type=torch.device)
    device = parser.parse_args().device
    logging.basicConfig(level=logging.INFO, format='%(message)s')
    errors = []
    for use_half in False, True:
        curves = []
        for backend in 'auto', 'torch':
            start = time.perf_counter()
            with use_backend(backend):
                losses, accuracy = train_network(device, use_half)
            name = f'{backend}, {"float16" if use_half else "float32"} logits'
            print(
                f'{name}: loss {losses[0]:.4f} to {losses[-1]:.4f}, accuracy {accuracy:.1%}, '
                f'{time.perf_counter() - start:.1f} s with any compilation'
            )
            if not accuracy > 0.9:
                errors.append(f'{name}: expected an accuracy above 0.9, got {accuracy:.3f}')
            curves.append(losses[:COMPARED_STEPS])
        if not torch.allclose(curves[0], curves[1], rtol=0.01):
            errors.append(f'expected the first losses {curves[1]}, got {curves[0]}')
    if not ops.get_backend(torch.empty(0, device=device)).IS_FUSED:
        errors.append('the fused kernels did not run; see the log above')
    if errors:
        sys.exit(f'Failed: {"; ".join(errors)}.')


if __name__ == '__main__':
    main()
