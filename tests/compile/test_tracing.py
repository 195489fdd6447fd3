"""Every loss and option in one graph, with the eager values, gradients and statistics."""

import copy
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from mmloss_ext import Schedule, formula, nn, set_step
from tests.backends.cases import CASES, IDS, create_case_inputs
from tests.compile.helpers import (
    DEVICE,
    assert_matches_eager,
    assert_steps_close,
    compile_fullgraph,
    create_inputs,
    requires_operators,
    resize_batch,
)
from tests.nn.references import PIXEL_FUNCTION_NAMES
from tests.nn.variants import VARIANTS, compute_value_and_gradient, create_loss

pytestmark = requires_operators

PIXEL_CLASSES = {function: name for name, function in PIXEL_FUNCTION_NAMES.items()}
STATEFUL = [
    ('OhemCELoss', dict(noisy_labels=True)),
    ('OhemCELoss', dict(noisy_labels=True, thresh=None)),
    ('OhemCELoss', dict(anneal_iters=20)),
    ('PixelGHMLoss', dict(momentum=0.5)),
    ('ClsGHMLoss', dict(momentum=0.5)),
    ('ClsOhemLoss', dict(noisy_labels=True)),
    ('BoxCoordLoss', dict(kind='ghm', momentum=0.5)),
    ('BoxIoULoss', dict(kind='wiou', momentum=0.3)),
    ('AMSoftmaxLoss', dict(sample_rate=0.5)),
]
# For each option that is used outside a formula: the other options, and two of its values.
VARIABLE_OPTIONS = [
    ('PixelCrossEntropyLoss', 'loss_weight', {}, (0, 2)),
    ('PixelCrossEntropyLoss', 'label_smoothing', {}, (0.1, 0.4)),
    ('PixelCrossEntropyLoss', 'label_smoothing', dict(use_sigmoid=True), (0.1, 0.4)),
    ('PixelCrossEntropyLoss', 'pos_weight', dict(use_sigmoid=True), (0.5, 3)),
    ('OhemCELoss', 'thresh', dict(min_kept=1), (0, 1)),
    ('OhemCELoss', 'min_kept', dict(thresh=None), (0.1, 0.7)),
    ('OhemCELoss', 'min_kept', dict(thresh=None), (3, 40)),
    ('OhemCELoss', 'progress', dict(thresh=None), (0.1, 1.0)),
    ('EdgeOhemCELoss', 'edge_weight', {}, (0.5, 3)),
    ('PixelFocalLoss', 'alpha', {}, (0.2, 0.6)),
    ('PixelFocalLoss', 'gamma', dict(use_sigmoid=True), (0.5, 2)),
    ('PixelGHMLoss', 'momentum', {}, (0.2, 0.8)),
    ('SoftDiceLoss', 'smooth', dict(squared=True), (0.5, 9)),
    ('BoxIoULoss', 'momentum', dict(kind='wiou'), (0.2, 0.8)),
    ('BoxIoULoss', 'delta', dict(kind='wiou'), (1, 4)),
    ('ClsFocalLoss', 'alpha', {}, (0.2, 0.6)),
    ('ClsFocalLoss', 'alpha', dict(use_sigmoid=False), (0.2, 0.6)),
    ('ClsCrossEntropyLoss', 'label_smoothing', dict(class_weight=[1, 2, 3]), (0.1, 0.4)),
    ('ClsOhemLoss', 'num', {}, (2, 9)),
    ('ClsOhemLoss', 'neg_pos_ratio', dict(min_neg=0), (0.1, 0.4)),
    ('ClsOhemLoss', 'min_neg', dict(neg_pos_ratio=0), (1, 5)),
    ('AMSoftmaxLoss', 'scale', {}, (4, 16)),
    ('AMSoftmaxLoss', 'margin', {}, (0.1, 0.5)),
    ('BatchHardTripletLoss', 'margin', {}, (0.1, 2)),
]


def create_loss_and_copy(name, **options):
    loss = create_loss(name, **options).to(DEVICE)
    return loss, copy.deepcopy(loss)


def assert_options_match_eager(name, options):
    loss, eager = create_loss_and_copy(name, **options)
    inputs = create_inputs(name, options)
    assert_matches_eager(compile_fullgraph(loss), eager, inputs, options)


