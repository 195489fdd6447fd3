"""For each class in `nn`: inputs, and an independent float64 implementation."""

import torch
import torch.nn.functional as F

from tests.backends import pixel_reference
from tests.backends.cases import create_case_inputs
from tests.det import box_reference
from tests.nn import dense_reference

PIXEL_FUNCTION_NAMES = {
    'PixelCrossEntropyLoss': 'pixel_cross_entropy',
    'OhemCELoss': 'ohem_cross_entropy',
    'EdgeOhemCELoss': 'edge_ohem_cross_entropy',
    'PixelFocalLoss': 'pixel_focal_loss',
    'SelfAdjustingDiceLoss': 'self_adjusting_dice_loss',
    'PixelGHMLoss': 'pixel_ghm_loss',
    'SoftDiceLoss': 'soft_dice_loss',
    'LovaszIoULoss': 'lovasz_iou_loss',
    **dict.fromkeys(['BoundaryDistanceLoss', 'HausdorffDTLoss', 'CentrelineDiceLoss']),
}
DENSE_ONLY = {'use_sigmoid', 'include_background', 'power', 'squared', 'generalised'}
EDGE = {'EdgeOhemCELoss': dict(edge_radius=2)}
IOU = {
    'BoxIoULoss': dict(kind='giou'),
    'EfficientIoULoss': dict(kind='eiou'),
    'FocalEIoULoss': dict(kind='eiou', focal_gamma=0.5),
    'AlphaIoULoss': dict(kind='iou', power=3),
}


QUALITY = 'ClsQualityFocalLoss', 'ClsVarifocalLoss', 'ClsMALLoss'


def generate_inputs(name, options=None):
    if name in PIXEL_FUNCTION_NAMES:
        logits, labels = pixel_reference.create_pixel_inputs(
            0, 2, 2 if (options or {}).get('hinge') else 3
        )
        labels[:, :7, :9], labels[1, 7:] = 1, 0  # regions without an edge
        labels[0, 7:], labels[0, :, 9:] = labels[0, 7:].clamp(min=1), labels[0, :, 9:].clamp(min=1)
        return logits, labels
    if name in QUALITY:
        scores, pair, _ = create_case_inputs('cls', 'pairs')
        return scores.sigmoid() if (options or {}).get('activated') else scores, pair
    if name == 'ClsGaussianFocalLoss' or (
        name == 'MaskDiceLoss' and (options or {}).get('activated')
    ):
        return create_case_inputs('cls', 'probabilities')
    if name in ('MaskDiceLoss', 'BoxDistributionFocalLoss'):
        return create_case_inputs('', 'masks' if name == 'MaskDiceLoss' else 'bins')[:2]
    if name.startswith('Cls'):
        scores, labels, _ = create_case_inputs('cls', 'softmax')
        return scores.sigmoid() if (options or {}).get('activated') else scores, labels
    return create_case_inputs('batch' if name.startswith(('AM', 'Batch')) else 'box')[:2]


def _compute_ghm_mean(losses, difficulty, bins):
    bin_indices = (difficulty * bins).long().clamp(max=bins - 1)
    return torch.stack([losses[bin_indices == k].mean() for k in bin_indices.unique()]).mean()


def _compute_coordinate_loss(pred, target, kind='smooth_l1', beta=None, mu=0.02, bins=10):
    x = (pred - target).abs()
    if kind == 'ghm':
        return _compute_ghm_mean((x**2 + mu**2).sqrt() - mu, x / (x**2 + mu**2).sqrt(), bins)
    if kind == 'focal_l1':
        beta = torch.tensor(beta or 0.8).double()
        quadratic, linear = x**2 * (1 - 2 * (beta * x).log()), 1 + (2 - 4 * x) * beta.log()
        return (torch.e * beta / 4 * torch.where(x > 1, linear, quadratic)).mean()
    threshold = {'l1': 0, 'smooth_l1': 1 if beta is None else beta}.get(kind)
    return (x**2).mean() if kind == 'l2' else F.smooth_l1_loss(pred, target, beta=threshold)


def _compute_classification_loss(name, pred, labels, **options):
    get = options.get
    valid = labels != get('ignore_index', -100)
    pred, labels = pred[valid], labels[valid]
    sigmoid = get('use_sigmoid', name in ('ClsFocalLoss', 'ClsGHMLoss'))
    one_hot, smoothing = F.one_hot(labels, 3).double(), get('label_smoothing', 0)
    p = pred if get('activated') else pred.sigmoid() if sigmoid else pred.softmax(1)
    class_weights = torch.tensor(get('class_weight', [1.0] * 3)).double()
    if sigmoid:
        y, p_true = one_hot * (1 - smoothing) + smoothing / 2, one_hot * p + (1 - one_hot) * (1 - p)
        losses = -class_weights * y * p.log() - (1 - y) * (1 - p).log()
    else:
        y, p_true = one_hot * (1 - smoothing) + smoothing / 3, (one_hot * p).sum(1)
        losses = -(class_weights * y * p.log()).sum(1)
    if name == 'ClsFocalLoss':
        alpha = torch.tensor(get('alpha', 0.25)).double()
        alpha = (
            one_hot * alpha + (1 - one_hot) * (1 - alpha) if sigmoid else (one_hot * alpha).sum(1)
        )
        return (alpha * (1 - p_true) ** get('gamma', 2) * losses).mean()
    if name == 'ClsGHMLoss':
        return _compute_ghm_mean(losses, 1 - p_true, get('bins', 10))
    if name == 'ClsCrossEntropyLoss':
        return losses.mean() if sigmoid else losses.sum() / class_weights[labels].sum()
    rows = losses.sum(1) if sigmoid else losses
    if get('num'):
        return rows.topk(get('num')).values.mean()
    negative = labels == get('background', 2 + sigmoid)
    count = max(int(get('neg_pos_ratio', 3) * (~negative).sum()), get('min_neg', 16))
    return torch.cat([rows[~negative], rows[negative].sort(descending=True)[0][:count]]).mean()


