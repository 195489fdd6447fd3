from functools import partial

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, logsigmoid, one_hot
from torch.testing import assert_close
from torchvision.ops import sigmoid_focal_loss

from mmloss_ext import functional
from mmloss_ext.functional import cls_cross_entropy, cls_focal_loss, cls_ghm_loss, cls_ohem_loss
from tests.det.loss_helpers import compute_ghm_mean, compute_loss_and_gradient

bce = partial(binary_cross_entropy_with_logits, reduction='none')
PER_CLASS = [0.25, 0.5, 0.75, 0.125]
LOSSES = [cls_cross_entropy, cls_focal_loss, cls_ghm_loss, cls_ohem_loss]
both_precisions = pytest.mark.parametrize('dtype', [torch.float32, torch.float64])


def create_inputs(use_sigmoid=True):
    """Return logits, labels, float64 one-hot targets and weights. Most rows are background."""
    torch.manual_seed(0)
    labels = torch.randint(30, (120,)).clamp(max=3 + use_sigmoid)
    weight = (torch.rand(120) > 0.2) * (0.5 + torch.rand(120))
    return 3 * torch.randn(120, 4), labels, one_hot(labels)[:, :4].double(), weight


def assert_matches_reference(compute_reference, loss, pred, *args, **options):
    expected = compute_loss_and_gradient(compute_reference, pred.double())
    assert_close(
        compute_loss_and_gradient(loss, pred, *args, **options), expected, check_dtype=False
    )


@both_precisions
def test_sigmoid_focal_matches_torchvision(dtype):
    pred, labels, dense_target, weight = create_inputs()
    pred[0], pred[1] = 200, -200
    assert_matches_reference(
        lambda x: (sigmoid_focal_loss(x, dense_target) * weight[:, None]).sum() / 7,
        partial(cls_focal_loss, avg_factor=torch.tensor([7])),
        *(pred.to(dtype), labels, weight),
    )


@pytest.mark.parametrize('soft', [False, True])
def test_focal_accepts_per_class_alpha_and_flat_weight(soft):
    pred, labels, dense_target, _ = create_inputs()
    dense_target = torch.rand_like(dense_target) if soft else dense_target
    weight = torch.rand(pred.numel())

    def compute_reference(x):
        columns = [
            sigmoid_focal_loss(x[:, c], dense_target[:, c], PER_CLASS[c], 1.5) for c in range(4)
        ]
        return torch.stack(columns, 1) * weight.view(-1, 4)

    options = dict(alpha=PER_CLASS, gamma=1.5, reduction='none')
    assert_matches_reference(
        compute_reference,
        cls_focal_loss,
        pred.double(),
        dense_target if soft else labels,
        weight,
        **options,
    )


@pytest.mark.parametrize('weight_shape', [(2, 5, 1), (2, 5), (2, 5, 3)])
def test_focal_accepts_strided_inputs(weight_shape):
    pred, target = torch.randn(3, 5, 2).double().permute(2, 1, 0), torch.rand(2, 5, 3).double()
    weight = torch.rand(weight_shape)
    losses = sigmoid_focal_loss(pred, target) * weight.view(2, 5, -1)
    assert_close(cls_focal_loss(pred, target, weight), losses.mean())


@both_precisions
def test_focal_accepts_probabilities(dtype):
    pred, _, dense_target, _ = create_inputs()
    loss = partial(cls_focal_loss, activated=True)
    probabilities = pred.sigmoid().to(dtype)
    assert_matches_reference(
        lambda p: sigmoid_focal_loss(p.logit(), dense_target).mean(),
        loss,
        probabilities,
        dense_target.to(dtype),
    )
    saturated = torch.tensor([[0, 1, 0, 1], [0, 1, 1, 0]], dtype=dtype)
    value, gradient = compute_loss_and_gradient(loss, *saturated[:, None], reduction='none')
    assert value[0].tolist() == pytest.approx([0, 0, 25, 75], abs=1e-3)  # torch caps -ln p at 100
    assert gradient.isfinite().all() and gradient[0, 2] < 0 < gradient[0, 3]


