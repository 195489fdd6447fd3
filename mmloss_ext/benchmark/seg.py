"""Segmentation benchmarks on real mmseg heads, against stock losses and other libraries."""

import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from mmengine.registry import DefaultScope
from mmengine.structures import PixelData
from mmseg.models import FCNHead
from mmseg.models.losses import accuracy
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from ..acceleration import accelerate
from ..nn import OhemCELoss
from .measure import FUSED, Case, Step, make_backward_step, make_case
from .seg_inputs import IGNORE_INDEX, Shape
from .seg_torch import MIN_KEPT, THRESH

Criterion = Callable[[Tensor, Tensor], Tensor]
Steps = dict[str, Step]


def _make_options(*losses: str | dict) -> dict:
    return {'loss_decode': [{'type': x} if isinstance(x, str) else x for x in losses]}


_UNEDITED_PREFIX = 'unedited: '
_MINING = {'thresh': THRESH, 'min_kept': MIN_KEPT}
_STOCK_DICE = {'type': 'DiceLoss', 'use_sigmoid': False}
_STOCK_LOVASZ = {'type': 'LovaszLoss', 'reduction': 'none'}
_SIGMOID_FOCAL = {'type': 'PixelFocalLoss', 'use_sigmoid': True}

# For each loss: the head options of the fused loss, and of the closest stock one.
HEADS: dict[str, tuple[dict, dict]] = {
    'OHEM': (
        _make_options({'type': 'OhemCELoss', **_MINING}),
        _make_options('CrossEntropyLoss') | {'sampler': {'type': 'OHEMPixelSampler', **_MINING}},
    ),
    'CE': (_make_options('PixelCrossEntropyLoss'), _make_options('CrossEntropyLoss')),
    'focal': (_make_options('PixelFocalLoss'), {}),  # mmseg has no softmax focal loss
    'sigmoid focal': (_make_options(_SIGMOID_FOCAL), _make_options('FocalLoss')),
    'Dice': (_make_options('SoftDiceLoss'), _make_options(_STOCK_DICE)),
    'CE + Dice': (
        _make_options('PixelCrossEntropyLoss', 'SoftDiceLoss'),
        _make_options('CrossEntropyLoss', _STOCK_DICE),
    ),
    'Lovasz': (_make_options('LovaszIoULoss'), _make_options(_STOCK_LOVASZ)),
}
# mmseg has none of these, so the baseline is its closest loss, which is cheaper.
HEADS['edge OHEM'] = _make_options({'type': 'EdgeOhemCELoss', **_MINING}), HEADS['OHEM'][1]
HEADS['GHM'] = _make_options('PixelGHMLoss'), HEADS['CE'][1]
HEADS['DSC'] = _make_options('SelfAdjustingDiceLoss'), HEADS['CE'][1]


UNEDITED: dict[str, dict] = {
    'CE': HEADS['CE'][1],
    'OHEM': HEADS['OHEM'][1],
    'CE + Dice': _make_options('CrossEntropyLoss', 'DiceLoss'),
    'sigmoid CE': _make_options({'type': 'CrossEntropyLoss', 'use_sigmoid': True}),
    'Tversky': _make_options('TverskyLoss'),
    'Lovasz': HEADS['Lovasz'][1],
}


def _find_library_losses(loss: str) -> dict[str, Criterion]:
    """Return the equivalents of `loss` in the installed libraries, by library name."""
    libraries: dict[str, dict[str, Criterion]] = {}
    if find_spec('kornia'):
        from kornia.losses import dice_loss, focal_loss, lovasz_softmax_loss

        libraries['kornia'] = {
            'focal': partial(focal_loss, alpha=None, reduction='mean', ignore_index=IGNORE_INDEX),
            'Dice': partial(dice_loss, average='macro', ignore_index=IGNORE_INDEX),
            # It has no ignore_index, so ignored pixels count as class 0.
            'Lovasz': lambda x, y: lovasz_softmax_loss(x, y * (y != IGNORE_INDEX)),
        }
    if find_spec('segmentation_models_pytorch'):
        from segmentation_models_pytorch import losses as smp

        libraries['smp'] = {
            'focal': smp.FocalLoss('multiclass', ignore_index=IGNORE_INDEX),
            'sigmoid focal': smp.FocalLoss('multiclass', ignore_index=IGNORE_INDEX),
            'Dice': smp.DiceLoss('multiclass', ignore_index=IGNORE_INDEX),
            'Lovasz': smp.LovaszLoss('multiclass', ignore_index=IGNORE_INDEX),
        }
    for criteria in libraries.values():
        criteria['CE + Dice'] = partial(_add_cross_entropy, criteria['Dice'])
    return {name: criteria[loss] for name, criteria in libraries.items() if loss in criteria}


