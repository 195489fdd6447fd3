"""Validation of an accelerated segmentor: the same predictions, logits and metrics as stock."""

import copy
import pickle
from importlib.util import find_spec

import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.evaluator import DumpResults, Evaluator
from mmengine.runner import Runner
from mmengine.structures import PixelData
from mmseg.evaluation import IoUMetric
from mmseg.models import EncoderDecoder, FCNHead, SegTTAModel
from mmseg.structures import SegDataSample
from torch import nn
from torch.testing import assert_close

from mmloss_ext import accelerate
from mmloss_ext.acceleration import accelerate_evaluation
from mmloss_ext.benchmark import seg_validation
from mmloss_ext.benchmark.launch_counter import count_work
from mmloss_ext.benchmark.seg_inputs import Shape
from mmloss_ext.hooks import FusedLossHook
from mmloss_ext.seg.lazy_pixel_data import LazyPixelData
from tests.seg.helpers import PRINT_LOG, build_module
from tests.seg.test_heads import LargestTensor

pytestmark = pytest.mark.usefixtures('torch_backend')

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'
CLASS_COUNT, SIZE = 5, (32, 104)
HEAD = dict(type='FCNHead', in_channels=8, channels=8, num_classes=CLASS_COUNT)
OCR_HEAD = dict(HEAD, type='OCRHead', ocr_channels=4)
ENC_HEAD = dict(HEAD, type='EncHead', in_channels=[8], in_index=[0], num_codes=2)
POINT_HEAD = dict(HEAD, type='PointHead', in_channels=[8], in_index=[0])
POINT_TEST_CFG = dict(mode='whole', subdivision_steps=1, subdivision_num_points=9, scale_factor=2)


class Backbone(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 8, 4, stride=4)

    def forward(self, images):
        return [super().forward(images)]


class NegatingHead(FCNHead):
    def predict_by_feat(self, seg_logits, batch_img_metas):
        return -super().predict_by_feat(seg_logits, batch_img_metas)


class NegatingSegmentor(EncoderDecoder):
    def postprocess_result(self, seg_logits, data_samples=None):
        return super().postprocess_result(-seg_logits, data_samples)


class InvertingSegmentor(EncoderDecoder):
    def predict(self, inputs, data_samples=None):
        return super().predict(-inputs, data_samples)


class ShiftedMetric(IoUMetric):
    @staticmethod
    def intersect_and_union(pred_label, *arguments):
        return IoUMetric.intersect_and_union(pred_label + 1, *arguments)


@pytest.fixture(autouse=True)
def log_lines(monkeypatch):
    lines = []
    monkeypatch.setattr(PRINT_LOG, lambda line, logger: lines.append(line))
    return lines


def build_segmentor(head=HEAD, test_cfg=None, **options):
    torch.manual_seed(0)
    if isinstance(head, list):
        options |= dict(type='CascadeEncoderDecoder', num_stages=len(head))
    config = dict(type='EncoderDecoder', backbone=dict(type=Backbone), decode_head=head) | options
    segmentor = build_module(**config, test_cfg=ConfigDict(test_cfg or dict(mode='whole')))
    for name, parameter in segmentor.named_parameters():
        if name.endswith('conv_seg.bias'):  # otherwise one class wins everywhere
            nn.init.zeros_(parameter)
    return segmentor.to(DEVICE).eval()


def create_batch(**meta):
    generator = torch.Generator().manual_seed(1)
    meta = dict(img_shape=SIZE, ori_shape=(45, 90), img_path='image.jpg') | meta
    labels = torch.randint(CLASS_COUNT + 2, (2, 1, *meta['ori_shape']), generator=generator)
    labels = labels.masked_fill(labels == CLASS_COUNT, 255).to(DEVICE)
    samples = [SegDataSample(gt_sem_seg=PixelData(data=x), metainfo=meta) for x in labels]
    return 10 * torch.randn(2, 3, *SIZE, generator=generator).to(DEVICE), samples


@torch.no_grad()
def predict_batch(segmentor, **meta):
    return segmentor(*create_batch(**meta), mode='predict')


def is_lazy(sample):
    return type(sample.seg_logits) is LazyPixelData


def assert_same_samples(actual, expected):
    for sample, reference in zip(actual, expected, strict=True):
        assert sorted(sample.keys()) == sorted(reference.keys())
        assert_close(sample.pred_sem_seg.data, reference.pred_sem_seg.data, rtol=0, atol=0)
        assert_close(sample.seg_logits.data, reference.seg_logits.data, rtol=0, atol=0)


