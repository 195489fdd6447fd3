"""Online hard example mining for RoI heads."""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..core.options import Scheduled, option
from ..functional.roi_mining import select_rois
from ..kernels.expr import Expr, where
from ..nn.box_iou import Box
from ..nn.label_noise import LabelNoiseOptions
from ..ops import Columns, map_formula
from .head_specs import get_head_spec
from .matching import BoxOverlaps
from .roi_nms import compute_overlap_bits, suppress_overlaps
from .roi_scoring import RoILosses, RoIScorer

if TYPE_CHECKING:
    from mmdet.models.task_modules import AssignResult, SamplingResult
    from mmengine.structures import InstanceData

    from .roi_batch import RoIBatch

_NEAR_MISS_IOU = 0.25  # from this IoU on, background covers a labelled object and is not suppressed
_compute_iou = BoxOverlaps()


class Ranking(NamedTuple):
    """The RoIs that remain after NMS, by descending loss."""

    order: Tensor
    preferred: Tensor | None = None  # a mask of the RoIs that are selected before all others
    strata: Tensor | None = None


class RoIMining(NamedTuple):
    """The record of one image's RoI selection, for logs and visualizations.

    `ranking`, `kept` and `suppressed` are on the host.
    """

    candidates: 'SamplingResult'
    losses: RoILosses
    ranking: Ranking
    kept: Tensor  # a mask over `ranking.order`
    suppressed: Tensor | None = None  # a mask over `candidates`: probable label noise


class ScoredRoIs(NamedTuple):
    """The candidates of one image, on the host."""

    rows: np.ndarray  # into the image's RoIs
    cls: np.ndarray
    box: np.ndarray
    foreground: np.ndarray


HostRanking = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]  # the fields of `Ranking`


def _to_tensor(values: np.ndarray | None) -> Any:
    return None if values is None else torch.from_numpy(values)


def _has_positive_area(*boxes: Box) -> Expr:
    return where(reduce(and_, (box[k + 2] > box[k] for box in boxes for k in (0, 1))), 1, 0)


