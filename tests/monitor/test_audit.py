"""The findings on synthetic predictions, the command, its HTML report and its ignore regions."""

import json
import os
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmengine.registry import DATASETS, init_default_scope
from mmengine.structures import InstanceData, PixelData
from mmseg.structures import SegDataSample

from mmloss_ext.audit import report
from mmloss_ext.audit.boxes import find_box_errors
from mmloss_ext.audit.findings import KINDS, Finding
from mmloss_ext.audit.ranking import Ranking
from mmloss_ext.audit.regions import find_region_errors
from mmloss_ext.check import check_config
from mmloss_ext.det.ignore_regions import LoadIgnoreRegions
from mmloss_ext.runs.launch import load_config
from tests.monitor.test_commands import DET_CONFIG, SEG_CONFIG, run_training

pytestmark = pytest.mark.usefixtures('torch_backend')
FIRST_BOX, SECOND_BOX, THIRD_BOX = [10.0, 10, 30, 30], [50.0, 50, 70, 70], [0.0, 60, 20, 80]


def list_confident(findings):
    return [(x.kind, x.label, x.suggestion, list(x.box)) for x in findings if x.score > 0.5]


def make_det_sample(labeled, predicted=((FIRST_BOX, 0), (SECOND_BOX, 1))):
    def make_instances(pairs):
        return InstanceData(
            bboxes=torch.tensor([x for x, _ in pairs]).view(-1, 4),
            labels=torch.tensor([x for _, x in pairs]).long(),
            scores=torch.full([len(pairs)], 0.95),
        )

    return DetDataSample(
        gt_instances=make_instances(labeled), pred_instances=make_instances(predicted)
    )


@pytest.mark.parametrize(
    ('labels', 'expected'),
    [
        ([(FIRST_BOX, 0)], []),
        ([], [('missing', None, 0, FIRST_BOX)]),
        ([(FIRST_BOX, 0), (THIRD_BOX, 2)], [('spurious', 2, None, THIRD_BOX)]),
        ([(FIRST_BOX, 2)], [('wrong class', 2, 0, FIRST_BOX)]),
        ([([14.0, 14, 34, 34], 0)], [('misplaced', 0, 0, [14, 14, 34, 34])]),
    ],
)
def test_finds_each_kind_of_box_error(labels, expected):
    assert list_confident(find_box_errors(make_det_sample([*labels, (SECOND_BOX, 1)]))) == expected


def test_handles_empty_images_and_ignored_boxes():
    assert list_confident(find_box_errors(make_det_sample([], []))) == []
    assert list_confident(find_box_errors(make_det_sample([(FIRST_BOX, 0)], []))) == [
        ('spurious', 0, None, FIRST_BOX)
    ]
    sample = make_det_sample([])
    sample.ignored_instances = make_det_sample([([0.0, 0, 40, 40], 0)]).gt_instances
    assert list_confident(find_box_errors(sample)) == [('missing', None, 1, SECOND_BOX)]


@pytest.mark.parametrize('scores', [(0.9, 0.7), (0.7, 0.9)])
def test_reports_only_most_confident_duplicate(scores):
    boxes = [FIRST_BOX, [11.0, 10, 31, 30]]
    sample = make_det_sample([], [(box, 0) for box in boxes])
    sample.pred_instances.scores = torch.tensor(scores)
    assert list_confident(find_box_errors(sample)) == [
        ('missing', None, 0, boxes[scores.index(0.9)])
    ]


@pytest.mark.parametrize(('label', 'box'), [(0, [15.0, 15, 35, 35]), (1, [12.0, 10, 32, 30])])
def test_prediction_supports_only_its_best_matching_label(label, box):
    """Without the exact label beside it, `box` would be misplaced or of the wrong class."""
    sample = make_det_sample([(FIRST_BOX, 0), (box, label)], [(FIRST_BOX, 0)])
    assert list_confident(find_box_errors(sample)) == [('spurious', label, None, box)]


def make_label_map(*regions):
    labels = torch.zeros(1, 80, 80, dtype=torch.long)
    for corners, label in regions:
        left, top, right, bottom = map(int, corners)
        labels[0, top:bottom, left:right] = label
    return labels


def make_seg_sample(logits, labels):
    return SegDataSample(seg_logits=PixelData(data=logits), gt_sem_seg=PixelData(data=labels))