@pytest.mark.parametrize('soft', [False, True])
@pytest.mark.parametrize('activated', [False, True])
def test_softmax_focal_matches_reference(soft, activated):
    pred, labels, dense_target, weight = create_inputs(use_sigmoid=False)
    dense_target = torch.rand_like(dense_target).softmax(1) if soft else dense_target

    def compute_reference(x):
        p = x if activated else x.softmax(1)
        return -(
            (dense_target * torch.tensor(PER_CLASS) * (1 - p) ** 2 * p.log()).sum(1) * weight
        ).mean()

    pred = pred.double().softmax(1) if activated else pred.double()
    options = dict(use_sigmoid=False, alpha=PER_CLASS, activated=activated)
    assert_matches_reference(
        compute_reference, cls_focal_loss, pred, dense_target if soft else labels, weight, **options
    )


def test_softmax_cross_entropy_mean_matches_torch():
    pred, labels = torch.randn(2, 4, 5, 6), torch.randint(4, (2, 5, 6))
    labels[0, :2] = 255
    options = dict(ignore_index=255, label_smoothing=0.1)
    class_weight = torch.tensor(PER_CLASS).double()
    compute_reference = partial(cross_entropy, target=labels, weight=class_weight, **options)
    assert_matches_reference(
        compute_reference, cls_cross_entropy, pred, labels, class_weight=PER_CLASS, **options
    )


@both_precisions
def test_sigmoid_cross_entropy_matches_torch(dtype):
    pred, labels, dense_target, _ = create_inputs()
    labels[100:] = -100
    smoothed, pos_weight = 0.8 * dense_target[:100] + 0.1, torch.tensor(PER_CLASS)
    assert_matches_reference(
        lambda x: bce(x[:100], smoothed, pos_weight=pos_weight).mean(),
        partial(cls_cross_entropy, use_sigmoid=True, class_weight=PER_CLASS, label_smoothing=0.2),
        *(pred.to(dtype), labels),
    )


@both_precisions
@pytest.mark.parametrize('use_sigmoid', [True, False])
def test_ghm_matches_reference(use_sigmoid, dtype):
    pred, labels, dense_target, weight = create_inputs(use_sigmoid)
    valid = weight > 0

    def compute_reference(x):
        if use_sigmoid:
            return compute_ghm_mean(
                bce(x, dense_target)[valid], (x.sigmoid() - dense_target).abs()[valid], 10
            )
        losses = cross_entropy(x, labels, reduction='none')[valid]
        return compute_ghm_mean(losses, 1 - (-losses).exp(), 10)

    assert_matches_reference(
        compute_reference, cls_ghm_loss, pred.to(dtype), labels, valid, use_sigmoid=use_sigmoid
    )


@both_precisions
@pytest.mark.parametrize('use_sigmoid', [True, False])
@pytest.mark.parametrize(
    'options',
    [dict(num=9), dict(num=999), {}, dict(neg_pos_ratio=0.5, min_neg=0), dict(min_neg=70)],
)
def test_ohem_matches_reference(use_sigmoid, options, dtype):
    pred, labels, dense_target, weight = create_inputs(use_sigmoid)

    def compute_reference(x):
        losses = (
            bce(x, dense_target).sum(1)
            if use_sigmoid
            else cross_entropy(x, labels, reduction='none')
        )
        losses, positive = (losses * weight)[weight > 0], labels[weight > 0] < labels.max()
        if 'num' in options:
            return losses.sort(descending=True)[0][: options['num']].mean()
        count = max(
            int(options.get('neg_pos_ratio', 3) * positive.sum()), options.get('min_neg', 16)
        )
        return torch.cat([losses[positive], losses[~positive].topk(count)[0]]).mean()

    assert_matches_reference(
        compute_reference,
        cls_ohem_loss,
        pred.to(dtype),
        labels,
        weight,
        use_sigmoid=use_sigmoid,
        **options,
    )


def test_ohem_mines_each_element_of_a_soft_target():
    pred, target = torch.arange(6.0).double(), torch.tensor([0.5, 0, 0, 0, 0, 0]).double()
    options = dict(use_sigmoid=True, neg_pos_ratio=2, min_neg=0, reduction='none')
    expected = bce(pred, target) * torch.tensor([1, 0, 0, 0, 1, 1])
    assert_close(cls_ohem_loss(pred, target, **options), expected)


