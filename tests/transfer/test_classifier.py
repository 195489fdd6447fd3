"""The model and its metric, alone and in the real Runner."""

from pathlib import Path

import pytest
import torch
from mmdet.registry import METRICS, MODELS
from mmdet.structures import DetDataSample
from mmengine.evaluator import Evaluator
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmloss_ext.demo.voc import CLASS_FRACTIONS
from mmloss_ext.runs.launch import load_config
from mmloss_ext.transfer import classifier

CONFIGS = Path(__file__).parents[2] / 'configs' / 'transfer'
TINY_BACKBONE = dict(
    type='ResNet',
    depth=18,
    base_channels=8,
    num_stages=1,
    strides=(1,),
    dilations=(1,),
    out_indices=(0,),
    norm_eval=False,
    zero_init_residual=False,
    init_cfg=None,
)
BOX = (2, 2, 14, 14)


@pytest.fixture(autouse=True)
def _use_torch_backend(monkeypatch):
    monkeypatch.setenv('MMLOSS_BACKEND', 'torch')


def build_classifier(**options):
    torch.manual_seed(0)
    defaults = dict(
        backbone=TINY_BACKBONE, in_channels=8, num_classes=3, hidden_channels=16, patch_size=16
    )
    defaults.update(type='PatchClassifier', patches=dict(scales=[1, 2]))
    return MODELS.build(defaults | options)


def create_instances(rows):
    values = torch.tensor(rows, dtype=torch.float32).reshape(-1, 5)
    return InstanceData(bboxes=values[:, :4], labels=values[:, 4].long())


def create_sample(*rows, ignored=(), size=(32, 48), **meta):
    sample = DetDataSample(metainfo=dict(img_shape=size, **meta))
    sample.gt_instances, sample.ignored_instances = (
        create_instances(rows),
        create_instances(ignored),
    )
    generator = torch.Generator().manual_seed(len(rows))
    return torch.randint(256, (3, *size), generator=generator, dtype=torch.uint8), sample


def run_model(model, mode, *items):
    images, samples = map(list, zip(*items, strict=True))
    data = model.data_preprocessor(dict(inputs=images, data_samples=samples))
    with torch.set_grad_enabled(mode == 'loss'):
        return model(**data, mode=mode)


def evaluate_samples(samples, classes='abc'):
    evaluator = Evaluator(METRICS.build(dict(type='PatchAPMetric')))
    evaluator.dataset_meta = dict(classes=tuple(classes))
    evaluator.process(samples)
    return {k.removeprefix('transfer/'): v for k, v in evaluator.evaluate(len(samples)).items()}


@pytest.mark.parametrize('freeze', [True, False])
def test_frozen_backbone_keeps_weights_and_statistics(freeze):
    model = build_classifier(freeze_backbone=freeze).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.AdamW(model.parameters())
    run_model(model, 'loss', create_sample((*BOX, 0)))['loss_cls'].backward()
    optimizer.step()
    changed = {name for name, value in model.state_dict().items() if (value != before[name]).any()}
    adaptation = {'fc_a.weight', 'fc_a.bias', 'fc_b.weight', 'fc_b.bias'}
    assert changed == (adaptation if freeze else set(before))


def test_window_scores_are_independent_of_padding_and_chunking(monkeypatch):
    model = build_classifier(power=3).eval()
    image, sample = create_sample()
    mean, std = model.data_preprocessor.mean, model.data_preprocessor.std
    monkeypatch.setattr(classifier, '_PIXELS_PER_CHUNK', 5 * 16 * 16)
    sample, _ = run_model(model, 'predict', (image, sample), create_sample(size=(50, 60)))
    windows, scores = sample.pred_patches.bboxes.long().tolist(), sample.pred_patches.scores
    assert len(windows) == 2 + 15
    normalised = (image.flip(0) - mean) / std
    unresized = torch.stack([normalised[:, y0:y1, x0:x1] for x0, y0, x1, y1 in windows[2:]])
    assert_close(scores[2:].float(), model(unresized).softmax(1)[:, :3])
    assert_close(sample.pred_image_scores, (scores * scores * scores).sum(0) / 17)


