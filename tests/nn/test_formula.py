"""The examples of docs/formulas.md, imported from outside the package, and invalid formulas."""

import importlib
import math
import re
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from mmloss_ext import formula
from tests.backends import pixel_reference
from tests.det import box_reference
from tests.nn.references import generate_inputs
from tests.nn.variants import WEIGHTS, compute_value_and_gradient

PAGE = (Path(__file__).parents[2] / 'docs/formulas.md').read_text('utf-8')
SOURCE, SEG_CONFIG, DET_CONFIG = re.findall(r'```python\n(.*?)```', PAGE, re.DOTALL)


@pytest.fixture
def user_losses(tmp_path, monkeypatch):
    (tmp_path / 'my_losses.py').write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module('my_losses')
    del sys.modules['my_losses']


def test_documented_pixel_loss_matches_reference(user_losses, backend_device):
    logits, labels = generate_inputs('OhemCELoss')

    def compute_expected(z):
        pixels = pixel_reference.Pixels(z, labels)
        losses = (pixels.nll - 0.5 * (1 - pixels.p)) * pixels.create_table(WEIGHTS)[pixels.y]
        return pixels.compute_mean(losses, pixels.w, 'valid', WEIGHTS)

    loss = user_losses.PolyLoss(epsilon=-0.5, class_weight=WEIGHTS)
    actual = compute_value_and_gradient(loss, logits.to(backend_device), labels.to(backend_device))
    assert_close(
        actual,
        compute_value_and_gradient(compute_expected, logits.double()),
        check_dtype=False,
        check_device=False,
    )


def test_documented_box_loss_matches_reference(user_losses, backend_device):
    pred, target = generate_inputs('BoxIoULoss')

    def compute_expected(boxes):
        iou, diou = (
            box_reference.compute_iou_loss(boxes, target, kind) for kind in ('iou', 'diou')
        )
        return (iou + (diou - iou) ** 0.7).mean()

    actual = compute_value_and_gradient(
        user_losses.CentredIoULoss(power=0.7), pred.to(backend_device), target.to(backend_device)
    )
    assert_close(
        actual,
        compute_value_and_gradient(compute_expected, pred.double()),
        check_dtype=False,
        check_device=False,
    )


def test_custom_options_use_their_declared_types_and_bounds(user_losses):
    class CustomLoss(formula.PixelLoss):
        alpha: float = 7.0
        kind: str = 'scaled'
        steps: tuple[float, ...] = (1, 2)

        def formula(self, nll):
            return sum(self.steps) * self.alpha * nll if self.kind == 'scaled' else nll

    batch = generate_inputs('OhemCELoss')
    assert_close(CustomLoss(alpha=-2, steps=[1, 3])(*batch), -8 * CustomLoss(kind='other')(*batch))
    with pytest.raises(ValueError, match='epsilon=-2 must be a finite number of at least -1'):
        user_losses.PolyLoss(epsilon=-2)
    per_class = [
        user_losses.PolyLoss()(batch[0], torch.full_like(batch[0][:, 0], c).long()) for c in (0, 1)
    ]
    mixed = torch.tensor([0.25, 0.75, 0]).view(3, 1, 1).expand_as(batch[0])
    assert_close(user_losses.PolyLoss()(batch[0], mixed), 0.25 * per_class[0] + 0.75 * per_class[1])


@pytest.mark.parametrize('power', [0, 1, 2, 3, -3, 10, 1.5])
def test_option_as_exponent_equals_constant_exponent(power, backend_device):
    class PowerLoss(formula.BoxLoss):
        power: float = 0.5

        def formula(self, pred, target):
            return pred[0] ** self.power + 2 ** target[0]

    boxes = torch.tensor([[-2.0], [1.5]], device=backend_device).repeat(1, 4)
    expected = [(x**power if x > 0 or power != 1.5 else 0) + 2**x for x in (-2.0, 1.5)]
    assert PowerLoss(power=power, reduction='none')(boxes, boxes).tolist() == pytest.approx(
        expected, 1e-5
    )


@pytest.mark.parametrize(
    ('body', 'error'),
    [
        (lambda self, nll: nll if nll > 1 else 0, 'cannot branch'),
        (lambda self, nll: nll if self.scale else 0, 'cannot branch'),
        (lambda self, nll: math.log(self.scale) * nll, 'mmloss_ext.formula'),
        (lambda self, nll: torch.exp(nll), 'must be Tensor'),
        (lambda self, nll: nll * self.training, 'training'),
    ],
)
def test_rejects_unsupported_formula_operation(body, error):
    cls = type(
        'CustomLoss',
        (formula.PixelLoss,),
        {'__annotations__': {'scale': float}, 'scale': 2.0, 'formula': body},
    )
    with pytest.raises((TypeError, AttributeError), match=error):
        cls()(*generate_inputs('OhemCELoss'))


def create_formula_class(base, read_factor, **namespace):
    """Return a subclass of `base` whose loss is proportional to `read_factor(self)`."""

    def compute_formula(self, pred, *target):
        return read_factor(self) * (pred[0] if target else pred)

    return type('CustomLoss', (base,), namespace | {'formula': compute_formula})


@pytest.mark.usefixtures('torch_backend')
@pytest.mark.parametrize(
    ('base', 'name'), [(formula.PixelLoss, 'OhemCELoss'), (formula.BoxLoss, 'BoxIoULoss')]
)
class TestCustomAttributes:
    def test_rejects_assignment_to_class_constant(self, base, name):
        loss = create_formula_class(base, lambda self: self.epsilon, epsilon=2.0)()
        expected = loss(*generate_inputs(name))
        with pytest.raises(AttributeError, match=r'epsilon=0.*`epsilon: float = \.\.\.`'):
            loss.epsilon = 0
        loss.call_count = 1
        assert loss.epsilon == 2 and loss.eval()(*generate_inputs(name)) == expected

    @pytest.mark.parametrize('option', ['terms', 'call', 'run', 'compute', 'given', 'summary'])
    def test_accepts_common_word_as_option_name(self, base, name, option):
        namespace = {'__annotations__': {option: float}, option: 1.0}
        cls = create_formula_class(base, attrgetter(option), **namespace)
        inputs = generate_inputs(name)
        assert_close(cls(**{option: 3})(*inputs), 3 * cls()(*inputs))

    @pytest.mark.parametrize('option', ['forward', 'check', 'compute_loss', 'train', 'training'])
    def test_rejects_option_that_shadows_base_attribute(self, base, name, option):
        with pytest.raises(TypeError, match=f"Option '{option}' of CustomLoss would shadow"):
            type('CustomLoss', (base,), {'__annotations__': {option: float}, option: 1.0})

    def test_rejects_instance_attribute_in_formula(self, base, name):
        class CustomLoss(create_formula_class(base, lambda self: self.scale)):
            def __init__(self):
                super().__init__()
                self.scale = 2.0

        with pytest.raises(AttributeError, match=r'reads self\.scale.*`scale: float = \.\.\.`'):
            CustomLoss()(*generate_inputs(name))