@pytest.mark.parametrize(
    ('labels', 'expected'),
    [
        ([(FIRST_BOX, 1)], []),
        ([(FIRST_BOX, 255)], []),
        ([], [('missing', 0, 1, FIRST_BOX)]),
        ([(FIRST_BOX, 1), (SECOND_BOX, 2)], [('spurious', 2, 0, SECOND_BOX)]),
        ([(FIRST_BOX, 2)], [('wrong class', 2, 1, FIRST_BOX)]),
        (
            [([15, 10, 35, 30], 1)],
            [('misplaced', 0, 1, [10, 10, 15, 30]), ('misplaced', 1, 0, [30, 10, 35, 30])],
        ),
    ],
)
def test_finds_each_kind_of_region_error(labels, expected):
    logits = 12.0 * F.one_hot(make_label_map((FIRST_BOX, 1))[0], 3).permute(2, 0, 1)
    assert (
        list_confident(find_region_errors(make_seg_sample(logits, make_label_map(*labels)), 255))
        == expected
    )


@pytest.mark.parametrize(('width', 'height', 'interior_area'), [(8, 8, 36), (2, 32, 0)])
def test_border_pixels_have_lower_weight(width, height, interior_area):
    """The region covers 1% of the image at log-odds of 6, so its evidence is its mean weight."""
    prediction = make_label_map(([10, 10, 10 + width, 10 + height], 1))
    logits = 6.0 * F.one_hot(prediction[0], 2).permute(2, 0, 1)
    [finding] = find_region_errors(make_seg_sample(logits, make_label_map()), 255)
    evidence = (interior_area + 0.1 * (64 - interior_area)) / 64
    assert finding.score == pytest.approx(evidence / (1 + evidence), rel=1e-4)


def test_finds_errors_in_binary_and_multi_label_masks():
    gt = make_label_map((FIRST_BOX, 1))
    binary = make_seg_sample(gt.float(), make_label_map())  # mmseg has applied the sigmoid
    assert list_confident(find_region_errors(binary, 255)) == [('missing', 0, 1, FIRST_BOX)]
    overlapping = make_seg_sample(24.0 * gt.repeat(2, 1, 1) - 12, torch.cat([gt, make_label_map()]))
    assert list_confident(find_region_errors(overlapping, 255)) == [('missing', None, 1, FIRST_BOX)]


def test_ranks_rare_findings_above_common_ones():
    common, rare = (
        Finding('missing', None, 0, 0.9, FIRST_BOX),
        Finding('missing', None, 1, 0.6, SECOND_BOX),
    )
    with closing(Ranking(['common', 'rare'])) as ranking:
        for k in range(30):
            ranking.add_image(k, f'{k}.png', {7: [common, rare], 9: [common] * 3}.get(k, [common]))
        (first, entry), (second, _), *others = ranking
    assert (first, second) == (7, 9) and {x['score'] for _, x in others} == {0}
    assert [(x['suggestion'], x['score']) for x in entry['findings']] == [
        ('rare', 0.6),
        ('common', 0.9),
    ]


@pytest.mark.parametrize(('config', 'data'), [(SEG_CONFIG, 'streets'), (DET_CONFIG, 'shapes')])
def test_audit_command_writes_report_and_preserves_data(config, data, mmloss, request, tmp_path):
    data = request.getfixturevalue(data)
    run_training(mmloss, config, data, tmp_path)
    before = {path: path.stat().st_mtime_ns for path in data.rglob('*')}
    command = 'audit', config, tmp_path / 'iter_3.pth', '--out-dir', tmp_path, '--limit', 5
    options = '--top', 2, '--cfg-options', f'data_root={data}'
    mmloss(*command, *options)
    audit = json.loads((tmp_path / 'audit.json').read_bytes())
    scores = [image['score'] for image in audit['images']]
    assert audit['format_version'] == 1 and len(scores) == 5 and scores == sorted(scores)[::-1]
    first = audit['images'][0]
    assert os.path.exists(first['path']) and 0 < first['score'] < 1
    assert {'kind', 'label', 'suggestion', 'box'} < first['findings'][0].keys()
    assert (tmp_path / 'audit.html').read_text().count('src="data:image/jpeg') == 2

    if config == SEG_CONFIG:
        with pytest.raises(SystemExit, match='--ignore-missing requires a detector'):
            mmloss(*command, '--ignore-missing', 0.5, *options)
    else:
        mmloss(*command, '--split', 'val', '--ignore-missing', 0.05, *options)
        assert json.loads((tmp_path / 'earlier/1/audit.json').read_bytes()) == audit
        LoadIgnoreRegions(tmp_path / 'ignore_regions.json')
    assert before == {path: path.stat().st_mtime_ns for path in data.rglob('*')}


