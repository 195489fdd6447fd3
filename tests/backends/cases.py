"""One call of every loss for each group of its options. The cases require only torch."""

from functools import partial

import torch

from mmloss_ext import functional
from tests.backends.pixel_reference import create_pixel_inputs

WEIGHTS = [0.5, 2.0, 1.3]


# The options of each function's calls. The key 'inputs' selects non-default inputs for one call.
CALLS = {
    'pixel_cross_entropy': [
        {},
        dict(class_weight=WEIGHTS, inputs='full size'),
        dict(label_smoothing=0.1, divisor='kept', inputs='weighted'),
        dict(use_sigmoid=True, label_smoothing=0.2, align_corners=True),
        dict(inputs='soft'),
        dict(inputs='binary', reduction='none'),
        dict(inputs='overlapping', use_sigmoid=True, pos_weight=WEIGHTS),
        dict(inputs='small cells'),
    ],
    'ohem_cross_entropy': [
        {},
        dict(thresh=None, min_kept=9, min_kept_per='batch', progress=0.5, class_weight=WEIGHTS),
        dict(edge_radius=1, edge_weight=2.0, label_smoothing=0.1, divisor='all'),
        dict(inputs='overlapping', use_sigmoid=True, pos_weight=2),
    ],
    'pixel_focal_loss': [
        {},
        dict(gamma=1.5, alpha=0.25, class_weight=WEIGHTS, divisor='all'),
        dict(use_sigmoid=True),
        dict(use_sigmoid=True, inputs='full size'),
        dict(use_sigmoid=True, inputs='soft'),
    ],
    'self_adjusting_dice_loss': [
        {},
        dict(gamma=1, smooth=0.5, detach=False, class_weight=WEIGHTS, divisor='all'),
        dict(use_sigmoid=True),
    ],
    'pixel_ghm_loss': [
        {},
        dict(bins=4, class_weight=WEIGHTS),
        dict(inputs='soft', use_sigmoid=True),
    ],
    'soft_dice_loss': [
        {},
        dict(kind='jaccard', per_image=True, class_weight=WEIGHTS, inputs='weighted'),
        dict(kind='tversky', fp_weight=0.2, fn_weight=0.8, classes='present', smooth=0),
        dict(inputs='full size'),
        dict(inputs='soft', soft_labels=False, generalised=True, include_background=False),
        dict(inputs='overlapping', use_sigmoid=True, squared=True, power=0.75, across_ranks=True),
    ],
    'boundary_distance_loss': [
        dict(
            spacing=(2, 1),
            class_weight=WEIGHTS,
            include_background=False,
            divisor='all',
            use_sigmoid=False,
        )
    ],
    'hausdorff_dt_loss': [
        dict(
            spacing=(2, 1),
            alpha=1,
            class_weight=WEIGHTS,
            include_background=False,
            divisor='all',
            use_sigmoid=True,
        )
    ],
    'centreline_dice_loss': [
        dict(
            erosions=1,
            smooth=2,
            class_weight=WEIGHTS,
            include_background=False,
            classes='present',
            per_image=True,
            use_sigmoid=True,
        )
    ],
    'lovasz_iou_loss': [
        {},
        dict(per_image=True, classes='all', class_weight=WEIGHTS, inputs='weighted'),
        dict(hinge=True, inputs='binary'),
        dict(inputs='overlapping', use_sigmoid=True, include_background=False),
    ],
    'box_iou_loss': [
        *(dict(kind=kind) for kind in ('giou', 'diou', 'eiou')),
        dict(kind='iou', mode='log', reduction='none'),
        dict(kind='iou', power=3, inner_ratio=0.8, eps=1e-9),
        dict(kind='ciou', aspect_gate=True),
        dict(kind='siou', theta=3),
        dict(kind='shape', shape_scale=0.5),
        dict(kind='eiou', focal_gamma=0.5),
        dict(kind='wiou', version=2, gamma=0.7, focal_gamma=1, focal_normalize=False),
        dict(kind='wiou', alpha=1.7, delta=4),
        dict(kind='mpdiou', image_size=(64, 48)),
        dict(kind='nwd', constant=8, avg_factor=5),
    ],
    'box_coord_loss': [
        dict(kind='l1'),
        dict(kind='l2', reduction='none'),
        dict(beta=0.5, avg_factor=5),
        dict(kind='focal_l1'),
        dict(kind='ghm', mu=0.5, bins=4),
    ],
    'cls_focal_loss': [
        {},
        dict(gamma=1.5, alpha=[0.2, 0.3, 0.4], reduction='none'),
        dict(activated=True, alpha=None, inputs='probabilities', avg_factor=5),
        dict(use_sigmoid=False, inputs='softmax', ignore_index=1),
    ],
    'cls_cross_entropy': [
        dict(inputs='softmax', class_weight=WEIGHTS),
        dict(use_sigmoid=True, avg_factor=5),
        dict(use_sigmoid=True, label_smoothing=0.1, ignore_index=1, reduction='sum'),
    ],
    'cls_ohem_loss': [
        dict(inputs='softmax', num=5, class_weight=WEIGHTS, label_smoothing=0.1, avg_factor=5),
        dict(use_sigmoid=True, neg_pos_ratio=0.2, min_neg=1, background=0),
    ],
    'cls_ghm_loss': [{}, dict(use_sigmoid=False, bins=4, inputs='softmax')],
    'cls_quality_focal_loss': [
        dict(inputs='pairs', avg_factor=5),
        dict(
            beta=1.5, activated=True, class_weight=WEIGHTS, inputs='probabilities', reduction='none'
        ),
    ],
    'cls_varifocal_loss': [
        dict(inputs='pairs', class_weight=WEIGHTS),
        dict(
            alpha=0.5,
            gamma=1.5,
            iou_weighted=False,
            detach=True,
            activated=True,
            inputs='probabilities',
        ),
    ],
    'cls_mal_loss': [
        dict(inputs='pairs'),
        dict(gamma=2, class_weight=WEIGHTS, activated=True, inputs='probabilities'),
    ],
    'cls_gaussian_focal_loss': [
        dict(inputs='probabilities'),
        dict(
            alpha=1.5,
            gamma=3,
            pos_weight=2,
            neg_weight=0.5,
            class_weight=WEIGHTS,
            inputs='probabilities',
        ),
    ],
    'box_distribution_focal_loss': [dict(inputs='bins')],
    'mask_dice_loss': [
        dict(inputs='masks'),
        dict(naive_dice=True, eps=1, activated=True, inputs='probabilities'),
    ],
    'am_softmax_loss': [dict(scale=8, margin=0.2)],
    'batch_hard_triplet_loss': [dict(margin='soft', normalize=True)],
}
CASES = [(name, options) for name, calls in CALLS.items() for options in calls]
IDS = [f'{name}-{index}' for name, calls in CALLS.items() for index in range(len(calls))]


