"""The statistics, the result file, and the reports that are generated from them."""

import json
import math
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from mmloss_ext.compare.study import Run, Variant, load_study, save_study
from mmloss_ext.compare.summary import summarize_variants
from mmloss_ext.compare.tables import build_class_table, build_metric_table

VERSION_1_PATH = Path(__file__).with_name('results_v1.json')


def make_variant(name, scores, failed=()):
    runs = [
        Run(seed, {'mIoU': score}, 'IoU', {name: score, 'road': score}, [], [], {})
        for seed, score in scores.items()
    ]
    return Variant(name, 'config.py', {'model.name': name}, runs, list(failed))


@pytest.mark.parametrize('count', [2, 3, 7])
def test_differences_match_paired_t_test(count):
    rng = np.random.default_rng(count)
    for _ in range(10):
        base = rng.normal(50, 5, count)
        other = base + rng.normal(rng.normal(), 0.5, count)
        # The baseline's extra seed is unpaired, and the order of the runs has no effect.
        variants = [
            make_variant('a', dict(enumerate([*base, 99]))),
            make_variant('b', dict(reversed(list(enumerate(other))))),
        ]
        difference = summarize_variants(variants, lambda run: run.scores['mIoU'])[1].difference
        test = stats.ttest_rel(other, base)
        assert difference.interval == pytest.approx(tuple(test.confidence_interval()))
        direction = 'higher' if test.statistic > 0 else 'lower'
        assert difference.verdict == (direction if test.pvalue < 0.05 else 'within noise')


def test_table_reports_missing_and_failed_seeds():
    variants = [
        make_variant('base', {0: 10, 1: 20, 2: 30}),
        make_variant('better', {0: 11, 1: 22, 2: 31.5}),
        make_variant('single', {1: 25}, failed=[0]),
        make_variant('diverged', {0: None}),
        make_variant('unpaired', {5: 10}),
    ]
    margin = 4.302653 * 0.5 / math.sqrt(3)
    assert [row[1:6] for row in build_metric_table(variants, 'mIoU').rows] == [
        ['3', '20.00 ± 10.00', '', '', 'baseline'],
        ['3', '21.50 ± 10.26', '+1.50', f'+{1.5 - margin:.2f} to +{1.5 + margin:.2f}', 'higher'],
        ['1 (1 failed)', '25.00', '+5.00', '', 'one seed: noise unknown'],
        ['0 (1 failed)', 'n/a', '', '', 'no seed shared with the baseline'],
        ['1', '10.00', '', '', 'no seed shared with the baseline'],
    ]
    assert [
        'road',
        '20.00 ± 10.00',
        '21.50 ± 10.26 ▲',
        '25.00',
        'n/a',
        '10.00',
    ] in build_class_table(variants).rows


def test_stored_run_with_final_nan_loss_counts_as_failed():
    stored = make_variant('a', {0: 10, 1: 20, 2: 1})
    stored.runs[0].training = [{'loss': x, 'step_seconds': 1} for x in (None, 1.5)]
    stored.runs[2].training = [{'loss': x, 'step_seconds': 1} for x in (1.5, None)]
    assert build_metric_table([stored], 'mIoU').rows[0][1:3] == ['2 (1 failed)', '15.00 ± 7.07']


class PageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), set(), []
        self.feed(path.read_text('utf-8'))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ('src', 'href')]

    def handle_data(self, data):
        self.texts.add(data)


def test_page_escapes_names_and_is_self_contained(mmloss, tmp_path):
    name = '_<script>a|b</script>[/red]$x^$'
    save_study(
        tmp_path / 'results.json', [make_variant(name, {0: 1}), make_variant('é' + name, {0: 2})]
    )
    mmloss('compare', '--report', tmp_path)
    page = PageParser(tmp_path / 'report.html')
    assert {name, 'é' + name} <= page.texts and 'script' not in page.tags
    assert page.links and all(link.startswith('data:') for link in page.links)
    escaped = r'| \_\<script\>a\|b\</script\>\[/red\]\$x^\$ |'
    assert escaped in (tmp_path / 'table.md').read_text('utf-8')


def test_format_version_1_round_trips(mmloss, tmp_path):
    save_study(tmp_path / 'again.json', load_study(VERSION_1_PATH))
    assert json.loads((tmp_path / 'again.json').read_text()) == json.loads(
        VERSION_1_PATH.read_text()
    )
    mmloss('compare', '--report', shutil.copy(VERSION_1_PATH, tmp_path), '--metric', 'ap50')
    assert '| b | 1 (1 failed) | 0.750 | +0.250 |' in (tmp_path / 'table.md').read_text('utf-8')


@pytest.mark.parametrize('encoding', ['utf-8-sig', 'utf-16'])
def test_reads_bom_and_crlf_encodings(encoding, tmp_path):
    (tmp_path / 'saved.json').write_text(VERSION_1_PATH.read_text(), encoding, newline='\r\n')
    assert load_study(tmp_path / 'saved.json') == load_study(VERSION_1_PATH)


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('{"format_version": 2}', 'format_version=2, expected 1. Upgrade'),
        ('{"format_version": 1, "seed": 0}', 'expected variants and their runs'),
        ('{"format_ver', 'expected a JSON object with format_version'),
        ('[]', 'expected a JSON object with format_version'),
    ],
)
def test_rejects_invalid_result_files(text, message, mmloss, tmp_path):
    (tmp_path / 'results.json').write_text(text)
    with pytest.raises(SystemExit, match=message):
        mmloss('compare', '--report', tmp_path)