@pytest.mark.sweep
@pytest.mark.parametrize('name', VARIANTS)
def test_every_option_equals_eager(name, torch_backend):
    for options in VARIANTS[name]:
        assert_options_match_eager(name, options)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ('name', 'options'),
    [
        pytest.param(name, options, id=case_id)
        for (name, options), case_id in zip(CASES, IDS, strict=True)
        if options.get('inputs') in ('soft', 'binary', 'overlapping', 'weighted', 'full size')
    ],
)
def test_every_pixel_target_encoding_equals_eager(name, options):
    options = dict(options)
    inputs = [x.to(DEVICE) for x in create_case_inputs(name, options.pop('inputs'))]
    loss = create_loss(PIXEL_CLASSES[name], **options)
    assert_matches_eager(compile_fullgraph(loss), loss, inputs)


@pytest.mark.sweep
@pytest.mark.parametrize('name', VARIANTS)
def test_batch_size_changes_without_recompilation(name):
    counter, (loss, eager) = CompileCounterWithBackend('aot_eager'), create_loss_and_copy(name)
    compiled = compile_fullgraph(loss, counter, dynamic=True)
    for size in 17, 19, 22:
        inputs = resize_batch(create_inputs(name), size)
        assert_matches_eager(compiled, eager, inputs)
    assert counter.frame_count == 1


@pytest.mark.sweep
@pytest.mark.parametrize(('name', 'option', 'options', 'values'), VARIABLE_OPTIONS)
@pytest.mark.parametrize('is_scheduled', [True, False], ids=['scheduled', 'assigned'])
def test_option_changes_without_recompilation(
    name, option, options, values, is_scheduled, torch_backend
):
    loss, eager = create_loss_and_copy(name, **options, **{option: Schedule(*values, end=2)})
    counter, inputs, results = CompileCounterWithBackend('aot_eager'), create_inputs(name), []
    compiled = compile_fullgraph(loss, counter)
    for step_index in range(3):
        set_step(step_index)
        if not is_scheduled:
            setattr(loss, option, getattr(eager, option))
        results.append(compute_value_and_gradient(compiled, *inputs))
        assert_steps_close(
            results[-1], compute_value_and_gradient(eager, *inputs), f'step {step_index}'
        )
    assert_steps_close(loss.state_dict(), eager.state_dict())
    assert counter.frame_count == 1 + (not is_scheduled and values[0] == 0)  # 0 disables terms


@pytest.mark.sweep
@pytest.mark.parametrize(('name', 'options'), STATEFUL)
def test_state_follows_eager_training_and_evaluation(name, options):
    def run_steps(wrap):
        loss, results = create_loss(name, **options).to(DEVICE), []
        pred, target = create_inputs(name)
        call_twice = wrap(lambda x, y: loss(x, y) + loss(0.5 * x, y))
        for step_index in range(4):
            set_step(step_index, 20)
            loss.train(step_index < 3)
            results.append(
                compute_value_and_gradient(call_twice, pred * (1 + step_index / 4), target)
            )
        return results, loss.state_dict()

    assert_steps_close(run_steps(compile_fullgraph), run_steps(lambda x: x))


def test_backward_uses_the_scheduled_value_of_its_forward_pass():
    loss = nn.PixelFocalLoss(gamma=Schedule(0.5, 3, end=1), loss_weight=Schedule(1, 5, end=1))
    logits, labels = create_inputs('PixelFocalLoss')
    set_step(0)
    expected = compute_value_and_gradient(loss, logits, labels)[1]
    value = compile_fullgraph(loss)(logits.requires_grad_(), labels)
    set_step(1)
    assert_steps_close(torch.autograd.grad(value, logits)[0], expected)


def test_schedules_options_divisors_and_sizes_change_on_one_graph():
    counter = CompileCounterWithBackend('aot_eager')
    loss, eager = create_loss_and_copy('BoxIoULoss', kind='wiou', loss_weight=Schedule(0, 1, end=9))
    compiled = compile_fullgraph(loss, counter, dynamic=True)
    for size in range(5, 16):
        set_step(size)
        loss.delta = eager.delta = size / 4
        weight = torch.arange(size, device=DEVICE) % 3
        arguments = *resize_batch(create_inputs('BoxIoULoss'), size), weight, size + 20
        assert_matches_eager(compiled, eager, arguments)
    assert_steps_close(loss.state_dict(), eager.state_dict())
    assert counter.frame_count == 1