class Pair(tuple):
    """Labels and their quality scores, which the tests handle like a soft target."""

    def to(self, device):
        return Pair(x.to(device) for x in self)

    def is_floating_point(self):
        return True


def create_case_inputs(name, kind=None):
    generator = torch.Generator().manual_seed(0)
    rand = partial(torch.rand, generator=generator)
    weight = torch.arange(23.0) % 3
    if kind in ('bins', 'masks'):
        return 4 * rand(23, 3) - 2, 2 * rand(23) if kind == 'bins' else rand(23, 3).round(), weight
    if kind == 'probabilities':
        return rand(23, 3), (1.6 * rand(23, 3) - 0.3).clamp(0, 1)
    if name.startswith('box'):
        corners = rand(2, 23, 2) * 12
        return *torch.cat([corners, corners + 5 + corners.flip(1)], -1), weight
    scores, classes = 4 * rand(23, 3) - 2, torch.arange(23) % (3 if kind == 'softmax' else 4)
    if name.startswith('cls'):
        return scores, Pair((classes, rand(23))) if kind == 'pairs' else classes, weight
    if name.startswith(('am', 'batch')):
        return (scores, classes, rand(4, 3)) if name.startswith('am') else (scores, classes)
    source = {'full size': (5, 9), 'small cells': (3, 4)}.get(kind, (2, 4))
    logits, labels = create_pixel_inputs(0, 2, 1 if kind == 'binary' else 3, source, (5, 9))
    if kind == 'overlapping':
        return logits, rand(2, 3, 5, 9).round().byte()
    if kind == 'soft':
        return logits, rand(2, 3, 5, 9).softmax(1)
    return (logits, labels, rand(labels.shape)) if kind == 'weighted' else (logits, labels)


def create_step(name, options, device='cpu', dtype=torch.float32):
    """Return a function that computes the case's value and gradient."""
    options = dict(options)
    pred, *others = (x.to(device) for x in create_case_inputs(name, options.pop('inputs', None)))
    pred = pred.to(dtype).requires_grad_()

    def run_step():
        value = getattr(functional, name)(pred, *others, **options).sum()
        return value.detach(), torch.autograd.grad(value, pred)[0]

    return run_step


def get_binary_key(kernel, arguments, constants):
    """Return everything that the binary of a Triton kernel depends on."""
    return kernel.fn, *(getattr(x, 'dtype', type(x)) for x in arguments), *constants.items()


def has_bfloat16(device):
    """Triton's interpreter reads bfloat16 incorrectly before version 3.2."""
    import triton

    return device.type == 'cuda' or not triton.__version__.startswith(('3.0.', '3.1.'))