@pytest.mark.parametrize('mode', ['random', 'mining', 'weights'])
def test_background_modes_match_reference(mode):
    options = dict(
        random=dict(background_fraction=0),
        mining=dict(loss_cls=dict(type='ClsOhemLoss', neg_pos_ratio=2, min_neg=0)),
        weights=dict(loss_cls=dict(type='ClsCrossEntropyLoss', class_weight=[1, 1, 1, 0.1])),
    )
    model = build_classifier(**dict(background_fraction=1) | options[mode])
    (sample,) = run_model(model, 'predict', create_sample((*BOX, 1)))
    scores, labels = sample.pred_patches.scores, sample.gt_patch_labels
    positives, negatives = -scores[labels == 1, 1].log(), -(1 - scores[labels == 3].sum(1)).log()
    assert 0 < 2 * len(positives) < len(negatives)
    expected = dict(
        random=positives.mean(),
        mining=torch.cat([positives, negatives.topk(2 * len(positives)).values]).mean(),
        weights=(positives.sum() + 0.1 * negatives.sum()) / (len(positives) + 0.1 * len(negatives)),
    )
    assert_close(
        run_model(model, 'loss', create_sample((*BOX, 1)))['loss_cls'], expected[mode].float()
    )


def create_coloured_sample(label, left):
    image, sample = create_sample((left, 2, left + 12, 14, label))
    image //= 8
    image[label, 2:14, left : left + 12] = 255
    return image, sample


def test_learns_colours_from_boxes():
    model = build_classifier(background_fraction=0.5)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(40):
        optimizer.zero_grad()
        run_model(model, 'loss', *(create_coloured_sample(label, 2) for label in range(3)))[
            'loss_cls'
        ].backward()
        optimizer.step()
    metrics = evaluate_samples(
        run_model(
            model.eval(), 'predict', *(create_coloured_sample(label, 26) for label in range(3))
        )
    )
    assert metrics['patch_mAP'] > 0.95 > 5 * metrics['patch_chance']


def test_resamples_background_fraction_each_step():
    model, counts = build_classifier(patches=dict(scales=[8])), []
    model.loss_cls.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[1])))
    for _ in range(10):
        run_model(model, 'loss', create_sample())
    assert len(set(counts)) > 1
    assert sum(counts) / (10 * len(model.rule.generate_windows(32, 48))) == pytest.approx(
        0.1, abs=0.02
    )


@pytest.mark.parametrize('fraction', [0, 1])
@pytest.mark.parametrize(
    'loss', ['ClsCrossEntropyLoss', 'ClsOhemLoss', 'ClsFocalLoss', 'CrossEntropyLoss']
)
def test_trains_and_predicts_on_degenerate_images(loss, fraction):
    model = build_classifier(loss_cls=dict(type=loss), background_fraction=fraction)
    for image, sample in [
        create_sample(),
        create_sample(size=(1, 3)),
        create_sample(
            (5, 5, 5, 5, 0), (9, 9, 2, 2, 1), (60, 60, 70, 70, 2), (torch.nan, 0, 9, 9, 0)
        ),
        create_sample(ignored=[(0, 0, 48, 32, 0)]),
    ]:
        model.zero_grad()
        losses = run_model(model, 'loss', (image, sample))
        losses['loss_cls'].backward()
        assert losses['object_patches'] == 0 and losses['loss_cls'].isfinite()
        assert fraction or losses['loss_cls'] == 0
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
        (sample,) = run_model(model, 'predict', (image, sample))
        assert sample.pred_image_scores.isfinite().tolist() == [True] * 3
        assert (sample.gt_image_labels != 1).all()


def test_prediction_uses_original_image_coordinates():
    plain, rescaled, out_of_bounds = run_model(
        build_classifier(),
        'predict',
        create_sample((0, 0, 14, 14, 1)),
        create_sample((0, 0, 7, 3.5, 1), scale_factor=(2, 4)),
        create_sample((-50, -50, 14, 14, 1)),
    )
    assert (plain.gt_patch_labels == 1).any()
    assert_close(rescaled.gt_patch_labels, plain.gt_patch_labels)
    assert_close(out_of_bounds.gt_patch_labels, plain.gt_patch_labels)
    assert_close(
        rescaled.pred_patches.bboxes * torch.tensor([2, 4, 2, 4]), plain.pred_patches.bboxes
    )