@pytest.mark.parametrize('loss', LOSSES)
@pytest.mark.parametrize('use_sigmoid', [True, False])
class TestEveryLoss:
    @pytest.mark.parametrize('row_count', [0, 5])
    def test_loss_is_zero_without_valid_labels(self, loss, use_sigmoid, row_count):
        pred, labels = torch.ones(row_count, 4).double(), torch.full((row_count,), -100)
        value, gradient = compute_loss_and_gradient(loss, pred, labels, use_sigmoid=use_sigmoid)
        assert value == 0 and not gradient.any()

    def test_propagates_nan_logit(self, loss, use_sigmoid):
        pred, labels, *_ = create_inputs(use_sigmoid)
        pred[0, 0] = torch.nan
        assert loss(pred.double(), labels, use_sigmoid=use_sigmoid).isnan()

    def test_half_precision_is_computed_in_float32(self, loss, use_sigmoid):
        pred, labels, *_ = create_inputs(use_sigmoid)
        expected = loss(pred.half().double(), labels, use_sigmoid=use_sigmoid)
        assert_close(loss(pred.half(), labels, use_sigmoid=use_sigmoid), expected.float())

    @pytest.mark.parametrize(
        ('target', 'message'),
        [
            (torch.tensor([0, 7]), 'label 7'),
            (torch.tensor([0, -1]), 'label -1'),
            (torch.tensor([0, 1, 2]), 'for labels or'),
            (torch.full((2, 3), 2.0), r'must lie in \[0, 1\]'),
            ((torch.zeros(2), torch.zeros(2)), 'QualityFocalLoss'),
        ],
    )
    def test_rejects_invalid_targets(self, loss, use_sigmoid, target, message):
        with pytest.raises(ValueError, match=message):
            loss(torch.zeros(2, 3), target, use_sigmoid=use_sigmoid)


@pytest.mark.parametrize(
    ('loss', 'options', 'message'),
    [
        (cls_focal_loss, dict(activated=True), 'activated=False'),
        (cls_focal_loss, dict(alpha=[0.5, 0.5]), 'alpha has 2 values'),
        (cls_focal_loss, dict(alpha=2), 'alpha=2'),
        (cls_focal_loss, dict(alpha=[2]), r'alpha\[0\]=2'),
        (cls_cross_entropy, dict(use_sigmoid=True, class_weight=[-1]), r'weight\[0\]=-1'),
        (cls_ohem_loss, dict(use_sigmoid=True, class_weight='w.txt'), 'is not a file'),
        (cls_cross_entropy, {}, 'use_sigmoid=True'),
        (
            cls_ohem_loss,
            dict(num=4, neg_pos_ratio=3),
            'mutually exclusive, got num=4 and neg_pos_ratio=3',
        ),
    ],
)
def test_rejects_invalid_options(loss, options, message):
    with pytest.raises(ValueError, match=message):
        loss(torch.full((2, 1), 3.0), torch.zeros(2).long(), **options)


@pytest.mark.parametrize('repeats', [100, 600])
def test_one_pass_and_two_pass_means_are_equal(repeats):
    """Up to 2^18 elements, one pass computes the value and the gradient. Larger inputs use two."""
    pred, labels, dense_target, weight = create_inputs()
    expected, gradient = compute_loss_and_gradient(
        lambda x: (sigmoid_focal_loss(x, dense_target) * weight[:, None]).mean(), pred.double()
    )
    repeated = pred.repeat(repeats, 1), labels.repeat(repeats), weight.repeat(repeats)
    value, actual = compute_loss_and_gradient(cls_focal_loss, *repeated)
    assert_close((value, actual * repeats), (expected.float(), gradient.float().repeat(repeats, 1)))


def test_zero_avg_factor_is_treated_as_one():
    pred, labels, *_ = create_inputs()
    for zero in 0, torch.zeros(1):
        actual = cls_focal_loss(pred, labels, avg_factor=zero)
        assert_close(actual, cls_focal_loss(pred, labels, reduction='sum'))


@pytest.mark.parametrize('class_count', [2, 81, 300])
@pytest.mark.parametrize('has_class_weight', [False, True])
def test_row_softmax_cross_entropy_matches_torch(class_count, has_class_weight, backend_device):
    generator = torch.Generator().manual_seed(class_count)
    pred = 3 * torch.randn(class_count, 37, generator=generator).T
    labels = torch.randint(1, class_count, (37,), generator=generator)
    weight, class_weight = (torch.rand(n, generator=generator) + 0.5 for n in (37, class_count))
    pred[0] += 1e6
    pred[1, 0], labels[2], weight[3] = -torch.inf, -100, 0
    class_weight = class_weight if has_class_weight else torch.ones(class_count)

    def compute_reference(x):
        losses = cross_entropy(x, labels, class_weight.double(), reduction='none') * weight
        return 2 * losses.sum() / class_weight[labels[labels >= 0]].sum()

    expected = compute_loss_and_gradient(compute_reference, pred.double())
    pred[2:4] = torch.nan
    options = dict(
        class_weight=class_weight.tolist() if has_class_weight else None, loss_weight=2.0
    )
    device_inputs = (x.to(backend_device) for x in (pred, labels, weight))
    actual = compute_loss_and_gradient(cls_cross_entropy, *device_inputs, **options)
    assert_close(actual, expected, check_dtype=False, check_device=False)