class HardRoISampler(LabelNoiseOptions):
    """Trains a RoI head on the RoIs of highest loss (OHEM, Shrivastava et al. 2016).

    Each RoI of an image is scored by the sum of the head's classification and box losses. NMS on
    that score removes near-duplicates, and the `num` hardest remaining RoIs are kept.
    """

    num: Scheduled[int] = option(128, 'The number of RoIs to keep per image.', at_least=1)
    pos_fraction: Scheduled[float | None] = option(
        None, 'The foreground quota, as a fraction of num. None: no quota.', above=0, at_most=1
    )
    nms_thr: Scheduled[float | None] = option(
        0.7, 'The IoU above which the easier RoI is dropped. None: no NMS.', above=0, at_most=1
    )
    class_agnostic_nms: bool = option(False, 'Apply NMS across labels.')
    negatives_only: bool = option(
        False, 'Rank only background. Foreground beyond its quota is sampled at random.'
    )
    neg_pos_ub: Scheduled[float] = option(
        -1, 'The maximum ratio of background to foreground RoIs. Negative: no limit.', at_least=-1
    )
    add_gt_as_proposals: bool = option(True, 'Add the ground-truth boxes to the candidates.')
    context: Any = option(None, 'The RoI head, which passes itself.')

    def on_options_changed(self) -> None:
        if not hasattr(self, 'scorer') or self.scorer.roi_head is not self.context:
            self.scorer: RoIScorer = RoIScorer(self.context, type(self).__name__)
            self._with_weights = get_head_spec(self.context).unpacks_neg_weights

    def is_training(self) -> bool:
        return self.context.training and torch.is_grad_enabled()

    @torch.compiler.disable
    def sample(
        self,
        assign_result: 'AssignResult',
        pred_instances: 'InstanceData',
        gt_instances: 'InstanceData',
        feats: Sequence[Tensor],
        **kwargs: object,
    ) -> 'SamplingResult':
        """Selects the RoIs of one image, in one `sample_batch` with the others of its batch."""
        from .roi_queue import ImageQueue, find_batch_features

        batch_feats, index = find_batch_features(feats)
        queue = vars(self).pop('_queue', None)
        if queue is None or not queue.is_next_image(batch_feats, index):
            queue = ImageQueue(self.sample_batch, batch_feats, index, self.add_gt_as_proposals)
        result = queue.add_image(assign_result, pred_instances.priors, gt_instances)
        if queue.images:
            vars(self)['_queue'] = queue
        return (result, None) if self._with_weights else result

    @torch.compiler.disable
    def sample_batch(self, rois: 'RoIBatch', feats: Sequence[Tensor]) -> 'list[SamplingResult]':
        """Selects the RoIs of all images, on the host.

        It synchronizes twice: to read the assignment, and to read the losses.
        """
        from .roi_batch import download_tensors

        host = download_tensors(**self._describe_rois(rois, feats))
        positives = list(map(np.flatnonzero, host['is_positive']))
        negatives = list(map(np.flatnonzero, host['is_negative']))
        scored_positives = [x[:0] for x in positives] if self.negatives_only else positives
        rows = list(map(np.concatenate, zip(scored_positives, negatives, strict=True)))
        candidates = rois.select_rows(scored_positives, negatives)
        losses, scores = self._score_candidates(candidates, feats, rows, host.get('level'))

        selections, records, stop = [], {}, 0
        for image, indices in enumerate(rows):
            span = slice(stop, stop := stop + len(indices))
            foreground = np.arange(len(indices)) < len(scored_positives[image])
            scored = ScoredRoIs(indices, scores['cls'][span], scores['box'][span], foreground)
            suppressed = None
            if self.noisy_labels:
                has_high_score = scores['max_score'][span] > self.get_suppression_threshold()
                suppressed = ~foreground & (host['is_near'][image, indices] == 0) & has_high_score
            overlap_bits = None if self.nms_thr is None else host['overlap_bits'][image]
            ranking = self._rank_unsuppressed(scored, suppressed, overlap_bits)
            selection, kept = self._select_ranked(scored, ranking, positives[image])
            selections.append(selection)
            if losses is not None and len(indices):
                records[image] = RoIMining(
                    candidates[image],
                    losses.select_rows(span),
                    Ranking(*map(_to_tensor, ranking)),
                    _to_tensor(kept),
                    _to_tensor(suppressed),
                )
        results = rois.select_rows(*zip(*selections, strict=True))
        for image, record in records.items():
            results[image].mining = record
        return results

    @torch.no_grad()
    def _describe_rois(self, rois: 'RoIBatch', feats: Sequence[Tensor]) -> dict[str, Tensor | None]:
        """What the host needs to know of each RoI apart from its losses, as float32."""
        # A zero-area box has no finite regression target, and would always rank first.
        operands = Columns(rois.boxes), Columns(rois.gt.gather_boxes(rois.gt_inds))
        is_negative = rois.gt_inds == 0
        fields = {
            'is_positive': map_formula(_has_positive_area, *operands).float(),
            'is_negative': is_negative.float(),
            'level': self.scorer.compute_levels(rois.boxes, feats),
        }
        if self.nms_thr is not None:
            labels = None
            if not self.class_agnostic_nms:
                labels = rois.labels.masked_fill(is_negative, self.scorer.bbox_head.num_classes)
            fields['overlap_bits'] = compute_overlap_bits(rois.boxes, labels, self.nms_thr)
        if self.noisy_labels:
            overlaps = _compute_iou(rois.boxes, rois.gt.box_table)
            fields['is_near'] = (overlaps >= _NEAR_MISS_IOU).any(2).float()
        return fields

    def _score_candidates(
        self,
        candidates: 'Sequence[SamplingResult]',
        feats: Sequence[Tensor],
        rows: Sequence[np.ndarray],
        levels: np.ndarray | None,
    ) -> tuple[RoILosses | None, dict[str, np.ndarray]]:
        """The losses of the `rows` of each image, and the host's copy of what ranks them."""
        from .roi_batch import download_tensors

        if not any(map(len, rows)):
            return None, dict.fromkeys(('cls', 'box', 'max_score'), np.zeros(0, np.float32))
        if levels is not None:
            levels = np.concatenate([levels[image, x] for image, x in enumerate(rows)])
        losses, max_scores = self.scorer(candidates, feats, levels), None
        if self.noisy_labels:
            if losses.logits is None:
                raise ValueError('noisy_labels=True requires bbox_head.with_cls=True, got False.')
            max_scores = self.scorer.compute_max_scores(losses.logits).float()
        return losses, download_tensors(cls=losses.cls, box=losses.box, max_score=max_scores)

    def _rank_unsuppressed(
        self, rois: ScoredRoIs, suppressed: np.ndarray | None, overlap_bits: np.ndarray | None
    ) -> HostRanking:
        indices = np.arange(len(rois.rows)) if suppressed is None else np.flatnonzero(~suppressed)
        if not len(indices):
            return indices, None, None
        subset = ScoredRoIs(*(x[indices] for x in rois))
        with np.errstate(invalid='ignore', over='ignore'):
            order, preferred, strata = self._rank_rois(subset, overlap_bits)
        return indices[order], preferred, strata

    def _rank_rois(self, rois: ScoredRoIs, overlap_bits: np.ndarray | None) -> HostRanking:
        return self._apply_nms(rois.cls + rois.box, rois.rows, overlap_bits), None, None

    def _apply_nms(
        self, scores: np.ndarray, rows: np.ndarray, overlap_bits: np.ndarray | None
    ) -> np.ndarray:
        if self.noisy_labels:  # randomized, so that a mislabelled RoI is not selected at every step
            scores = scores * np.asarray(torch.rand(len(scores), device='cpu'))
        # NaN ranks first, so that it propagates to the training loss.
        order = np.argsort(-np.nan_to_num(scores, nan=np.finfo(scores.dtype).max), kind='stable')
        if overlap_bits is None:
            return order
        return order[suppress_overlaps(overlap_bits, rows[order])]

    def _select_ranked(
        self, rois: ScoredRoIs, ranking: HostRanking, positives: np.ndarray
    ) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        """The positive and the negative rows to train on, and the kept mask over the ranking."""
        order, preferred, _ = ranking
        rows, foreground = rois.rows[order], rois.foreground[order]
        if self.negatives_only:
            permutation = np.asarray(torch.randperm(len(positives), device='cpu'))
            rows = np.concatenate([positives[permutation], rows])
            foreground = np.arange(len(rows)) < len(positives)
        keep = select_rois(
            foreground,
            self.num,
            pos_fraction=self.pos_fraction,
            neg_pos_ub=self.neg_pos_ub,
            preferred=preferred,
        )
        selection = np.sort(rows[keep & foreground]), np.sort(rows[keep & ~foreground])
        return selection, keep[len(keep) - len(order) :]

    def _sample_pos(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            f'{type(self).__name__} is not supported as pos_sampler or neg_sampler of '
            'CombinedSampler. Use it alone, with negatives_only=True to mine only background.'
        )

    _sample_neg = _sample_pos
