"""AM-softmax and batch-hard triplet in one process, compared with float64 references."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy, normalize, one_hot, softplus
from torch.testing import assert_close

from mmloss_ext.functional import am_softmax_loss, batch_hard_triplet_loss
from tests.det.helpers import build_module, compute_loss_and_gradient

pytestmark = pytest.mark.usefixtures('torch_backend')
assert_approx_equal = partial(assert_close, rtol=1e-4, atol=2e-5, check_dtype=False)


def create_inputs(seed, rows=12, classes=7, dims=5):
    torch.manual_seed(seed)
    return torch.randn(rows, dims), torch.randint(classes, (rows,)), torch.randn(classes, dims)


def compute_reference_am_softmax(
    embeddings, labels, centres, scale=30, margin=0.35, reduction='mean'
):
    cosines = normalize(embeddings.double()) @ normalize(centres.double()).T
    margins = margin * one_hot(labels.clamp(min=0), len(centres)).double()
    return cross_entropy(scale * (cosines - margins), labels, reduction=reduction)


def compute_reference_triplet(embeddings, labels, margin=0.3):
    losses, embeddings = [], embeddings.double()
    for index, (anchor, label) in enumerate(zip(embeddings, labels, strict=True)):
        distances = (embeddings - anchor).square().sum(1).clamp(min=1e-24).sqrt()
        positives = distances[(labels == label) & (torch.arange(len(labels)) != index)]
        negatives = distances[labels != label]
        if len(positives) and len(negatives):
            gap = positives.max() - negatives.min()
            losses.append(softplus(gap) if margin == 'soft' else (gap + margin).relu())
    return torch.stack(losses).mean()


def compute_loss_and_input_gradients(loss, embeddings, labels, centres, **options):
    inputs = embeddings.clone().requires_grad_(), centres.clone().requires_grad_()
    value = loss(inputs[0], labels, inputs[1], **options)
    upstream = torch.arange(1, value.numel() + 1).view(value.shape).to(value) / value.numel()
    return value.detach(), *torch.autograd.grad(value, inputs, upstream)


@pytest.mark.parametrize('seed', range(4))
@pytest.mark.parametrize('reduction', ['mean', 'sum', 'none'])
@pytest.mark.parametrize('options', [{}, dict(scale=64, margin=0.5), dict(scale=1, margin=0)])
def test_am_softmax_matches_reference(seed, reduction, options):
    embeddings, labels, centres = create_inputs(seed)
    labels[:seed] = -100
    actual, expected = (
        compute_loss_and_input_gradients(
            loss, embeddings, labels, centres, reduction=reduction, **options
        )
        for loss in (am_softmax_loss, compute_reference_am_softmax)
    )
    assert_approx_equal(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ('rows', 'classes', 'rate', 'size'),
    [(4, 100, 0.29, 29), (40, 100, 0.1, None), (30, 6, 0.5, None), (1, 9, 0.01, 1)],
)
def test_sampling_keeps_batch_classes_and_reaches_sample_rate(rows, classes, rate, size):
    embeddings, labels, centres = create_inputs(0, rows, classes)
    options = dict(scale=2, sample_rate=rate)
    actual = compute_loss_and_input_gradients(
        am_softmax_loss, embeddings, labels, centres, **options
    )
    kept = (actual[2].any(1) | one_hot(labels, classes).any(0)).nonzero()[:, 0]
    assert len(kept) == (size or len(labels.unique()))
    inputs = embeddings, torch.searchsorted(kept, labels), centres[kept]
    assert_approx_equal(
        (*actual[:2], actual[2][kept]),
        compute_loss_and_input_gradients(compute_reference_am_softmax, *inputs, scale=2),
    )


def test_sampling_is_uniform_where_many_rows_share_few_classes():
    embeddings, _, centres = create_inputs(0, rows=8, classes=12)
    inputs = embeddings, torch.arange(8) % 2, centres
    steps = [
        compute_loss_and_input_gradients(am_softmax_loss, *inputs, scale=1, sample_rate=0.5)
        for _ in range(200)
    ]
    kept = torch.stack([gradient.any(1) for *_, gradient in steps]).float()
    assert (kept.sum(1) == 6).all() and kept[:, :2].all()
    assert_approx_equal(kept[:, 2:].mean(0), torch.full((10,), 0.4), atol=0.12)


def test_module_samples_only_in_training():
    loss = build_module(dict(type='AMSoftmaxLoss', num_classes=70, embed_dims=5, sample_rate=0.1))
    loss.loss_weight = 2
    embeddings, labels, _ = create_inputs(0)
    unsampled = 2 * compute_reference_am_softmax(embeddings, labels, loss.centres)
    assert loss(embeddings, labels) < 0.99 * unsampled
    assert_approx_equal(loss.eval()(embeddings, labels), unsampled)
    assert list(loss.state_dict()) == ['centres']


@pytest.mark.parametrize('seed', range(4))
@pytest.mark.parametrize('margin', [0.3, 0, 'soft'])
@pytest.mark.parametrize('offset', [0, 1000])
def test_triplet_matches_reference(seed, margin, offset):
    embeddings, labels, _ = create_inputs(seed)
    inputs = embeddings + offset, 10**9 * labels
    actual = compute_loss_and_gradient(batch_hard_triplet_loss, *inputs, margin=margin)
    assert_approx_equal(
        actual, compute_loss_and_gradient(compute_reference_triplet, *inputs, margin=margin)
    )


def test_triplet_matches_mmdet_on_identity_batch():
    embeddings, labels = create_inputs(0)[0], torch.arange(12) // 3
    actual, stock = (
        compute_loss_and_gradient(
            build_module(dict(type=name, margin=0.5, loss_weight=2.0)), embeddings, labels
        )
        for name in ('BatchHardTripletLoss', 'TripletLoss')
    )
    assert_approx_equal(actual, stock)


def test_triplet_applies_normalize_and_reduction():
    embeddings, labels = create_inputs(0, rows=5)[0], torch.tensor([0, 0, 1, 1, 2])
    loss = partial(batch_hard_triplet_loss, embeddings, labels, margin='soft', normalize=True)
    expected = compute_reference_triplet(normalize(embeddings), labels, 'soft')
    losses = loss(reduction='none')
    assert_approx_equal([loss(), loss(reduction='sum') / 4, losses.sum() / 4], [expected] * 3)
    assert losses[4] == 0


@pytest.mark.parametrize('labels', [[3, 3, 3], [0, 1, 2], [0]])
def test_batch_without_triplets_has_zero_loss(labels):
    value, gradient = compute_loss_and_gradient(
        batch_hard_triplet_loss, create_inputs(0, len(labels))[0], torch.tensor(labels)
    )
    assert value == 0 and not gradient.any()


CENTRES = create_inputs(9)[2]


@pytest.mark.parametrize(
    'loss',
    [
        batch_hard_triplet_loss,
        partial(batch_hard_triplet_loss, normalize=True),
        partial(am_softmax_loss, centres=CENTRES),
        partial(am_softmax_loss, centres=CENTRES, sample_rate=0.1),
    ],
)
class TestEmbeddingLosses:
    def test_excludes_ignored_rows(self, loss):
        embeddings, labels, _ = create_inputs(0)
        expected = compute_loss_and_gradient(loss, embeddings[2:], labels[2:])
        embeddings[0], embeddings[1], labels[:2] = torch.nan, embeddings[5], -1
        value, gradient = compute_loss_and_gradient(loss, embeddings, labels, ignore_index=-1)
        assert_approx_equal((value, gradient[2:]), expected)
        assert not gradient[:2].any()

    @pytest.mark.parametrize('rows', [0, 3])
    def test_mean_is_zero_without_valid_rows(self, loss, rows):
        value, gradient = compute_loss_and_gradient(
            loss, create_inputs(0, rows)[0], torch.full((rows,), -100)
        )
        assert value == 0 and not gradient.any()

    def test_equal_and_zero_embeddings_have_bounded_gradients(self, loss):
        embeddings = torch.tensor([0.0, 0, 1, 1, 1])[:, None].repeat(1, 5)
        value, gradient = compute_loss_and_gradient(loss, embeddings, torch.tensor([0, 0, 1, 1, 0]))
        assert value.isfinite() and gradient.abs().max() < 60

    def test_propagates_nan_embedding(self, loss):
        embeddings, labels, _ = create_inputs(0)
        embeddings[3, 0] = torch.nan
        assert loss(embeddings, labels).isnan()

    @pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
    def test_half_precision_is_computed_in_float32(self, loss, dtype):
        embeddings, labels, _ = create_inputs(0)
        embeddings = (300 * embeddings).to(dtype)
        expected, gradient = compute_loss_and_gradient(loss, embeddings.float(), labels)
        with torch.autocast('cpu'):
            actual = compute_loss_and_gradient(loss, embeddings, labels)
        assert_close(actual, (expected, gradient.to(dtype)))

    @pytest.mark.parametrize(
        ('embeddings', 'labels', 'message'),
        [
            (torch.ones(2, 5, 1), torch.arange(2), r'shape \(N, D\)'),
            (torch.ones(2, 5), torch.arange(3), 'must be 2 integers'),
            (torch.ones(2, 5), torch.ones(2) / 2, 'integer-valued'),
        ],
    )
    def test_rejects_invalid_inputs(self, loss, embeddings, labels, message):
        with pytest.raises(ValueError, match=message):
            loss(embeddings, labels)


def test_am_softmax_rejects_out_of_range_label_and_wrong_centre_shape():
    with pytest.raises(ValueError, match='label 7, but there are 7 classes'):
        am_softmax_loss(torch.ones(1, 5), torch.tensor([7]), CENTRES)
    with pytest.raises(ValueError, match=r'centres has shape \(5, 7\), expected \(C, 5\)'):
        am_softmax_loss(torch.ones(1, 5), torch.tensor([0]), CENTRES.T)


AM_SOFTMAX = dict(type='AMSoftmaxLoss', num_classes=7, embed_dims=5)
LAYERS = dict(num_fcs=1, in_channels=4, fc_channels=6, out_channels=5, num_classes=7)
HEAD = dict(LAYERS, type='EmbeddingReIDHead', loss_cls=dict(type='AMSoftmaxLoss'))


@pytest.mark.parametrize(
    ('cfg', 'message'),
    [
        (dict(AM_SOFTMAX, sample_rate=0), 'sample_rate=0'),
        (dict(AM_SOFTMAX, scale=-1), 'scale=-1'),
        (dict(AM_SOFTMAX, margin=35), 'margin=35'),
        (dict(type='BatchHardTripletLoss', margin='hard'), "margin='hard'"),
        (dict(type='BatchHardTripletLoss', reduction='avg'), "reduction='avg'"),
        (dict(HEAD, num_classes=None), 'num_classes'),
        (dict(HEAD, topk=5), 'topk=5 is unsupported'),
        (dict(HEAD, type='LinearReIDHead', loss_cls=AM_SOFTMAX), 'EmbeddingReIDHead'),
    ],
)
def test_build_rejects_invalid_options(cfg, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_module(cfg)


def test_head_matches_stock_with_unit_embeddings_and_no_classifier():
    head, feats = build_module(HEAD), (torch.randn(3, 4),)
    stock = build_module(dict(HEAD, type='LinearReIDHead', loss_cls=dict(type='CrossEntropyLoss')))
    assert stock.load_state_dict(head.state_dict(), strict=False).unexpected_keys == [
        'loss_cls.centres'
    ]
    assert not hasattr(head, 'classifier')
    for module in head, copy.deepcopy(head), pickle.loads(pickle.dumps(head)):
        actual = torch.stack([sample.pred_feature for sample in module.predict(feats)])
        assert_approx_equal(actual, normalize(stock(feats)))
