"""noisy_labels=True in the modules of `nn`, compared with a float64 reference."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mmloss_ext import functional, nn, set_step
from tests.nn.variants import compute_value_and_gradient

NO_WARM_UP = dict(noisy_labels=True, warm_up=(0, 0))


def generate_batch(seed, classes=3):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(2, classes, 4, 5, generator=generator)
    labels = torch.randint(classes - seed % 2, (2, 8, 10), generator=generator)
    labels[0, :2] = 255
    return logits, labels


class ReferenceLoss:
    """Keeps each class's running count, confidence sum and confidence-weighted sum of p."""

    def __init__(self, top_k=None):
        self.sums, self.top_k = torch.zeros(3, 3, dtype=torch.float64), top_k

    def compute_weights(self, nll, labels, strength):
        p, weight = nll.detach().neg().exp(), torch.zeros_like(nll)
        for label in set(labels.unique().tolist()) - {255}:
            in_class, (count, confidence_sum, probability_sum) = (
                labels == label,
                self.sums[label].tolist(),
            )
            confidence = (p[in_class] * (confidence_sum + 0.01) / (probability_sum + 0.001)).clamp(
                max=1
            ) ** strength
            weight[in_class] = confidence * min((count + 1) / (confidence_sum + 1), 10)
            observed = torch.stack(
                [in_class.sum(), confidence.sum(), (confidence * p[in_class]).sum()]
            )
            self.sums[label] = 0.98 * self.sums[label] + observed
        if self.top_k:
            scores = weight * nll.detach()
            return weight * (scores >= scores.flatten().topk(self.top_k)[0][-1])
        return weight * (p < 0.7)

    def __call__(self, logits, labels, strength=1):
        full = F.interpolate(logits, labels.shape[1:], mode='bilinear')
        nll = F.cross_entropy(full, labels, ignore_index=255, reduction='none')
        weight = self.compute_weights(nll, labels, strength)
        return (weight * nll).sum() / weight.sum()


@pytest.mark.parametrize('top_k', [None, 30])
def test_pixel_loss_matches_reference_during_warm_up(top_k, backend_device):
    mining = dict(thresh=None, min_kept=top_k, min_kept_per='batch') if top_k else {}
    loss = nn.OhemCELoss(noisy_labels=True, warm_up=(0.1, 0.3), **mining)
    reference = ReferenceLoss(top_k)
    for step, strength in enumerate([0, 0, 0.5, 1, 1]):
        set_step(step, 10)
        logits, labels = generate_batch(step)
        actual = compute_value_and_gradient(
            loss, logits.to(backend_device), labels.to(backend_device)
        )
        expected = compute_value_and_gradient(reference, logits.double(), labels, strength)
        assert_close(actual, expected, rtol=2e-4, atol=2e-6, check_dtype=False, check_device=False)


@pytest.mark.usefixtures('torch_backend')
class TestOnTorch:
    def test_state_is_saved_and_updated_only_in_training(self):
        loss, resumed = nn.OhemCELoss(**NO_WARM_UP), nn.OhemCELoss(**NO_WARM_UP)
        loss(*generate_batch(0))
        state = copy.deepcopy(loss.state_dict())
        with torch.no_grad():
            loss(*generate_batch(1))
        loss.eval()(*generate_batch(1))
        logits, labels = generate_batch(2)
        assert loss.train()(logits * torch.nan, labels).isnan()
        assert loss(logits, labels * 0 + 255) == 0
        assert_close(loss.half().state_dict(), state, rtol=0, atol=0)
        resumed.load_state_dict(state)
        assert loss(logits, labels) == resumed(logits, labels)
        assert list(state) == ['trust.sums'] and not nn.OhemCELoss().state_dict()

    def test_zero_weight_pixels_equal_ignored_pixels(self):
        logits, labels = generate_batch(0)
        weighted, ignoring = nn.OhemCELoss(**NO_WARM_UP), nn.OhemCELoss(**NO_WARM_UP)
        weight = (torch.arange(10) > 3).expand_as(labels)
        for _ in range(2):
            actual = weighted(logits, labels, weight.float())
            assert_close(actual, ignoring(logits, labels.masked_fill(~weight, 255)))

    @pytest.mark.parametrize('form', ['edges', 'binary', 'multi-label', 'volume'])
    def test_suppresses_gradient_of_mislabelled_region(self, form):
        labels = (torch.arange(16) < 8).long().expand(1, 16, 16).clone()
        logits = 0.7 * F.one_hot(labels).movedim(-1, 1).float()
        # A region that is labelled 1, and confidently predicted as 0.
        logits[..., :4, :4] = torch.tensor([4.0, 0])[:, None, None]
        options = {'edges': dict(edge_radius=1), 'multi-label': dict(use_sigmoid=True)}.get(
            form, {}
        )
        if form in ('binary', 'multi-label'):
            logits = logits.diff(dim=1)
        if form == 'multi-label':
            logits, labels = torch.cat([-logits, logits], 1), F.one_hot(labels).movedim(-1, 1)
        if form == 'volume':
            logits, labels = logits[:, :, None], labels[:, None]
        gradient_fractions = []
        for loss in nn.OhemCELoss(**options), nn.OhemCELoss(**options, **NO_WARM_UP):
            for _ in range(3):
                gradient = compute_value_and_gradient(loss, logits, labels)[1].abs()
            gradient_fractions.append(gradient[..., :4, :4].sum() / gradient.sum())
        assert gradient_fractions[1] < gradient_fractions[0] / 10

    @pytest.mark.parametrize('form', ['softmax', 'sigmoid', 'soft'])
    @pytest.mark.parametrize('mining', [dict(num=4), dict(neg_pos_ratio=1, min_neg=0)])
    def test_skips_background_that_scores_above_objects(self, form, mining):
        p = torch.tensor([0.3, 0.5, 0.9, 0.45, 0.38, 0.2, 0.1], dtype=torch.float64)
        labels, logits = torch.tensor([0, 0, 1, 1, 1, 1, 1]), p.logit().float()[:, None]
        pred = F.pad(logits, (0, 1)) if form == 'softmax' else logits
        target = 1.0 - labels[:, None] if form == 'soft' else labels
        loss = nn.ClsOhemLoss(use_sigmoid=form != 'softmax', noisy_labels=True, **mining)
        nll = -torch.where(labels == 0, p, 1 - p).log()
        for step, kept in (0, [0, 1, 2, 3]), (10, [0, 1, 3, 4]), (50, [0, 1, 4, 5]):
            set_step(step, 100)
            assert_close(loss(pred, target), nll[kept].mean().float())

    def test_suppresses_no_background_without_objects(self):
        pred, labels = torch.randn(30, 2), torch.full((30,), 2)
        plain, suppressing = (nn.ClsOhemLoss(use_sigmoid=True, **x) for x in ({}, NO_WARM_UP))
        assert plain(pred, labels) == suppressing(pred, labels)

    def test_rejects_invalid_label_noise_options(self):
        with pytest.raises(
            ValueError, match=r'noisy_labels=True needs the training step.*set_step'
        ):
            nn.OhemCELoss(noisy_labels=True)(*generate_batch(0))
        with pytest.raises(ValueError, match='valid only for noisy_labels=True'):
            nn.ClsOhemLoss(warm_up=(0, 0.5))
        with pytest.raises(ValueError, match='ends before it begins'):
            nn.OhemCELoss(noisy_labels=True, warm_up=(0.5, 0.1))
        with pytest.raises(ValueError, match=r'Use nn\.OhemCELoss'):
            functional.ohem_cross_entropy(*generate_batch(0), noisy_labels=True)
