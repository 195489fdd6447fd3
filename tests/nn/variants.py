"""Non-default values of every option. The last option of each set is the one under test."""

from importlib.util import find_spec

import torch

from mmloss_ext import nn

WEIGHTS = [0.5, 2.0, 1.3]
MINING = [
    dict(thresh=0.2),
    dict(thresh=None, min_kept=0.3),
    dict(thresh=None, min_kept=20, min_kept_per='batch'),
    dict(thresh=None, progress=0.6),
    dict(thresh=0.05, edge_radius=3),
    dict(edge_radius=1, edge_weight=2.5),
    dict(label_smoothing=0.2),
    dict(use_sigmoid=True, pos_weight=3),
    dict(divisor='all'),
]
IOU = [
    dict(kind='diou'),
    dict(power=1.7),
    dict(focal_gamma=1.3),
    dict(focal_gamma=1.3, focal_normalize=False),
    dict(inner_ratio=0.7),
    dict(kind='iou', mode='square'),
    dict(kind='ciou', aspect_gate=True),
    dict(kind='siou', theta=2.5),
    dict(kind='shape', shape_scale=1.5),
    dict(kind='wiou', version=1),
    dict(kind='wiou', version=2, gamma=0.8),
    dict(kind='wiou', alpha=1.4),
    dict(kind='wiou', delta=2),
    dict(kind='wiou', momentum=0.6),
    dict(kind='mpdiou', image_size=(30, 20)),
    dict(kind='nwd', constant=5),
]
SMOOTHED = [
    dict(use_sigmoid=True),
    *(dict(use_sigmoid=flag, class_weight=WEIGHTS) for flag in (False, True)),
    *(dict(use_sigmoid=flag, label_smoothing=0.2) for flag in (False, True)),
]
VARIANTS = {
    'PixelCrossEntropyLoss': [
        *SMOOTHED,
        dict(divisor='all'),
        dict(use_sigmoid=True, pos_weight=WEIGHTS),
    ],
    'OhemCELoss': MINING,
    'EdgeOhemCELoss': MINING,
    'PixelFocalLoss': [
        dict(gamma=0),
        dict(gamma=1.3),
        dict(alpha=0.3),
        dict(use_sigmoid=True),
        dict(use_sigmoid=True, alpha=0.3, gamma=0.6),
        dict(divisor='all'),
    ],
    'SelfAdjustingDiceLoss': [
        dict(gamma=1.5),
        dict(smooth=0.2),
        dict(gamma=1, detach=False),
        dict(divisor='all'),
    ],
    'PixelGHMLoss': [dict(bins=3)],
    'SoftDiceLoss': [
        dict(kind='jaccard'),
        dict(smooth=20),
        dict(kind='tversky', fp_weight=0.9),
        dict(kind='tversky', fn_weight=0.1),
        dict(per_image=True),
        dict(per_image=True, classes='present'),
        dict(power=0.75),
        dict(squared=True),
        dict(generalised=True),
    ],
    'BoundaryDistanceLoss': [dict(spacing=(2, 0.5)), dict(divisor='all')],
    'HausdorffDTLoss': [dict(spacing=(2, 0.5)), dict(divisor='all'), dict(alpha=1)],
    'CentrelineDiceLoss': [
        dict(erosions=0),
        dict(smooth=9),
        dict(per_image=True),
        dict(per_image=True, classes='present'),
    ],
    'LovaszIoULoss': [dict(per_image=True), dict(per_image=True, classes='all'), dict(hinge=True)],
    'BoxIoULoss': IOU,
    'EfficientIoULoss': [dict(power=2)],
    'FocalEIoULoss': [dict(focal_gamma=0)],
    'AlphaIoULoss': [dict(alpha=2), dict(kind='wiou')],
    'BoxCoordLoss': [
        dict(kind='l2'),
        dict(beta=4.0),
        dict(beta=0),
        dict(kind='focal_l1', beta=0.5),
        dict(kind='ghm', mu=3.0),
        dict(kind='ghm', mu=3.0, bins=3),
    ],
    'ClsCrossEntropyLoss': SMOOTHED,
    'ClsFocalLoss': [
        dict(gamma=0),
        dict(gamma=1.3),
        dict(alpha=0.6),
        dict(alpha=[0.2, 0.5, 0.9]),
        dict(use_sigmoid=False),
        dict(use_sigmoid=False, gamma=0.7),
        dict(activated=True),
    ],
    'ClsOhemLoss': [
        *SMOOTHED,
        dict(num=5),
        dict(min_neg=0, neg_pos_ratio=0.2),
        dict(neg_pos_ratio=0.1, min_neg=4),
        dict(neg_pos_ratio=0.1, min_neg=0, background=0),
    ],
    'ClsGHMLoss': [dict(bins=3), dict(use_sigmoid=False)],
    'ClsQualityFocalLoss': [dict(beta=1.3), dict(activated=True)],
    'ClsVarifocalLoss': [
        dict(alpha=0.4),
        dict(gamma=1.3),
        dict(iou_weighted=False),
        dict(detach=True),
        dict(activated=True),
    ],
    'ClsMALLoss': [dict(gamma=0.7), dict(activated=True)],
    'ClsGaussianFocalLoss': [
        dict(alpha=1.3),
        dict(gamma=2.5),
        dict(pos_weight=2),
        dict(neg_weight=0.5),
    ],
    'BoxDistributionFocalLoss': [],
    'MaskDiceLoss': [dict(naive_dice=True), dict(eps=0.5), dict(activated=True)],
    'BatchHardTripletLoss': [dict(margin=1.5), dict(margin='soft'), dict(normalize=True)],
    'AMSoftmaxLoss': [dict(scale=8), dict(margin=0.1)],
}
COMMON = dict(loss_weight=0.4, class_weight=WEIGHTS, align_corners=True, include_background=False)
for name, variants in VARIANTS.items():
    declared = getattr(nn, name).OPTIONS
    VARIANTS[name] = [*variants, *({key: x} for key, x in COMMON.items() if key in declared)]
    if 'align_corners' in declared and dict(use_sigmoid=True) not in variants:
        VARIANTS[name].append(dict(use_sigmoid=True))
    if 'ignore_index' in declared and 'align_corners' not in declared:
        VARIANTS[name].append(dict(ignore_index=1))


def get_subclass_package(is_pixel_loss):
    """Return the package of the registered subclasses, or `nn` if mmengine is not installed."""
    if not find_spec('mmengine'):
        return nn
    from mmloss_ext import det, seg

    return seg if is_pixel_loss else det


def create_loss(name, package=nn, **options):
    torch.manual_seed(0)
    sizes = dict(num_classes=4, embed_dims=3) if name == 'AMSoftmaxLoss' else {}
    return getattr(package, name)(**sizes, **options)


def compute_value_and_gradient(loss, pred, *args, **kwargs):
    pred = pred.detach().requires_grad_()
    value = loss(pred, *args, **kwargs)
    weights = torch.arange(1.0, value.numel() + 1).view(value.shape).to(value)
    return value.detach(), torch.autograd.grad(value, pred, weights)[0]
