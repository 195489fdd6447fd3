"""The exact Euclidean distance transform, on the device of its input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .backend import get_backend
from .primitive import Floats, Primitive, Tensors


def compute_squared_distances(seeds: Tensor, spacing: Sequence[float]) -> Tensor:
    """Compute the squared distance from each element to the nearest 0 of `seeds`.

    The other elements of `seeds` are infinite. The last `len(spacing)` dimensions are spatial.
    In an image or volume without a 0, all distances are infinite.
    """
    return _SquaredDistances()(seeds.detach(), scalars=spacing)[0]


@dataclass
class _SquaredDistances(Primitive, name='squared_distances'):
    """The scalars are the spacing."""

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        (seeds,) = tensors
        backend = get_backend(seeds)
        distances = seeds.contiguous()
        if seeds.numel():
            for index, axis in enumerate(range(-len(scalars), 0)):
                lines = distances.view(math.prod(seeds.shape[:axis]), seeds.shape[axis], -1)
                distances = backend.compute_axis_distances(lines, float(scalars[axis]), index == 0)
        return [distances.view(seeds.shape)]