def _add_cross_entropy(criterion: Criterion, scores: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(scores, labels, ignore_index=IGNORE_INDEX) + criterion(scores, labels)


def _compute_head_loss(head: FCNHead, samples: list, logits: Tensor) -> Tensor:
    results = head.loss_by_feat(logits, samples)
    return torch.stack([value for name, value in results.items() if 'loss' in name]).sum()


def _compute_library_loss(criterion: Criterion, logits: Tensor, labels: Tensor) -> Tensor:
    """Add the resize and the accuracy that a stock head computes with any loss."""
    scores = F.interpolate(logits, labels.shape[1:], mode='bilinear')
    accuracy(scores, labels, ignore_index=IGNORE_INDEX)
    return criterion(scores, labels)


def _build_module(cfg: dict, device: torch.device) -> torch.nn.Module:
    with DefaultScope.overwrite_default_scope('mmseg'), warnings.catch_warnings():
        warnings.simplefilter('ignore')
        return MODELS.build(cfg).to(device)


def _build_head_steps(device: torch.device, loss: str, shape: Shape, edited: bool) -> Steps:
    logits, labels = shape.make_inputs(device)
    samples = [SegDataSample(gt_sem_seg=PixelData(data=image[None])) for image in labels]
    head_cfg = dict(type='FCNHead', in_channels=1, channels=1, num_classes=shape.class_count)
    fused_cfg, stock_cfg = HEADS[loss] if edited else (UNEDITED[loss], UNEDITED[loss])
    heads = {FUSED: accelerate(_build_module(head_cfg | fused_cfg, device))}
    if stock_cfg:
        heads['mmseg'] = _build_module(head_cfg | stock_cfg, device)
    losses = {name: partial(_compute_head_loss, head, samples) for name, head in heads.items()}
    if edited:
        for name, criterion in _find_library_losses(loss).items():
            losses[name] = partial(_compute_library_loss, criterion, labels=labels)
    return {name: make_backward_step(function, logits) for name, function in losses.items()}


def _build_module_steps(device: torch.device, loss: str, shape: Shape) -> Steps:
    """A loss by itself on full-resolution logits, as in a head that is not fused."""
    fused_cfg, stock_cfg = (head['loss_decode'][0] for head in HEADS[loss])
    options: dict = {'ignore_index': IGNORE_INDEX}
    if loss == 'OHEM':
        fused_cfg = fused_cfg | {'min_kept_per': 'batch'}
        stock_cfg = {'type': 'OhemCrossEntropy', 'thres': THRESH, 'min_kept': MIN_KEPT}
        options = {}
    logits, labels = shape.make_inputs(device)
    return {
        name: make_backward_step(_build_module(cfg, device), logits, labels, **options)
        for name, cfg in {FUSED: fused_cfg, 'mmseg': stock_cfg}.items()
    }


def _build_label_noise_steps(shape: Shape, device: torch.device) -> Steps:
    robust = OhemCELoss(noisy_labels=True, warm_up=(0, 0))
    losses = {FUSED: robust, f'{FUSED}, not doubting': OhemCELoss()}
    inputs = shape.make_inputs(device)
    return {name: make_backward_step(loss.to(device), *inputs) for name, loss in losses.items()}


def _make_module_cases(losses: list[str], shape: Shape, prefix: str = '') -> list[Case]:
    build = partial(_build_module_steps, shape=shape)
    name = f'{prefix}{{loss}} module {shape}'
    return [make_case(name, build, shape.floor_bytes, loss=loss) for loss in losses]


def _make_head_cases(losses: list[str], *shapes: Shape, prefix: str = '') -> list[Case]:
    build = partial(_build_head_steps, edited=prefix != _UNEDITED_PREFIX)
    name = prefix + '{loss} head {shape}'
    return [make_case(name, build, s.floor_bytes, loss=x, shape=s) for x in losses for s in shapes]


_CITYSCAPES, _ADE = Shape(2, 19, (64, 128), (512, 1024)), Shape(2, 150, (128, 128), (512, 512))
_TRAINED_SHAPES = _CITYSCAPES._replace(trained=True), _ADE._replace(trained=True)
_SMALL_FULL_SIZE = Shape(3, 13, (180, 320), (180, 320))
_FULL_SIZE = Shape(2, 19, (512, 1024), (512, 1024))
_TENFOLD = Shape(5, 19, (128, 256), (1024, 2048))
_OTHER_SHAPES = (
    Shape(3, 21, (65, 65), (513, 513)),
    Shape(2, 2, (120, 160), (480, 640)),
    Shape(2, 7, (251, 333), (251, 333)),
    Shape(1, 11, (23, 30), (180, 240)),
    Shape(8, 6, (64, 64), (256, 256)),
)

CASES = [
    *_make_head_cases(list(UNEDITED), _CITYSCAPES, prefix=_UNEDITED_PREFIX),
    *_make_head_cases(['CE', 'OHEM'], _ADE, _OTHER_SHAPES[1], prefix=_UNEDITED_PREFIX),
    *_make_head_cases(list(HEADS), _CITYSCAPES),
    *_make_head_cases(['OHEM', 'focal', 'Dice', 'CE + Dice', 'Lovasz'], _ADE),
    *_make_head_cases(['OHEM', 'Lovasz'], *_TRAINED_SHAPES),
    *_make_module_cases(['OHEM'], _FULL_SIZE),
    *(
        Case(f'noisy labels {shape}', partial(_build_label_noise_steps, shape), shape.floor_bytes)
        for shape in (_TRAINED_SHAPES[0], _ADE, _OTHER_SHAPES[1])
    ),
    *_make_head_cases(['OHEM', 'focal', 'CE + Dice', 'Lovasz'], *_OTHER_SHAPES, prefix='other: '),
    *_make_head_cases(list(HEADS), Shape(3, 13, (45, 80), (180, 320)), prefix='other: '),
    *_make_module_cases(['OHEM', 'CE', 'Dice', 'Lovasz'], _SMALL_FULL_SIZE, 'other: '),
    *_make_head_cases(['OHEM', 'CE', 'focal', 'CE + Dice', 'Lovasz'], _TENFOLD, prefix='tenfold: '),
]