def _compute_quality_loss(
    name, pred, pair, activated=False, class_weight=(1, 1, 1), ignore_index=-100, **options
):
    pred, labels, quality = (x[pair[0] != ignore_index] for x in (pred, *pair))
    p, match = pred if activated else pred.sigmoid(), F.one_hot(labels, 4)[:, :3] == 1
    y, factor = match * quality[:, None].double(), torch.tensor(class_weight).where(match, 1)
    if name == 'ClsQualityFocalLoss':
        weight = 3 * (y - p).abs() ** options.get('beta', 2)  # summed over the classes
    elif name == 'ClsVarifocalLoss':
        positive = y if options.get('iou_weighted', True) else 1
        weight = torch.where(
            y > 0, positive, options.get('alpha', 0.75) * p ** options.get('gamma', 2)
        )
        weight = weight.detach() if options.get('detach') else weight
    else:
        gamma = options.get('gamma', 1.5)
        weight, y = torch.where(match, 1, p.detach() ** gamma), match * y**gamma
    return -factor * weight * (y * p.log() + (1 - y) * (1 - p).log())


def _compute_heat_map_loss(
    p, y, alpha=2, gamma=4, pos_weight=1, neg_weight=1, class_weight=(1, 1, 1)
):
    peaks = pos_weight * torch.tensor(class_weight) * (y == 1) * (1 - p) ** alpha * p.log()
    return -peaks - neg_weight * (1 - y) ** gamma * p**alpha * (1 - p).log()


def _compute_distribution_loss(logits, y):
    left, log_p = y.floor(), logits.log_softmax(1)
    neighbours = [log_p[range(len(y)), left.long() + k] for k in (0, 1)]
    return -(left + 1 - y) * neighbours[0] - (y - left) * neighbours[1]


def _compute_mask_dice_loss(pred, y, naive_dice=False, eps=1e-3, activated=False):
    p = pred if activated else pred.sigmoid()
    if naive_dice:
        return 1 - (2 * (p * y).sum(1) + eps) / (p.sum(1) + y.sum(1) + eps)
    return 1 - 2 * (p * y).sum(1) / (p.square().sum(1) + y.square().sum(1) + 2 * eps)


_BY_NAME = dict(
    ClsGaussianFocalLoss=_compute_heat_map_loss,
    BoxDistributionFocalLoss=_compute_distribution_loss,
    MaskDiceLoss=_compute_mask_dice_loss,
)


def _compute_triplet_loss(embeddings, labels, margin=0.3, normalize=False, ignore_index=-100):
    embeddings, labels = embeddings[labels != ignore_index], labels[labels != ignore_index]
    embeddings = F.normalize(embeddings) if normalize else embeddings
    distances = ((embeddings[:, None] - embeddings).square().sum(2) + 1e-30).sqrt()
    same = labels[:, None] == labels
    gap = distances.where(same, 0).amax(1) - distances.where(~same, torch.inf).amin(1)
    return (F.softplus(gap) if margin == 'soft' else (gap + margin).relu()).mean()


def _compute_am_softmax_loss(embeddings, labels, centres, scale=30, margin=0.35, ignore_index=-100):
    cosines = F.normalize(embeddings) @ F.normalize(centres.detach().double()).T
    logits = scale * (cosines - margin * F.one_hot(labels, 4))
    return F.cross_entropy(logits, labels, ignore_index=ignore_index)


def compute_expected_loss(module, pred, target, loss_weight=1, **options):
    """Return the first training loss of a new `module`. Only its class and parameters are read."""
    name = type(module).__name__
    if name in PIXEL_FUNCTION_NAMES:
        target = target.masked_fill(target == options.pop('ignore_index', 255), 255)
        if not PIXEL_FUNCTION_NAMES[name] or options.keys() & DENSE_ONLY:
            return loss_weight * dense_reference.compute_reference_loss(
                name.removeprefix('Edge'), pred, target, **EDGE.get(name, {}) | options
            )
        pixels = pixel_reference.Pixels(pred, target, None, options.pop('align_corners', False))
        value = getattr(pixel_reference, PIXEL_FUNCTION_NAMES[name])(pixels, **options)
    elif name in IOU:
        if name == 'AlphaIoULoss' and 'alpha' in options:
            options['power'] = options.pop('alpha')
        batch = box_reference.compute_iou_loss(pred.detach(), target.double(), 'iou').mean()
        mean = 1 + options.pop('momentum', 0.01) * (batch - 1)
        value = box_reference.compute_iou_loss(
            pred, target.double(), mean=mean, **IOU[name] | options
        )
    elif name in QUALITY:
        value = _compute_quality_loss(name, pred, target, **options)
    elif name in _BY_NAME:
        value = _BY_NAME[name](pred, target.double(), **options)
    elif name == 'BoxCoordLoss':
        value = _compute_coordinate_loss(pred, target.double(), **options)
    elif name == 'BatchHardTripletLoss':
        value = _compute_triplet_loss(pred, target, **options)
    elif name == 'AMSoftmaxLoss':
        value = _compute_am_softmax_loss(pred, target, module.centres, **options)
    else:
        value = _compute_classification_loss(name, pred, target, **options)
    return loss_weight * value.mean()