def create_masked_inputs(use_sigmoid):
    """Return logits that are -inf in some non-target classes, labels, and one-hot targets."""
    pred, labels, dense_target, _ = create_inputs(use_sigmoid)
    masked = (dense_target == 0) & (torch.rand(pred.shape) < 0.3)
    pred = pred.double().masked_fill(masked, -torch.inf)
    if use_sigmoid:
        pred[:60].masked_fill_(dense_target[:60] == 1, torch.inf)
    return pred, labels, dense_target


@pytest.mark.parametrize('use_sigmoid', [True, False])
@pytest.mark.parametrize(
    ('loss', 'options'),
    [
        (cls_cross_entropy, {}),
        (cls_cross_entropy, dict(class_weight=PER_CLASS, reduction='sum')),
        (cls_focal_loss, {}),
        (cls_focal_loss, dict(gamma=0.5, alpha=PER_CLASS)),
        (cls_ghm_loss, {}),
    ],
)
def test_one_hot_targets_match_labels_at_infinite_logits(loss, options, use_sigmoid):
    pred, labels, dense_target = create_masked_inputs(use_sigmoid)
    loss = partial(loss, use_sigmoid=use_sigmoid, **options)
    expected = compute_loss_and_gradient(loss, pred, labels)
    assert_close(compute_loss_and_gradient(loss, pred, dense_target), expected)
    assert expected[0].isfinite()


@pytest.mark.parametrize(
    'loss',
    [
        cls_cross_entropy,
        partial(cls_focal_loss, use_sigmoid=False),
        partial(cls_ghm_loss, use_sigmoid=False),
        partial(cls_ohem_loss, use_sigmoid=True),
        functional.cls_quality_focal_loss,
        partial(functional.cls_varifocal_loss, gamma=1.5),
        functional.cls_mal_loss,
    ],
)
def test_soft_targets_treat_negative_infinity_as_the_limit(loss):
    pred = torch.tensor([[1, -torch.inf, 0], [-torch.inf, 2, -torch.inf]]).double()
    target = torch.tensor([[0.75, 0, 0.25], [0, 1, 0]]).double()
    expected = compute_loss_and_gradient(loss, pred.clamp(min=-1e4), target)
    assert_close(compute_loss_and_gradient(loss, pred, target), expected)


def test_quality_pairs_treat_negative_infinity_as_the_limit(backend_device):
    pred = torch.tensor([[1, -torch.inf], [-torch.inf, -torch.inf]], device=backend_device)
    target = tuple(torch.tensor(values, device=backend_device) for values in ([0, 2], [0.5, 0]))
    loss = functional.cls_quality_focal_loss
    expected = compute_loss_and_gradient(loss, pred.clamp(min=-1e4), target)
    assert_close(compute_loss_and_gradient(loss, pred, target), expected)


@pytest.mark.parametrize('use_sigmoid', [True, False])
def test_infinite_logit_of_a_target_class_has_infinite_loss(use_sigmoid):
    pred, target = torch.tensor([[[-torch.inf, 0]], [[1, 0]]]).double()
    assert cls_cross_entropy(pred, target, use_sigmoid=use_sigmoid) == torch.inf


@pytest.mark.parametrize('use_sigmoid', [True, False])
@pytest.mark.parametrize('smoothing', [0, 0.2])
def test_gradient_of_one_hot_target_matches_torch(use_sigmoid, smoothing):
    pred, _, dense_target, _ = create_inputs(use_sigmoid)
    pred, class_weight = pred.double(), torch.tensor(PER_CLASS).double()

    def compute_reference(target):
        if use_sigmoid:
            smoothed = target * (1 - smoothing) + smoothing / 2
            positive_term = -class_weight * smoothed * logsigmoid(pred)
            return (positive_term - (1 - smoothed) * logsigmoid(-pred)).mean()
        return cross_entropy(pred, target, class_weight, label_smoothing=smoothing)

    options = dict(use_sigmoid=use_sigmoid, class_weight=PER_CLASS, label_smoothing=smoothing)
    loss = partial(cls_cross_entropy, pred, **options)
    assert_matches_reference(compute_reference, loss, dense_target)
