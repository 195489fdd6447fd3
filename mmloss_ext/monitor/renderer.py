"""Renders captioned panels of an image, with masks and boxes drawn on it."""

from collections.abc import Sequence

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from mmengine.visualization import Visualizer
from numpy.typing import ArrayLike
from torch import Tensor

from .class_names import get_class_name
from .images import select_central_slice

PANEL_WIDTH = 448
PANELS_PER_ROW = 3
_CAPTION_HEIGHT = 24
# The saturated colors of tab20, followed by the light ones.
_PALETTE = 255 * np.array(matplotlib.colormaps['tab20'](np.r_[0:20:2, 1:20:2]))[:, :3]
_MIN_NAMED_FRACTION = 0.002  # a mask that covers less of its panel is drawn without its name

Panel = tuple[str, np.ndarray]  # a caption and an RGB image


def get_class_colors(labels: ArrayLike) -> np.ndarray:
    return _PALETTE[np.asarray(labels) % len(_PALETTE)]


class Renderer:
    """`image` is `(3, H, W)` in RGB. Its range is stretched to 0-255."""

    def __init__(self, image: Tensor) -> None:
        image = image.float().nan_to_num(0, 0, 0)
        image = 255 * (image - image.min()) / (image.max() - image.min()).clamp(min=1e-6)
        self.canvas = Visualizer()  # the Runner's visualizer may hold an unfinished image
        self.scale = PANEL_WIDTH / image.shape[2]
        self.size = max(round(image.shape[1] * self.scale), 1), PANEL_WIDTH
        resized = F.interpolate(image[None], self.size, mode='bilinear', antialias=True)
        self.image = resized[0].permute(1, 2, 0).cpu().numpy()
        self.grayscale = self.image.mean(2, keepdims=True).repeat(3, 2)

    def resize_map(self, values: Tensor) -> np.ndarray:
        image = select_central_slice(values[None])[None].float()
        return F.interpolate(image, self.size, mode='nearest-exact')[0, 0].cpu().numpy()

    def _draw_texts(self, texts: Sequence[str], positions: ArrayLike, color: str = 'black') -> None:
        if texts:
            style = {'facecolor': color, 'alpha': 0.6, 'pad': 0.5, 'edgecolor': 'none'}
            limits = np.array(self.size[::-1]) - (40, 10)
            clipped = np.asarray(positions).clip(0, limits.clip(min=0))
            self.canvas.draw_texts(list(texts), clipped, font_sizes=7, colors='white', bboxes=style)

    def draw_boxes(
        self,
        background: np.ndarray,
        boxes: Tensor,
        colors: ArrayLike,
        texts: Sequence[str] = (),
        is_highlight: bool = False,
    ) -> np.ndarray:
        """`colors` is one RGB triple, or one for each box.

        A highlight is thicker, and has its text at the opposite corner to avoid overlaps.
        """
        self.canvas.set_image(background)
        if len(boxes):
            limits = torch.tensor(self.size[::-1]) - 1
            corners = (boxes.nan_to_num().view(-1, 2, 2) * self.scale).clamp(min=0).minimum(limits)
            corners = corners.sort(1)[0]
            rgb = list(map(tuple, np.broadcast_to(colors, (len(boxes), 3)).astype(int).tolist()))
            width, corner_index, text_color = (2, 1, 'red') if is_highlight else (1, 0, 'black')
            self.canvas.draw_bboxes(corners.flatten(1), rgb, line_widths=width, alpha=1)
            self._draw_texts(texts, corners[:, corner_index], text_color)
        return self.canvas.get_image()

    def draw_masks(self, masks: dict[int, Tensor], class_names: Sequence[str]) -> np.ndarray:
        """Each class in its color, with its name at its innermost pixel. Overlaps are blended."""
        from scipy.ndimage import distance_transform_cdt

        color_sums = np.zeros_like(self.grayscale)
        mask_counts = np.zeros((*self.size, 1))
        texts, positions = [], []
        for label, full_size_mask in masks.items():
            mask = self.resize_map(full_size_mask) > 0
            color_sums[mask] += get_class_colors(label)
            mask_counts[mask] += 1
            if mask.mean() >= _MIN_NAMED_FRACTION:
                distances = distance_transform_cdt(np.pad(mask, 1))
                row, column = np.unravel_index(distances.argmax(), distances.shape)
                texts.append(get_class_name(class_names, label))
                positions.append((column - 12, row - 6))
        self.canvas.set_image(0.55 * color_sums / mask_counts.clip(min=1) + 0.45 * self.grayscale)
        self._draw_texts(texts, positions)
        return self.canvas.get_image()

    def draw_grid(self, panels: list[Panel]) -> np.ndarray:
        captions, images = zip(*panels, strict=True)
        height = max(map(len, images)) + _CAPTION_HEIGHT
        cells = [divmod(index, PANELS_PER_ROW) for index in range(len(panels))]
        corners = np.array(cells) * (height, PANEL_WIDTH + 4)
        grid = np.full((*(corners.max(0) + np.array([height, PANEL_WIDTH])), 3), 255, np.uint8)
        for (top, left), image in zip(corners, images, strict=True):
            grid[top + _CAPTION_HEIGHT :, left : left + PANEL_WIDTH][: len(image)] = image
        self.canvas.set_image(grid)
        self.canvas.draw_texts(list(captions), corners[:, ::-1] + 5, font_sizes=10, colors='black')
        return self.canvas.get_image()