def test_metric_excludes_difficult_objects_and_absent_classes():
    items = (
        create_sample((*BOX, 0)),
        create_sample(),
        create_sample(),
        create_sample(ignored=[(*BOX, 0), (*BOX, 1)]),
    )
    samples = run_model(build_classifier(), 'predict', *items)
    for sample, score in zip(samples, [0.5, 0.6, 0.1, 0.9], strict=True):
        sample.pred_image_scores = torch.full((3,), score)
        sample.pred_patches.scores[:, 0] = sample.gt_patch_labels <= 0
    labels = torch.cat([sample.gt_patch_labels for sample in samples])
    expected = {'image_mAP': 0.5, 'image_AP/a': 0.5, 'image_chance': 1 / 3, 'patch_mAP': 1}
    expected |= {'patch_AP/a': 1, 'patch_chance': float((labels == 0).sum() / (labels >= 0).sum())}
    assert evaluate_samples(samples) == pytest.approx(expected)
    assert evaluate_samples(samples[1:]) == {}


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(patches=dict(scales=[0.5])), 'scales=0.5'),
        (dict(patches=dict(scales=2)), 'scales must be a non-empty list.*got 2'),
        (dict(patches=dict(overlap=0.3)), 'overlap=0.3'),
        (dict(patches=dict(box_share=60)), 'box_share=60'),
        (dict(background_fraction=10), 'background_fraction=10'),
        (dict(power=0), 'power=0'),
        (dict(in_channels=9), 'Set in_channels=8'),
        (dict(num_classes=2), 'label 2, but num_classes=2'),
    ],
)
def test_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        run_model(build_classifier(**options), 'loss', create_sample((*BOX, 2)))


def test_rejects_missing_boxes_wrong_class_count_and_nan_scores():
    model = build_classifier()
    image, sample = create_sample()
    del sample.gt_instances
    with pytest.raises(ValueError, match='Add LoadAnnotations'):
        run_model(model, 'loss', (image, sample))
    unlabelled = run_model(model, 'predict', (image, sample))
    with pytest.raises(ValueError, match='LoadAnnotations in the test pipeline'):
        evaluate_samples(unlabelled)
    with pytest.raises(ValueError, match='Set num_classes=2'):
        evaluate_samples(run_model(model, 'predict', create_sample()), 'ab')
    model.fc_b.bias.data.fill_(torch.nan)
    with pytest.raises(ValueError, match='contains NaN'):
        evaluate_samples(run_model(model, 'predict', create_sample()))


def load_tiny_config(path, data_root, work_dir, overrides):
    """Load a bundled config with a tiny backbone, on the demo's synthetic data."""
    overrides |= dict(data_root=str(data_root), work_dir=str(work_dir), log_level='WARNING')
    cfg = load_config(str(path), overrides)
    cfg.experiment_name = work_dir.name
    cfg.model.update(backbone=TINY_BACKBONE, in_channels=8, hidden_channels=32, patch_size=16)
    cfg.train_dataloader.dataset.ann_file = 'VOC2007/ImageSets/Main/trainval.txt'
    for loader in cfg.train_dataloader, cfg.test_dataloader:
        names = [*CLASS_FRACTIONS, *map(str, range(cfg.model.num_classes - len(CLASS_FRACTIONS)))]
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.metainfo = dict(classes=names)
        loader.dataset.indices = 2
    return cfg


@pytest.mark.parametrize('path', sorted(CONFIGS.glob('*.py')), ids=lambda path: path.stem)
def test_config_trains_and_scores(path, shapes, tmp_path):
    length = 'max_epochs' if 'voc' in path.stem else 'max_iters'
    runner = Runner.from_cfg(load_tiny_config(path, shapes, tmp_path, {f'train_cfg.{length}': 1}))
    runner.train()
    assert runner.model.fc_b.weight.isfinite().all()
    metrics = runner.test()
    assert 0 < metrics['transfer/patch_mAP'] <= 1 and 0 < metrics['transfer/image_mAP'] <= 1


@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
    overrides = {
        'model.patches.scales': [2, 3],
        'train_cfg.max_iters': 4,
        'train_dataloader.sampler.shuffle': False,
        'train_dataloader.dataset.pipeline.2.prob': 0.0,
        'default_hooks.checkpoint': dict(interval=2, max_keep_ckpts=-1),
    }
    path = CONFIGS / 'patches_r18_weights_bccd.py'
    uninterrupted = Runner.from_cfg(
        load_tiny_config(path, shapes, tmp_path / 'uninterrupted', overrides)
    )
    uninterrupted.train()
    overrides |= dict(resume=True, load_from=str(tmp_path / 'uninterrupted' / 'iter_2.pth'))
    resumed = Runner.from_cfg(load_tiny_config(path, shapes, tmp_path / 'resumed', overrides))
    assert_close(resumed.train().state_dict(), uninterrupted.model.state_dict())