@pytest.mark.parametrize(
    ('options', 'meta'),
    [
        ({}, dict(ori_shape=SIZE)),
        ({}, dict(flip=True, flip_direction='horizontal', padding_size=(1, 5, 2, 3))),
        ({}, dict(flip=True, flip_direction='vertical', img_padding_size=(0, 4, 0, 6))),
        ({}, dict(img_shape=(30, 100), pad_shape=(*SIZE, 3), img_padding_size=(0, 4, 0, 2))),
        ({}, dict(img_shape=torch.Size([30, 100]), pad_shape=SIZE)),
        (dict(head=dict(HEAD, align_corners=True)), {}),
        (dict(head=dict(HEAD, type='DAHead', pam_channels=4)), {}),
        (dict(head=ENC_HEAD), {}),
        (dict(head=dict(ENC_HEAD, use_se_loss=False)), {}),
        (dict(head=[HEAD, OCR_HEAD, OCR_HEAD]), {}),
        (dict(type=InvertingSegmentor), {}),
    ],
)
def test_fused_prediction_equals_stock(options, meta, log_lines):
    stock = build_segmentor(**options)
    samples = predict_batch(accelerate(copy.deepcopy(stock)), **meta)
    assert all(map(is_lazy, samples)) and 'predicts with a fused' in log_lines[-1]
    assert len(samples[0].pred_sem_seg.data.unique()) > 1
    assert_same_samples(samples, predict_batch(stock, **meta))


@pytest.mark.parametrize(
    ('options', 'reason'),
    [
        (dict(test_cfg=dict(mode='slide', crop_size=(32, 64), stride=(32, 40))), 'test_cfg.mode'),
        (dict(head=dict(HEAD, num_classes=2, out_channels=1)), 'one output channel'),
        (dict(head=dict(HEAD, type=NegatingHead)), 'its head overrides predict'),
        (dict(head=[HEAD, POINT_HEAD], test_cfg=POINT_TEST_CFG), 'its head overrides predict'),
        (dict(type=NegatingSegmentor), 'it overrides postprocess_result'),
    ],
)
def test_unsupported_segmentor_keeps_its_prediction(options, reason, log_lines):
    stock = build_segmentor(**options)
    samples = predict_batch(accelerate(copy.deepcopy(stock)))
    assert reason in log_lines[-1] and not is_lazy(samples[0])
    assert_same_samples(samples, predict_batch(stock))


def test_later_changes_are_respected():
    stock, fused = build_segmentor(), accelerate(build_segmentor())
    for segmentor in stock, fused:
        segmentor.test_cfg.update(mode='slide', crop_size=(32, 64), stride=(32, 40))
    assert_same_samples(predict_batch(fused), predict_batch(stock))


def test_invalid_metadata_raises_as_in_stock():
    with pytest.raises(AssertionError):
        predict_batch(accelerate(build_segmentor()), flip=True, flip_direction='diagonal')


def test_other_modes_equal_stock():
    stock = build_segmentor()
    fused = pickle.loads(pickle.dumps(accelerate(build_segmentor())))
    images, _ = create_batch()
    assert_close(fused(images, mode='tensor'), stock(images, mode='tensor'))
    assert fused.predict(images)[0].seg_logits.data.requires_grad
    with torch.no_grad():
        assert is_lazy(fused.predict(images)[0])
        assert_same_samples(fused.predict(images), stock.predict(images))
        compiled = torch.compile(fused.predict, backend='eager')
        assert_same_samples(compiled(*create_batch()), predict_batch(stock))


class Predictor(nn.Module):
    def __init__(self, segmentor):
        super().__init__()
        self.segmentor = segmentor.requires_grad_(False)

    def forward(self, images):
        return self.segmentor.predict(images)[0].pred_sem_seg.data


def test_exported_prediction_equals_stock():
    images, _ = create_batch()
    fused = Predictor(accelerate(build_segmentor()))
    if hasattr(torch.jit, 'trace'):
        exported = torch.jit.trace(fused, -images)
    else:
        exported = torch.export.export(fused, (-images,)).module()
    assert torch.equal(exported(images), Predictor(build_segmentor())(images))


def test_logits_are_those_of_the_autocast_region():
    with torch.autocast(DEVICE):
        expected = predict_batch(build_segmentor())
        samples = predict_batch(accelerate(build_segmentor()))
    assert is_lazy(samples[0])
    assert_same_samples(samples, expected)


@torch.no_grad()
def test_augmented_prediction_equals_stock():
    def predict_augmented(segmentor):
        batches = create_batch(), create_batch(flip=True, flip_direction='horizontal')
        inputs, samples = map(list, zip(*batches, strict=True))
        return SegTTAModel(segmentor).test_step(dict(inputs=inputs, data_samples=samples))

    expected = predict_augmented(build_segmentor())
    assert_same_samples(predict_augmented(accelerate(build_segmentor())), expected)


def read_dumped_logits(sample):
    metric = DumpResults('results.pkl')
    metric.process({}, [sample.to_dict()])
    return metric.results[0]['seg_logits']['data']


