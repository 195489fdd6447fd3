"""Visualizes one image: its labels, the prediction, its loss maps and the mined examples."""

from collections.abc import Iterator

import matplotlib
import numpy as np
import torch
from torch import Tensor

from ..det.samplers import RoIMining
from .class_names import get_class_name
from .images import restore_rgb_image, select_images
from .inference import ImagePrediction, get_horizontal_boxes, has_box_prediction, has_map_prediction
from .recording import Recording
from .renderer import Panel, Renderer, get_class_colors

_MAGENTA, _WHITE, _RED = (255, 0, 200), (255, 255, 255), (255, 0, 0)
_COLORMAP = matplotlib.colormaps['plasma']
_MIN_DRAWN_SCORE = 0.3  # of a predicted box


def _draw_label_panels(renderer: Renderer, prediction: ImagePrediction) -> Iterator[Panel]:
    sample, class_names = prediction.sample, prediction.class_names
    if has_box_prediction(sample):
        predicted = sample.pred_instances[sample.pred_instances.scores >= _MIN_DRAWN_SCORE]
        for caption, instances in ('labels', sample.gt_instances), ('prediction', predicted):
            texts = [get_class_name(class_names, label) for label in instances.labels.tolist()]
            if 'scores' in instances:
                texts = [f'{x} {p:.2f}' for x, p in zip(texts, instances.scores, strict=True)]
            colors = get_class_colors(instances.labels)
            yield caption, renderer.draw_boxes(renderer.image, instances.bboxes, colors, texts)
    elif has_map_prediction(sample):
        labels = sample.gt_sem_seg.data
        predicted = sample.seg_logits.data > 0 if len(labels) > 1 else sample.pred_sem_seg.data
        for caption, maps in ('labels', labels), ('prediction', predicted):
            if len(maps) > 1:
                masks = dict(enumerate(maps == 1))
            else:
                classes = maps[maps != prediction.ignore_index].unique().long().tolist()
                masks = {label: maps[0] == label for label in classes}
            yield caption, renderer.draw_masks(masks, class_names)


