import pytest
import torch
from matplotlib.image import imread
from torch.testing import assert_close

from mmloss_ext.plots import box_simulation
from mmloss_ext.plots.figures import create_focal_figure

pytestmark = pytest.mark.usefixtures('torch_backend')


def test_plotted_focal_curves_match_formula():
    gammas = 0, 0.5, 2
    losses, gradients = (axes.get_lines() for axes in create_focal_figure(gammas).axes)
    for gamma, loss, gradient in zip(gammas, losses, gradients, strict=True):
        p, plotted = torch.tensor(loss.get_xydata()).T
        assert_close(plotted, -((1 - p) ** gamma) * p.log())
        expected = (1 - p) ** gamma * (1 - p - gamma * p * p.log())
        assert_close(torch.tensor(gradient.get_xydata()[:, 1]), expected)


def test_simulation_is_independent_of_chunk_size(monkeypatch):
    monkeypatch.setattr(box_simulation, 'LEARNING_RATES', (0.1,) * 5)
    unchunked = box_simulation.simulate_regression('ciou', 5)
    monkeypatch.setattr(box_simulation, '_CENTRES_PER_CHUNK', 2)
    assert_close(box_simulation.simulate_regression('ciou', 5).errors, unchunked.errors)
    assert box_simulation.CENTRE_COUNT * box_simulation.CASES_PER_CENTRE == 1_715_000


@pytest.mark.parametrize('arguments', ['focal --gammas 1', 'boxes --centres 3 --kinds DIoU'])
def test_command_writes_image(arguments, mmloss, tmp_path):
    output_path = tmp_path / 'new' / 'figure.PNG'
    mmloss('plot', *arguments.split(), '--out', output_path)
    assert imread(output_path, 'png').std() > 0.05


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('focal --gammas -1', 'at least 0'),
        ('focal --gammas nan', 'finite'),
        ('boxes --centres 0', 'at least 3'),
        ('boxes --out figure', 'image suffix'),
        (f'boxes --out {__file__}/figure.png', 'cannot write'),
    ],
)
def test_rejects_invalid_arguments_before_plotting(arguments, message, mmloss, capsys):
    with pytest.raises(SystemExit):
        mmloss('plot', *arguments.split(maxsplit=2))
    assert message in capsys.readouterr().err
