"""Ranks the images by how unusual their findings are.

A model repeats its errors in many images, while a label error is rare. So the scores of each
(label, suggestion) pair are compared with that pair's scores in the other images of the dataset.
"""

import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from .findings import Finding

MIN_LISTED_SCORE = 0.05
_MAX_FINDINGS_PER_IMAGE = 100
_MIN_SCALE = {'max': 0.15, 'sum': 1.5}

Feature = tuple[str, str | None, str | None]  # 'max' or 'sum', a label and a suggestion


def _compute_features(findings: list[dict]) -> dict[Feature, float]:
    scores_by_pair = defaultdict(list)
    for finding in findings:
        scores_by_pair[finding['label'], finding['suggestion']].append(finding['score'])
    return {
        (name, *pair): reduce_scores(scores)
        for pair, scores in scores_by_pair.items()
        for name, reduce_scores in (('max', max), ('sum', sum))
    }


class Ranking:
    """Stored in a temporary database, so that memory use does not grow with the dataset."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self._class_names = dict(enumerate(class_names))
        self._histograms: dict[Feature, Counter[float]] = defaultdict(Counter)
        self._image_count = 0
        self._database = sqlite3.connect('')
        self._database.execute('CREATE TABLE images (image_index, path, findings, score)')
        self._database.create_function('compute_score', 1, self._compute_image_score)
        self.close = self._database.close

    def add_image(self, index: int, path: str, findings: Iterable[Finding]) -> None:
        """All images must be added before the first iteration."""
        top = sorted(findings, key=lambda finding: -finding.score)[:_MAX_FINDINGS_PER_IMAGE]
        entries = [self._serialize_finding(finding) for finding in top]
        for feature, value in _compute_features(entries).items():
            self._histograms[feature][round(value, 2)] += 1
        self._image_count += 1
        row = index, path, json.dumps(entries)
        self._database.execute('INSERT INTO images VALUES (?, ?, ?, NULL)', row)

    def _serialize_finding(self, finding: Finding) -> dict:
        optional_keys = finding._field_defaults
        entry = {key: x for key, x in finding._asdict().items() if x or key not in optional_keys}
        for key in 'label', 'suggestion':
            if entry[key] is not None:
                entry[key] = self._class_names.get(entry[key], str(entry[key]))
        return entry | {'score': round(finding.score, 6)}

    @cached_property
    def _distributions(self) -> dict[Feature, tuple[float, float]]:
        """Each feature's median over the images, and its scale: from there to the 0.9 quantile."""
        distributions = {}
        ranks = (self._image_count - 1) * np.array([0.5, 0.9])
        for feature, histogram in self._histograms.items():
            bins = [(0, self._image_count - histogram.total()), *sorted(histogram.items())]
            values, counts = np.array(bins).T
            median, quantile = values[counts.cumsum().searchsorted(ranks, 'right')].tolist()
            distributions[feature] = median, quantile - median + _MIN_SCALE[feature[0]]
        return distributions

    def _compute_excess(self, feature: Feature, value: float) -> float:
        median, scale = self._distributions[feature]
        return max(value - median, 0) / scale

    def _compute_finding_excess(self, entry: dict) -> float:
        return self._compute_excess(('max', entry['label'], entry['suggestion']), entry['score'])

    def _compute_image_score(self, findings_json: str) -> float:
        features = _compute_features(json.loads(findings_json))
        excess = sum(self._compute_excess(*item) ** 3 for item in features.items()) ** (1 / 3)
        return round(excess / (excess + 2), 6)

    def __iter__(self) -> Iterator[tuple[int, dict]]:
        """Each image's dataset index and its entry. Images and findings go by descending excess."""
        update = 'UPDATE images SET score = compute_score(findings) WHERE score IS NULL'
        self._database.execute(update)
        query = 'SELECT * FROM images ORDER BY score DESC, image_index'
        for index, path, findings_json, score in self._database.execute(query):
            findings = [x for x in json.loads(findings_json) if x['score'] >= MIN_LISTED_SCORE]
            findings.sort(key=self._compute_finding_excess, reverse=True)
            yield index, {'path': path, 'score': score, 'findings': findings}
