"""The IoU losses in plain torch, from the papers' formulas in centre form. No degenerate boxes."""

import math

import torch


def _to_centre_form(boxes):
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def _compute_iou_and_union(centre, size, target_centre, target_size):
    low = torch.maximum(centre - size / 2, target_centre - target_size / 2)
    high = torch.minimum(centre + size / 2, target_centre + target_size / 2)
    intersection = (high - low).clamp(min=0).prod(-1)
    union = size.prod(-1) + target_size.prod(-1) - intersection
    return intersection / union, union


def compute_iou_loss(pred, target, kind, mean=0.5, **options):
    (centre, size), (target_centre, target_size) = _to_centre_form(pred), _to_centre_form(target)
    iou, union = _compute_iou_and_union(centre, size, target_centre, target_size)
    inner_ratio, power = options.get('inner_ratio', 1), options.get('power', 1)
    similarity = _compute_iou_and_union(
        centre, inner_ratio * size, target_centre, inner_ratio * target_size
    )[0]
    hull = pred[..., 2:].maximum(target[..., 2:]) - pred[..., :2].minimum(target[..., :2])
    offset, error = centre - target_centre, size - target_size
    rho2, c2 = offset.square().sum(-1), hull.square().sum(-1)
    size_gap = error.abs() / size.maximum(target_size)
    penalties = []
    if kind == 'giou':
        penalties = [1 - union / hull.prod(-1)]
    elif kind == 'diou':
        penalties = [rho2 / c2]
    elif kind == 'ciou':
        v = (
            2 / math.pi * (torch.atan2(*target_size.unbind(-1)) - torch.atan2(*size.unbind(-1)))
        ) ** 2
        trade_off = (v / (1 - iou + v)).detach() * (iou > 0.5 if options.get('aspect_gate') else 1)
        penalties = [rho2 / c2, trade_off * v]
    elif kind == 'eiou':
        penalties = [rho2 / c2, *(error / hull).square().unbind(-1)]
    elif kind == 'siou':
        angle = torch.sin(2 * torch.asin(offset[..., 1].abs() / rho2.sqrt()))
        distance = (1 - torch.exp((angle[..., None] - 2) * (offset / hull) ** 2)).sum(-1)
        penalties = [
            distance / 2,
            ((1 - torch.exp(-size_gap)) ** options.get('theta', 4)).sum(-1) / 2,
        ]
    elif kind == 'shape':
        sides = target_size ** options.get('shape_scale', 0)
        weights = (2 * sides / sides.sum(-1, keepdim=True)).flip(-1)
        shape = ((1 - torch.exp(-weights * size_gap)) ** options.get('theta', 4)).sum(-1)
        penalties = [(weights * offset**2).sum(-1) / c2, shape / 2]
    elif kind == 'mpdiou':
        corners = (pred - target).square().unflatten(-1, (2, 2)).sum(-1)
        penalties = (corners / math.hypot(*options.get('image_size')) ** 2).unbind(-1)
    elif kind == 'nwd':
        similarity = torch.exp(
            -(rho2 + error.square().sum(-1) / 4).sqrt() / options.get('constant', 12.8)
        )
    overlap_term = {
        'linear': lambda x: 1 - x,
        'square': lambda x: 1 - x**2,
        'log': lambda x: -x.clamp(min=1e-6).log(),
    }[options.get('mode', 'linear')]
    loss = overlap_term(similarity**power) + sum(term**power for term in penalties)
    if kind == 'wiou':
        outlier_degree = (1 - iou.detach()) / mean
        gamma, alpha, delta = (
            options.get('gamma', 0.5),
            options.get('alpha', 1.9),
            options.get('delta', 3),
        )
        gains = {
            1: 1,
            2: outlier_degree**gamma,
            3: outlier_degree / (delta * alpha ** (outlier_degree - delta)),
        }
        loss = loss * torch.exp(rho2 / c2.detach()) * gains[options.get('version', 3)]
    if options.get('focal_gamma'):
        focal_weight = iou.detach() ** options.get('focal_gamma')
        loss = (
            loss
            * focal_weight
            / (focal_weight.mean() if options.get('focal_normalize', True) else 1)
        )
    return loss