READERS = {
    'cpu': lambda x: x.cpu().seg_logits.data,
    'numpy': lambda x: torch.from_numpy(x.numpy().seg_logits.data),
    'slice': lambda x: x.seg_logits[:, :].data,
    'pop': lambda x: x.seg_logits.pop('data'),
    'copy': lambda x: copy.copy(x.seg_logits).data,
    'deepcopy': lambda x: copy.deepcopy(x).seg_logits.data,
    'to_dict': lambda x: x.to_dict()['seg_logits']['data'],
    'dict get': lambda x: x.to_dict()['seg_logits'].get('data'),
    'dict unpacking': lambda x: PixelData(**x.to_dict()['seg_logits']).data,
    'dict constructor': lambda x: dict(x.to_dict()['seg_logits'])['data'],
    'dict union': lambda x: ({} | x.to_dict()['seg_logits'])['data'],
    'dict copy': lambda x: x.to_dict()['seg_logits'].copy()['data'],
    'dict deepcopy': lambda x: copy.deepcopy(x.to_dict())['seg_logits']['data'],
    'DumpResults': read_dumped_logits,
}


@pytest.mark.parametrize('reader', READERS)
def test_logits_are_computed_on_demand(reader):
    logits = READERS[reader](predict_batch(accelerate(build_segmentor()))[1])
    assert type(logits) is torch.Tensor
    assert torch.equal(logits.cpu(), predict_batch(build_segmentor())[1].seg_logits.data.cpu())


def test_pickled_sample_needs_only_the_frameworks():
    sample, other = predict_batch(accelerate(build_segmentor()))
    pickled = pickle.dumps((sample, other.to_dict()))
    assert b'mmloss_ext' not in pickled
    restored, fields = pickle.loads(pickled)
    assert torch.equal(restored.seg_logits.data, sample.seg_logits.data)
    assert fields['seg_logits']['data'].shape == (CLASS_COUNT, 45, 90)


@pytest.mark.parametrize(
    ('cls', 'options', 'head'),
    [
        (IoUMetric, dict(iou_metrics=['mIoU', 'mDice', 'mFscore']), HEAD),
        (IoUMetric, dict(ignore_index=0), HEAD),
        (IoUMetric, dict(format_only=True), HEAD),
        (IoUMetric, {}, dict(HEAD, num_classes=2, out_channels=1)),
        (ShiftedMetric, {}, HEAD),
    ],
)
def test_metrics_equal_stock(cls, options, head, tmp_path, log_lines):
    outcomes = []
    for name in 'stock', 'fused':
        segmentor = build_segmentor(head)
        evaluator = Evaluator(cls(output_dir=str(tmp_path / name), **options))
        evaluator.dataset_meta = {'classes': list('abcde')[: head['num_classes']]}
        if name == 'fused':
            accelerate_evaluation(segmentor, evaluator)
        evaluator.process(predict_batch(segmentor))
        areas = [[x.tolist() for x in result] for result in evaluator.metrics[0].results]
        outcomes.append(
            (areas, evaluator.evaluate(2), (tmp_path / name / 'image.png').read_bytes())
        )
    assert outcomes[0] == outcomes[1]
    assert ('overrides intersect_and_union' in log_lines[-1]) == (cls is ShiftedMetric)


class Dataset(list):
    metainfo = {'classes': list('abcde')}  # noqa: RUF012


def test_hook_accelerates_validation_and_testing(tmp_path, log_lines):
    images, samples = create_batch()
    outcomes = []
    for enabled in False, True:
        dataset = Dataset([dict(inputs=images, data_samples=copy.deepcopy(samples))])
        loader = torch.utils.data.DataLoader(dataset, collate_fn=lambda batch: batch[0])
        loops = dict(dataloader=loader, cfg={}, evaluator=dict(type=IoUMetric))
        runner = Runner(
            build_segmentor(),
            str(tmp_path),
            **{
                f'{loop}_{key}': copy.copy(x)
                for loop in ('val', 'test')
                for key, x in loops.items()
            },
            custom_hooks=[FusedLossHook(enabled)],
            log_level='ERROR',
        )
        outcomes.append([runner.val(), runner.val(), runner.test()])
        patched = runner.model, *runner.val_evaluator.metrics, *runner.test_evaluator.metrics
        assert [hasattr(x, 'is_fused') for x in patched] == [enabled] * 3
    assert outcomes[0] == outcomes[1] and len(log_lines) == 3


@pytest.mark.skipif(not find_spec('triton'), reason='needs Triton')
def test_image_takes_few_launches_and_no_sync():
    shape = Shape(1, 150, (8, 8), (40, 40))
    steps = seg_validation.build_steps(shape, (32, 32), torch.device('cpu'))
    fused, stock = count_work(steps['ours'], triton=True), count_work(steps['mmseg'])
    assert fused.launches <= 6 and fused.syncs == 0 < stock.syncs
    assert fused.bytes < stock.bytes / 20


def test_memory_does_not_grow_with_the_classes(monkeypatch):
    monkeypatch.setattr('mmloss_ext.kernels.eager.prediction._CHUNK_SIZE', 1)
    shape = Shape(1, 150, (4, 4), (40, 40))
    step = seg_validation.build_steps(shape, (32, 32), torch.device('cpu'))['ours']
    with LargestTensor() as largest:
        step()
    assert largest.size <= 4 * 40 * 40
