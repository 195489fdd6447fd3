"""One axis of the Euclidean distance transform in torch, over all pixel pairs of each line."""

import torch
from torch import Tensor

_CPU_PAIRS_PER_CHUNK, _GPU_PAIRS_PER_CHUNK = 1 << 20, 1 << 26


def compute_axis_distances(squares: Tensor, spacing: float, are_seeds: bool) -> Tensor:
    row_count, length, width = squares.shape
    indices = torch.arange(length, dtype=squares.dtype, device=squares.device)
    pairwise = (indices[:, None] - indices).mul_(spacing).square_()
    pair_count = _CPU_PAIRS_PER_CHUNK if squares.is_cpu else _GPU_PAIRS_PER_CHUNK
    lines = squares.mT.reshape(-1, 1, length).split(max(pair_count // length**2, 1))
    chunks = [(chunk + pairwise).amin(2) for chunk in lines]
    return torch.cat(chunks).view(row_count, width, length).mT.contiguous()
