"""Every public loss documents its shapes, its reference and an example that runs."""

import doctest
import pydoc

import pytest

from mmloss_ext import formula, functional, nn
from tests.nn.references import PIXEL_FUNCTION_NAMES
from tests.nn.variants import get_subclass_package

SECTIONS = 'Shape:', 'Reference:', 'Example:'
LOSS_NAMES = [name for name in nn.__all__ if name.endswith('Loss')]
DOCUMENTED = [
    *(getattr(nn, name) for name in LOSS_NAMES),
    formula.PixelLoss,
    formula.BoxLoss,
    functional.hard_pixel_mask,
]
if sampler := getattr(get_subclass_package(True), 'HardPixelSampler', None):
    DOCUMENTED.append(sampler)


def assert_has_sections(member):
    lines = member.__doc__.splitlines()
    assert [line for line in lines if line in SECTIONS] == list(SECTIONS)


@pytest.mark.parametrize('member', DOCUMENTED, ids=lambda member: member.__name__)
def test_docstring_has_sections_and_passing_example(member, torch_backend):
    assert_has_sections(member)
    test = doctest.DocTestParser().get_doctest(member.__doc__, {}, member.__name__, None, 0)
    assert any(example.want for example in test.examples)
    report = []
    assert doctest.DocTestRunner().run(test, out=report.append).failed == 0, ''.join(report)


@pytest.mark.parametrize('name', LOSS_NAMES)
def test_registered_subclass_inherits_docstring(name):
    adapter = getattr(get_subclass_package(name in PIXEL_FUNCTION_NAMES), name)
    assert_has_sections(adapter)
    assert adapter.DESCRIPTION == getattr(nn, name).DESCRIPTION


@pytest.mark.parametrize('name', [x for x in functional.__all__ if x.endswith(('loss', 'entropy'))])
def test_help_of_function_shows_sections(name):
    text = pydoc.render_doc(getattr(functional, name), renderer=pydoc.plaintext)
    assert all(section in text for section in SECTIONS)