class _StepRenderer(Renderer):
    """Draws the panels of image `index` of a recorded batch."""

    def __init__(self, recording: Recording, index: int, is_bgr: bool) -> None:
        images, samples = select_images(recording.batch)
        is_pair = isinstance(samples, list) and isinstance(samples[index].get('img_path'), list)
        super().__init__(restore_rgb_image(images[index], recording.preprocessor, is_bgr, is_pair))
        self.recording = recording
        self.index = index
        if isinstance(samples, dict):  # mmyolo's collate_fn: rows of image index, label and box
            rows = samples.get('bboxes_labels', torch.zeros(0, 6))
            boxes = rows[rows[:, 0] == index, 2:]
        else:
            boxes = samples[index].get('gt_instances', {}).get('bboxes', torch.zeros(0, 4))
        self.gt_boxes = get_horizontal_boxes(boxes)

    def draw_input_panel(self) -> Panel:
        if len(self.gt_boxes):
            return 'ground truth', self.draw_boxes(self.image, self.gt_boxes, _WHITE)
        return 'image', self.image

    def draw_pixel_panels(self) -> Iterator[Panel]:
        for name, miners, classes, batch_losses in self.recording.loss_maps:
            if classes.ndim < 3:  # PointRend's losses get points, not maps
                continue
            is_valid = self.resize_map(classes[self.index]) >= 0
            losses = self.resize_map(batch_losses[self.index])
            finite_losses = losses[is_valid & np.isfinite(losses)]
            limit = max(np.quantile(finite_losses, 0.99), 1e-6) if finite_losses.size else 1
            heat_map = 255 * _COLORMAP(np.nan_to_num(losses / limit, nan=1))[..., :3]
            blended = 0.75 * heat_map + 0.25 * self.grayscale
            image = np.where(is_valid[..., None], blended, 0.5 * self.grayscale)
            yield f'{name}: loss 0 to {limit:.3g}', image
            for miner in miners:
                yield from self._draw_selection_panels(miner)

    def _draw_selection_panels(self, miner: str) -> Iterator[Panel]:
        pixels = self.recording.pixel_selections[miner]
        valid_count = (pixels.classes[self.index] >= 0).sum().clamp(min=1)
        overlays = ('kept', pixels.kept, _MAGENTA), ('doubted', pixels.suppressed, _RED)
        for key, masks, color in overlays:
            if masks is not None:
                mask = masks[self.index]
                blended = 0.6 * np.array(color) + 0.4 * self.grayscale
                image = np.where(self.resize_map(mask)[..., None], blended, self.grayscale)
                yield f'{miner}: {mask.sum() / valid_count:.1%} {key}', image

    def draw_roi_panels(self) -> Iterator[Panel]:
        for miner, results in self.recording.rois.items():
            # A track head samples the key and the reference frames, in an order of its own.
            if self.index >= len(results) or 'track_head' in miner:
                continue
            result = results[self.index]
            mining = getattr(result, 'mining', None)
            canvas = self.draw_boxes(0.6 * self.grayscale, self.gt_boxes, _WHITE)
            groups = ('foreground', result.pos_priors), ('background', result.neg_priors)
            for group, priors in groups:
                caption = f'{miner}: {len(priors)} {group}'
                colors = np.array(_MAGENTA)
                if mining is not None:
                    mined_priors, losses = _get_mined_boxes(mining, group == 'foreground')
                    if len(losses):
                        limit = losses.max().clamp(min=1e-6)
                        colors = _COLORMAP((losses / limit).numpy(), bytes=True)[:, :3]
                        caption += f', loss 0 to {limit:.3g}'
                        priors = mined_priors
                yield caption, self.draw_boxes(canvas, get_horizontal_boxes(priors), colors)
            if mining is not None and mining.suppressed is not None:
                boxes = get_horizontal_boxes(mining.candidates.priors[mining.suppressed])
                yield f'{miner}: {len(boxes)} doubted', self.draw_boxes(canvas, boxes, _RED)


def _get_mined_boxes(mining: RoIMining, is_foreground: bool) -> tuple[Tensor, Tensor]:
    """The kept boxes of one group and their losses. The hardest come last, to be drawn on top."""
    kept = mining.ranking.order[mining.kept].flip(0).cpu()
    kept = kept[(kept < len(mining.candidates.pos_inds)) == is_foreground]
    losses = (mining.losses.cls + mining.losses.box).cpu()[kept]
    return get_horizontal_boxes(mining.candidates.priors)[kept], losses.nan_to_num()


@torch.no_grad()
@matplotlib.rc_context({'text.parse_math': False})
def draw_step(
    recording: Recording, index: int, prediction: ImagePrediction | None = None, is_bgr: bool = True
) -> np.ndarray:
    """An RGB grid of panels for image `index` of a `Recording` with `for_drawing=True`.

    `is_bgr` is the order of the channels as they were loaded, before the data preprocessor.
    """
    step = _StepRenderer(recording, index, is_bgr)
    panels = [step.draw_input_panel(), *step.draw_pixel_panels(), *step.draw_roi_panels()]
    if prediction is not None:
        panels += _draw_label_panels(Renderer(prediction.image), prediction)
    return step.draw_grid(panels)


@matplotlib.rc_context({'text.parse_math': False})
def draw_findings(prediction: ImagePrediction, findings: list[dict]) -> np.ndarray:
    """The labels beside the prediction, with a numbered box around each finding."""
    renderer = Renderer(prediction.image)
    boxes = torch.tensor([finding['box'] for finding in findings]).float()
    numbers = [str(index + 1) for index in range(len(findings))]
    panels = [('image', renderer.image)]
    for caption, image in _draw_label_panels(renderer, prediction):
        highlighted = renderer.draw_boxes(image, boxes, _RED, numbers, is_highlight=True)
        panels.append((caption, highlighted))
    return renderer.draw_grid(panels)
