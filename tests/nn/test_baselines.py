"""The losses against MONAI's under matched options."""

from functools import partial

import pytest
import torch

from mmloss_ext import nn
from tests.nn.test_targets import assert_float32_close, generate_batch
from tests.nn.variants import compute_value_and_gradient

# MONAI 1.6.2 does not import under torch 2.16, so only the official stack installs it.
losses = pytest.importorskip('monai.losses')


def _compute_monai_cl_dice(logits, target, sigmoid, softmax):
    """MONAI pools the classes and drops the first, so it is called once for each class."""
    scores = logits.sigmoid() if sigmoid else logits.softmax(1)
    pairs = [(target[:, [c, c]], scores[:, [c, c]]) for c in range(target.shape[1])]
    return torch.stack([losses.SoftclDiceLoss(2, 0.5)(*pair) for pair in pairs]).mean()


SMOOTH = dict(smooth_nr=1, smooth_dr=1, batch=True)
PAIRS = {
    'Dice': (nn.SoftDiceLoss, dict(soft_labels=False), partial(losses.DiceLoss, **SMOOTH)),
    'squared': (
        nn.SoftDiceLoss,
        dict(squared=True, include_background=False),
        partial(losses.DiceLoss, squared_pred=True, include_background=False, **SMOOTH),
    ),
    'Tversky': (
        nn.SoftDiceLoss,
        dict(kind='tversky', soft_labels=False),
        partial(losses.TverskyLoss, alpha=0.3, beta=0.7, **SMOOTH),
    ),
    'generalised': (
        nn.SoftDiceLoss,
        dict(generalised=True, per_image=True, smooth=0, soft_labels=False),
        partial(losses.GeneralizedDiceLoss, smooth_nr=0, smooth_dr=0),
    ),
    'Hausdorff': (nn.HausdorffDTLoss, {}, partial(losses.HausdorffDTLoss, include_background=True)),
    'clDice': (
        nn.CentrelineDiceLoss,
        dict(erosions=2, smooth=0.5),
        lambda **activation: partial(_compute_monai_cl_dice, **activation),
    ),
}
if 'soft_label' in losses.DiceLoss.__init__.__code__.co_varnames:  # from MONAI 1.5 on
    PAIRS['soft'] = nn.SoftDiceLoss, {}, partial(losses.DiceLoss, soft_label=True, **SMOOTH)


@pytest.mark.filterwarnings('ignore:single channel')
@pytest.mark.parametrize('size', ['image', 'volume'])
@pytest.mark.parametrize('form', ['one-hot', 'soft', 'binary floats', 'multi-label floats'])
@pytest.mark.parametrize('name', PAIRS)
def test_loss_matches_monai(name, form, size, torch_backend):
    cls, options, create_baseline = PAIRS[name]
    logits, target, activation = generate_batch(form, size, ignored=False)
    sigmoid = activation['use_sigmoid'] or logits.shape[1] == 1
    expected = compute_value_and_gradient(
        create_baseline(sigmoid=sigmoid, softmax=not sigmoid), logits.double(), target.double()
    )
    assert_float32_close(
        compute_value_and_gradient(cls(**options, **activation), logits, target), expected
    )
