"""The priors of all levels as one tensor, cached by the sizes of the feature maps."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import TypeAlias

import torch
from mmdet.models.task_modules import AnchorGenerator, MlvlPointGenerator
from torch import Tensor

from ..... import ops
from ....assigners.ground_truth import upload

Generator: TypeAlias = AnchorGenerator | MlvlPointGenerator

_CACHE_SIZE = 16  # the largest grid, an RPN's, takes 10 MB


@dataclass
class PriorGrid:
    """All steps with the same shapes share these tensors, so they must not be modified."""

    priors: Tensor  # (N, 4): anchors, or the (x, y, stride, stride) of points
    level_sizes: list[int]  # the number of priors of each level
    level_indices: Tensor  # (N,)
    level_masks: Tensor  # (levels, N)
    map_sizes: Sequence[tuple[int, int]]
    level_strides: Sequence[int]

    @cached_property
    @torch.inference_mode(False)
    def strides(self) -> Tensor:
        """The `(N, 1)` stride of each prior."""
        strides = torch.tensor(self.level_strides, dtype=torch.float32, device='cpu')
        return upload(strides, self.priors.device)[self.level_indices, None]

    @cached_property
    @torch.inference_mode(False)
    def points(self) -> Tensor:
        """The `(N, 4)` coordinates (x, y, x, y) of priors that are points."""
        return self.priors[:, :2].repeat(1, 2)

    @cached_property
    @torch.inference_mode(False)
    def cell_centres(self) -> Tensor:
        """Priors that are points, shifted by half a stride."""
        positions, strides = self.priors.split(2, 1)
        return torch.cat([positions + strides * 0.5, strides], 1)

    @cached_property
    @torch.inference_mode(False)
    def scaled_centres(self) -> Tensor:
        """The `(N, 4)` centres (x, y, x, y) of priors that are anchors, in units of the stride."""
        return ((self.priors[:, :2] + self.priors[:, 2:]) / 2 / self.strides).repeat(1, 2)

    @cached_property
    def _cell_origins(self) -> Tensor:
        """The `(2, N)` pixel row and column at which each prior's feature map cell begins."""
        create_range = partial(torch.arange, dtype=torch.int32, device=self.priors.device)
        levels = []
        for size, stride, count in zip(
            self.map_sizes, self.level_strides, self.level_sizes, strict=True
        ):
            axes = [create_range(0, side * stride, stride) for side in size]
            cells = torch.stack(torch.meshgrid(axes, indexing='ij')).view(2, -1, 1)
            levels.append(cells.expand(2, -1, count // cells.shape[1]).flatten(1))
        return torch.cat(levels, 1)

    def find_valid(self, metas: Sequence[dict]) -> Tensor | None:
        """The `(images, N)` `valid_flags` of the generator, or None if all are True."""
        shapes = [tuple(meta['pad_shape'][:2]) for meta in metas]
        min_height, min_width = map(min, zip(*shapes, strict=True))
        if all(
            (height - 1) * stride < min_height and (width - 1) * stride < min_width
            for (height, width), stride in zip(self.map_sizes, self.level_strides, strict=True)
        ):
            return None
        limits = upload(torch.tensor(shapes, dtype=torch.int32, device='cpu'), self.priors.device)
        rows, columns = (self._cell_origins < limits[..., None]).unbind(1)
        return rows & columns


@lru_cache(maxsize=_CACHE_SIZE)
@torch.inference_mode(False)
def _create_grid(
    generator: Generator, map_sizes: tuple, device: torch.device, *generator_state: object
) -> PriorGrid:
    if isinstance(generator, AnchorGenerator):
        generator = copy.copy(generator)  # its own copy to the device would synchronize
        generator.base_anchors = [upload(x.cpu(), device) for x in generator.base_anchors]
        levels = generator.grid_priors(map_sizes, device=device)
    else:
        levels = generator.grid_priors(map_sizes, device=device, with_stride=True)
    level_sizes = list(map(len, levels))
    indices = torch.arange(len(levels), device=device)[:, None]
    level_indices = torch.cat([x.expand(n) for x, n in zip(indices, level_sizes, strict=True)])
    strides = [stride for stride, _ in generator.strides]
    masks = level_indices == indices
    return PriorGrid(torch.cat(levels), level_sizes, level_indices, masks, map_sizes, strides)


def get_prior_grid(generator: Generator, maps: Sequence[Tensor]) -> PriorGrid:
    """`maps` has one `(B, C, H, W)` tensor per level."""
    if isinstance(generator, AnchorGenerator):
        state = tuple([(x, x._version) for x in generator.base_anchors])
    else:
        state = generator.offset
    sizes = tuple([x.shape[2:] for x in maps])
    return _create_grid(generator, sizes, maps[0].device, tuple(generator.strides), state)


def format_border_error(border: float) -> str:
    return (
        f'No prior lies inside the image with train_cfg.allowed_border={border}. '
        'Set allowed_border=-1.'
    )


def find_inside(
    priors: Tensor, valid: Tensor | None, metas: Sequence[dict], border: float
) -> Tensor | None:
    """mmdet's `anchor_inside_flags` for all images. None stands for a mask that is all True."""
    if border < 0:
        return valid
    limits = [(meta['img_shape'][1] + border, meta['img_shape'][0] + border) for meta in metas]
    ends = upload(torch.tensor(limits, dtype=priors.dtype, device='cpu'), priors.device)
    inside = (priors[:, 2:] < ends[:, None]).all(2) & (priors[:, :2].amin(1) >= -border)
    inside = inside if valid is None else inside & valid
    ops.defer_check(~inside.any(1).all(), format_border_error(border))
    return inside


def flatten_levels(maps: Sequence[Tensor], width: int) -> Tensor:
    """Join `(B, A * width, H, W)` maps to `(B, N, width)`, in the order of the priors."""
    return torch.cat([x.flatten(2).mT for x in maps], 1).reshape(len(maps[0]), -1, width)
