"""An accelerated detector against the stock one, which it claims to equal."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from mmdet.models import RetinaHead, losses
from mmdet.models.task_modules import MaxIoUAssigner
from mmengine.logging import MessageHub
from torch.testing import assert_close

from mmloss_ext import accelerate
from mmloss_ext.benchmark import det, det_heads
from mmloss_ext.benchmark.launch_counter import count_work
from mmloss_ext.check import synthetic
from mmloss_ext.check.config_tree import get_type_name, walk_config
from mmloss_ext.check.dry_run import isolate_message_hub
from mmloss_ext.check.head_builder import use_scope
from mmloss_ext.kernels import eager
from tests import zoo
from tests.det import helpers
from tests.det.test_loss_binding import run_recipe_step
from tests.seg.helpers import PRINT_LOG
from tests.test_budgets import CPU, needs_triton


@pytest.fixture
def fused_torch_backend(torch_backend, monkeypatch):
    """Replacements run only on a fused backend, whose kernels would take long to compile."""
    monkeypatch.setattr(eager, 'IS_FUSED', True)


def accelerate_loss(loss):
    head = torch.nn.ModuleDict({'loss_any': copy.deepcopy(loss)})
    return accelerate(head).loss_any


SATURATED_SCORES = torch.tensor([[10.0], [18.0], [-14.0], [-20.0], [-40.0], [-120.0]]).sigmoid()
SATURATED_LABELS = torch.tensor([1, 1, 0, 0, 0, 0])


@pytest.mark.parametrize(
    ('stock', 'pred', 'target'),
    [
        (
            losses.CrossEntropyLoss(use_sigmoid=True),
            torch.tensor([[1.0, -1, -2], [-1, -3, 2]]),
            torch.tensor([[1.0, 0, -1], [0, -100, 1]]),
        ),
        (
            losses.QualityFocalLoss(activated=True),
            SATURATED_SCORES,
            (SATURATED_LABELS, torch.full((6,), 0.8)),
        ),
        (losses.FocalLoss(activated=True), SATURATED_SCORES, SATURATED_LABELS),
        (losses.GaussianFocalLoss(), torch.tensor([[0.1, 0.6]]), torch.full((1, 2), 80)),
    ],
    ids=['negative targets', 'saturated quality', 'saturated focal', 'heat map without boxes'],
)
def test_replacement_equals_stock_on_unusual_input(stock, pred, target, monkeypatch):
    replaced = accelerate_loss(stock)
    expected = helpers.compute_loss_and_gradient(stock, pred, target, reduction_override='none')
    monkeypatch.setattr(type(stock), 'forward', None)
    actual = helpers.compute_loss_and_gradient(replaced, pred, target, reduction_override='none')
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_learnable_option_keeps_its_gradient(fused_torch_backend):
    stock = losses.FocalLoss()
    stock.gamma = torch.nn.Parameter(torch.tensor(1.5))
    accelerated = accelerate_loss(stock)
    logits = torch.randn(5, 3)
    for loss in stock, accelerated:
        loss(logits, torch.arange(5) % 4).backward()
    assert stock.gamma.grad != 0
    assert_close(accelerated.gamma.grad, stock.gamma.grad)


def test_replacement_follows_attributes_and_falls_back(fused_torch_backend):
    stock = losses.SmoothL1Loss()
    accelerated = pickle.loads(pickle.dumps(accelerate_loss(stock)))
    inputs = torch.randn(2, 9, 4)
    for name, value in ('beta', 0.1), ('loss_weight', 3), ('loss_weight', torch.tensor(2.0)):
        for loss in accelerated, stock:
            setattr(loss, name, value)
        assert_close(accelerated(*inputs), stock(*inputs))
    assert accelerated.is_fused


def test_patched_head_can_be_pickled():
    head = accelerate(build_retina_head())
    assert type(pickle.loads(pickle.dumps(type(head).__new__(type(head))))) is type(head)


def build_retina_head():
    return helpers.build_module(helpers.load_model_config(helpers.RETINANET)).bbox_head


def capture_log(model, monkeypatch):
    lines = []
    monkeypatch.setattr(PRINT_LOG, lambda line, logger: lines.append(line))
    accelerate(accelerate(model))
    return lines


def test_logs_each_skipped_component_once(fused_torch_backend, monkeypatch):
    class CustomL1Loss(losses.L1Loss): ...

    class ForeignLoss(torch.nn.Module): ...

    head = build_retina_head()
    head.loss_bbox, head.loss_extra = CustomL1Loss(), ForeignLoss()
    head.loss_mask = losses.CrossEntropyLoss(use_mask=True)
    head.assigner = MaxIoUAssigner(0.5, [0, 0.4])
    assert capture_log(head, monkeypatch) == [
        'head (RetinaHead) replaces PseudoSampler, FocalLoss, _get_targets_single, and skips '
        'MaxIoUAssigner (its neg_iou_thr is no float or tuple, so it finds no background), '
        'CustomL1Loss (it is no stock class), ForeignLoss (it is no stock class), '
        'CrossEntropyLoss (it has use_mask=True), '
        'get_targets (its assigner cannot assign a batch), '
        'loss_by_feat (its assigner cannot assign a batch)'
    ]


def test_logs_overridden_target_method_and_torch_backend(torch_backend, monkeypatch):
    class CustomHead(RetinaHead):
        def _get_targets_single(self): ...

    head = build_retina_head()
    head.__class__ = CustomHead
    assert capture_log(head, monkeypatch) == [
        'head (CustomHead) replaces MaxIoUAssigner, PseudoSampler, and skips '
        'FocalLoss (the torch backend would be slower), '
        'L1Loss (the torch backend would be slower), '
        '_get_targets_single (CustomHead overrides it; only its super() is fused), '
        'get_targets (it overrides _get_targets_single), '
        'loss_by_feat (it overrides _get_targets_single)'
    ]


def compute_step_results(model, run):
    model.zero_grad()
    torch.manual_seed(1)
    outputs = run()
    sums = {key: sum(x) if isinstance(x, list) else x for key, x in outputs.items()}
    gradients = {key: x.grad for key, x in model.named_parameters() if x.grad is not None}
    return {key: x.detach().float().sum() for key, x in sums.items()}, gradients


def assert_same_steps(stock, accelerated):
    (values, gradients), (actual_values, actual_gradients) = stock, accelerated
    assert_close(actual_values, values, rtol=1e-4, atol=1e-6)
    assert actual_gradients.keys() == gradients.keys()
    largest = max(x.abs().max() for x in gradients.values())
    for key, expected in gradients.items():
        error = (actual_gradients[key] - expected).abs().max()
        assert error <= 1e-4 * expected.abs().max() + 1e-5 * largest, key


FUSED_HEADS = [x.config for name, x in det_heads.DETECTORS.items() if name != 'DINO']


@pytest.mark.parametrize('name', [*FUSED_HEADS, 'detr_r50_8xb2-150e_coco'])
def test_padded_and_empty_images_equal_stock(name, fused_torch_backend):
    settings = helpers.load_model_config(name)
    if name.startswith('retinanet'):
        settings.train_cfg.update(allowed_border=16, pos_weight=2)
    stock = synthetic.revert_sync_batchnorm(helpers.build_module(settings))
    accelerated = accelerate(copy.deepcopy(stock))
    MessageHub.get_current_instance().update_info('epoch', 10)

    def run(model, objects):
        samples = list(map(helpers.make_data_sample, objects))
        for sample in samples:
            del sample.gt_instances.masks
        samples[0].set_metainfo(dict.fromkeys(['pad_shape', 'img_shape'], (96, 128)))
        outputs = model.loss(torch.randn(2, 3, helpers.IMAGE_SIZE, helpers.IMAGE_SIZE), samples)
        helpers.sum_losses(outputs).backward()
        return outputs

    boxes = helpers.GT_BOXES + helpers.make_random_boxes(3) / 97
    for objects in (boxes[:1], boxes), (boxes[:0], boxes[:0]):
        assert_same_steps(
            *(compute_step_results(x, partial(run, x, objects)) for x in (stock, accelerated))
        )
    odd = torch.cat([boxes, torch.tensor([[30.0, 30, 30, 30], [900, 900, 950, 950]])])
    helpers.assert_trains(accelerated, run(accelerated, (odd, boxes[:0])))


def list_configurations(model):
    """Return each head with its losses, and each assigner and sampler."""
    outputs = {
        (
            get_type_name(head),
            *(get_type_name(x) for key, x in walk_config('', head) if 'loss' in key),
        )
        for _, head in zoo.list_heads(model)
    }
    components = walk_config('', model.get('train_cfg'))
    return outputs | {
        get_type_name(x) for key, x in components if 'assigner' in key or 'sampler' in key
    }


@pytest.mark.sweep
@pytest.mark.parametrize('part', range(4))
def test_zoo_configurations_equal_stock(part, fused_torch_backend, monkeypatch):
    seen, selected, failures, count = set(), [], [], 0
    is_heavy = lambda x: x[0].startswith(('detectors', 'bytetrack')) or 'c4' in x[0]  # noqa: E731
    for name, cfg in sorted(zoo.load_zoo_configs('mmdet').items(), key=is_heavy):
        if 'backbone' in cfg.model and list_configurations(cfg.model) - seen:
            selected.append((name, cfg))
            seen |= list_configurations(cfg.model)
    monkeypatch.setattr(
        synthetic, '_BOXES', synthetic._BOXES + helpers.make_random_boxes(3) / 97
    )  # no ties
    with use_scope('mmdet') as registries, isolate_message_hub(), warnings.catch_warnings():
        warnings.simplefilter('ignore')
        for name, cfg in selected[part::4]:
            if (dry_run := run_recipe_step(copy.deepcopy(cfg), registries)[0]) is None:
                continue
            state, results, count = copy.deepcopy(dry_run.model.state_dict()), [], count + 1
            try:
                for transform in (lambda model: model), accelerate:
                    transform(dry_run.model).load_state_dict(state)
                    steps = (partial(dry_run.run_step, is_late) for is_late in dry_run.get_phases())
                    results.append([compute_step_results(dry_run.model, step) for step in steps])
                for stock, accelerated in zip(*results, strict=True):
                    assert_same_steps(stock, accelerated)
            except Exception as error:
                failures.append(f'{name}: {error!r:.400}')
    print(f'{count} of {len(selected[part::4])} configurations ran')
    assert not failures, '\n'.join(failures)
    assert count > 0.75 * len(selected) / 4


@pytest.mark.slow
@pytest.mark.parametrize('kind', det_heads.DETECTORS)
def test_compiled_kernels_equal_stock_at_full_size(kind):
    results = []
    for step in det_heads.build_head_steps(CPU, kind, 30).values():
        torch.manual_seed(0)
        total, gradients = step()
        results.append((total.sum(), [x / x.abs().max().clamp(min=1e-9) for x in gradients]))
    assert_close(*results, rtol=1e-4, atol=1e-5)


@needs_triton
@pytest.mark.parametrize('kind', det_heads.DETECTORS)
def test_launches_fewer_kernels_than_stock(kind, monkeypatch):
    small = det_heads.DETECTORS[kind]._replace(image_size=(192, 192))
    monkeypatch.setitem(det_heads.DETECTORS, kind, small)
    few, many = (det_heads.build_head_steps(CPU, kind, boxes) for boxes in (20, 60))
    accelerated, many_box_counts = (count_work(x['ours'], triton=True) for x in (few, many))
    stock = count_work(few['mmdet'])
    assert (
        accelerated.launches < stock.launches
        and many_box_counts.syncs <= accelerated.syncs + 2 < stock.syncs
    )


@needs_triton
def test_roi_sampler_launches_fewer_kernels_than_stock():
    steps = det.build_roi_head_steps(CPU, 200, 64)
    accelerated, stock = count_work(steps['ours'], triton=True), count_work(steps['OHEMSampler'])
    assert accelerated.launches < stock.launches and accelerated.syncs < stock.syncs