def test_training_reads_ignore_regions(shapes, tmp_path):
    cfg = load_config(DET_CONFIG, {'data_root': shapes})
    file = tmp_path / 'regions.json'
    init_default_scope('mmdet')
    path = DATASETS.build(cfg.train_dataloader.dataset).get_data_info(1)['img_path']
    with closing(Ranking(['a'])) as ranking:
        missing = [Finding('missing', None, 0, *x) for x in ((0.9, FIRST_BOX), (0.4, SECOND_BOX))]
        ranking.add_image(1, path, [*missing, Finding('spurious', 0, None, 0.9, THIRD_BOX)])
        report.write_ignore_regions(file, ranking, 0.5, str(shapes))
    steps = 'LoadImageFromFile', 'LoadIgnoreRegions', 'LoadAnnotations', 'PackDetInputs'
    cfg.train_dataloader.dataset.pipeline = pipeline = [dict(type=name) for name in steps]
    cfg.train_dataloader.dataset.pipeline[1]['file'] = pipeline[1]['file'] = str(file)
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    ignored = [dataset[k]['data_samples'].ignored_instances.bboxes.tensor.tolist() for k in (0, 1)]
    assert ignored == [[], [FIRST_BOX]]
    assert 'ignore_iof_thr=0.5' in str(check_config(cfg))
    cfg.model.train_cfg.rcnn.assigner.ignore_iof_thr = 0.5
    cfg.model.train_cfg.rpn.assigner.ignore_iof_thr = 0.5
    assert not check_config(cfg)
    file.write_text('{"format_version": 2, "images": []}')
    with pytest.raises(ValueError, match='from a later release'):
        LoadIgnoreRegions(file)


@pytest.mark.skipif(not shutil.which('chromedriver'), reason='needs Chromium and its driver')
def test_page_filters_findings_in_browser(tmp_path):
    from selenium import webdriver
    from selenium.webdriver.support.select import Select

    names = ['car', '<b>bus</b> "&" tram']
    with closing(Ranking(names)) as ranking:
        for k, kind in enumerate(KINDS):
            ranking.add_image(
                k, f'<i>{k}</i>.png', [Finding(kind, k % 2, None, 0.9 - k / 10, FIRST_BOX)]
            )
        entries = ((entry, np.zeros((8, 9, 3), np.uint8)) for _, entry in ranking)
        report.write_page(
            tmp_path / 'a.html',
            entries,
            title='t',
            class_names=names,
            shown_count=4,
            image_count=4,
            max_rows=8,
        )
    options = webdriver.ChromeOptions()
    disabled_features = 'background-networking', 'component-update', 'sync', 'gpu', 'quic'
    flags = ['headless', 'no-first-run', *(f'disable-{x}' for x in disabled_features)]
    if os.geteuid() == 0:
        flags.append('no-sandbox')
    for flag in flags:
        options.add_argument(f'--{flag}')
    service = webdriver.ChromeService(shutil.which('chromedriver'))
    with webdriver.Chrome(options, service) as browser:

        def filter_images(**choices):
            for name, index in choices.items():
                Select(browser.find_element('id', name)).select_by_index(index)
            titles = browser.find_elements('tag name', 'h2')
            return [title.text.split()[1] for title in titles if title.is_displayed()]

        browser.get((tmp_path / 'a.html').as_uri())
        assert sorted(filter_images()) == [f'<i>{k}</i>.png' for k in range(4)]
        assert browser.find_element('tag name', 'img').get_property('naturalWidth') == 9
        assert sorted(filter_images(**{'class': 2})) == ['<i>1</i>.png', '<i>3</i>.png']
        assert filter_images(kind=4) == ['<i>3</i>.png']
        assert filter_images(kind=1) == [] and browser.find_element('id', 'count').text == '0 shown'
        assert not browser.find_elements('css selector', 'b, i')
