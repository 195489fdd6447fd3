"""A segmentor's validation step after its head: the resizes, the argmax and the IoU counts."""

import warnings
from functools import partial

import torch
from mmengine.config import ConfigDict
from mmengine.evaluator import Evaluator
from mmengine.structures import PixelData
from mmseg.evaluation import IoUMetric
from mmseg.models import EncoderDecoder, FCNHead
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from ..acceleration import accelerate_evaluation
from .measure import FUSED, Case, Step
from .seg_inputs import Shape


def _build_identity_segmentor(class_count: int, device: torch.device) -> EncoderDecoder:
    """Return a segmentor whose inputs are the logits of its head."""
    head = dict(type=FCNHead, in_channels=1, channels=1, num_classes=class_count)
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # the head's advice on its loss
        segmentor = EncoderDecoder(dict(type=nn.Identity), head, test_cfg=ConfigDict(mode='whole'))
    segmentor.decode_head.forward = nn.Identity().forward
    return segmentor.to(device).eval()


@torch.no_grad()
def _validate_batch(
    segmentor: EncoderDecoder, evaluator: Evaluator, logits: Tensor, labels: Tensor, meta: dict
) -> list:
    samples = [SegDataSample(gt_sem_seg=PixelData(data=x[None]), metainfo=meta) for x in labels]
    evaluator.metrics[0].results.clear()
    evaluator.process(segmentor.predict(logits, samples))
    return evaluator.metrics[0].results


def build_steps(shape: Shape, input_size: tuple[int, int], device: torch.device) -> dict[str, Step]:
    """The logits are resized to `input_size`, and then to the size of the labels."""
    inputs = shape.make_inputs(device)
    meta = {'img_shape': input_size, 'ori_shape': shape.label_size}
    steps: dict[str, Step] = {}
    for name in FUSED, 'mmseg':
        segmentor = _build_identity_segmentor(shape.class_count, device)
        evaluator = Evaluator(IoUMetric(prefix='val'))
        evaluator.dataset_meta = {'classes': range(shape.class_count)}
        if name == FUSED:
            accelerate_evaluation(segmentor, evaluator)
        steps[name] = partial(_validate_batch, segmentor, evaluator, *inputs, meta)
    return steps


_SHAPES_AND_INPUT_SIZES = (
    (Shape(1, 19, (128, 256), (1024, 2048), trained=True), (1024, 2048)),  # Cityscapes
    (Shape(1, 150, (128, 171), (600, 800), trained=True), (512, 683)),  # ADE20K
    (Shape(1, 21, (64, 86), (375, 500)), (512, 683)),  # Pascal VOC
    (Shape(1, 2, (584, 565), (584, 565)), (584, 565)),  # a U-Net, with full-size logits
)

CASES = [
    Case(f'validation {shape}', partial(build_steps, shape, input_size))
    for shape, input_size in _SHAPES_AND_INPUT_SIZES
]