def test_equal_losses_share_a_graph_and_a_changed_copy_does_not():
    counter, loss = CompileCounterWithBackend('aot_eager'), nn.SoftDiceLoss(kind='jaccard')
    inputs = create_inputs('SoftDiceLoss')
    call = compile_fullgraph(lambda module, *arguments: module(*arguments), counter)
    copies = loss, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))
    for module in copies:
        assert_steps_close(call(module, *inputs), loss(*inputs))
    assert counter.frame_count == 1
    copies[1].kind = 'dice'
    assert_steps_close(call(copies[1], *inputs), nn.SoftDiceLoss()(*inputs))


def test_loss_pickled_by_an_earlier_release_compiles():
    loss, eager = create_loss_and_copy('BoxCoordLoss', kind='ghm', momentum=0.5)
    added = '_attribute_names', '_constant_options', '_input_options'
    state = {name: x for name, x in loss.__getstate__().items() if name not in added}
    restored = object.__new__(nn.BoxCoordLoss)
    restored.__setstate__(state | {'handle': torch.tensor(1)})
    inputs = create_inputs('BoxCoordLoss')
    assert_matches_eager(compile_fullgraph(restored), eager, inputs)
    assert_steps_close(restored.state_dict(), eager.state_dict())


def test_learned_options_targets_and_weights_get_gradients():
    alpha = torch.nn.Parameter(torch.tensor([0.2, 0.5, 0.9], device=DEVICE))
    loss = nn.ClsFocalLoss(alpha=alpha)
    pred = create_inputs('ClsFocalLoss')[0]
    leaves = [x.clone().requires_grad_() for x in (pred, pred.sigmoid(), pred[:, 0].abs())]
    actual, expected = (
        torch.autograd.grad(function(*leaves), [alpha, *leaves])
        for function in (compile_fullgraph(loss), loss)
    )
    assert_steps_close(actual, expected)


class PolyLoss(formula.PixelLoss):
    epsilon: float = 2.0

    def formula(self, nll):
        return nll + self.epsilon * (1 - formula.exp(-nll))


@pytest.mark.parametrize('backend', ['eager', 'aot_eager'])
def test_user_formula_equals_eager(backend):
    loss, inputs = PolyLoss(), create_inputs('OhemCELoss')
    loss.epsilon = 0.5
    assert_matches_eager(compile_fullgraph(loss, backend), loss, inputs)


@pytest.mark.sweep
@pytest.mark.parametrize('dtype', [torch.float64, torch.bfloat16])
@pytest.mark.parametrize('name', ['OhemCELoss', 'LovaszIoULoss', 'ClsGHMLoss', 'AMSoftmaxLoss'])
def test_other_dtypes_equal_eager(name, dtype):
    loss, (pred, target) = create_loss(name).to(DEVICE), create_inputs(name)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        results = [
            compute_value_and_gradient(x, pred.to(dtype), target)
            for x in (compile_fullgraph(loss), loss)
        ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize('name', ['OhemCELoss', 'ClsCrossEntropyLoss', 'SoftDiceLoss'])
def test_torch_backend_equals_eager(name, torch_backend):
    assert_options_match_eager(name, dict(class_weight=[0.5, 2.0, 1.3]))


def test_activation_checkpointing_equals_eager():
    loss, inputs = nn.OhemCELoss(), create_inputs('OhemCELoss')
    compiled = compile_fullgraph(lambda x, y: checkpoint(loss, x, y, use_reentrant=False))
    assert_matches_eager(compiled, loss, inputs)


def test_untraceable_loss_is_a_graph_break():
    observed = []
    monitored = nn.ClsOhemLoss()
    monitored.observer = observed.append
    set_step(1)
    for loss in monitored, nn.OhemCELoss(edge_radius=Schedule(0, 2, end=2)):
        inputs = create_inputs(type(loss).__name__)
        compiled = torch.compile(loss, backend='aot_eager')
        assert_matches_eager(compiled, loss, inputs)
    assert len(observed) == 2


def test_missing_step_is_reported():
    compiled = compile_fullgraph(nn.BoxIoULoss(loss_weight=Schedule(0, 1)))
    with pytest.raises(ValueError, match='set_step'):
        compiled(*create_inputs('BoxIoULoss'))
