"""Writes `audit.json`, the HTML report and the ignore regions."""

import base64
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from ..det.ignore_regions import FORMAT_VERSION as REGIONS_VERSION
from .findings import KINDS
from .ranking import Ranking

FORMAT_VERSION = 1


def _write_images(path: Path, version: int, images: Iterable[dict]) -> None:
    with path.open('w', encoding='utf-8') as file:
        file.write(f'{{"format_version": {version}, "images": [')
        for index, image in enumerate(images):
            file.write((',\n' if index else '\n') + json.dumps(image))
        file.write('\n]}\n')


def write_json(path: Path, ranking: Ranking) -> None:
    _write_images(path, FORMAT_VERSION, (entry for _, entry in ranking))


def write_ignore_regions(path: Path, ranking: Ranking, min_score: float, data_root: str) -> None:
    """Image paths are written relative to `data_root`, so that the dataset can be moved."""

    def iterate_regions() -> Iterator[dict]:
        for _, entry in ranking:
            missing = (finding for finding in entry['findings'] if finding['kind'] == 'missing')
            if boxes := [finding['box'] for finding in missing if finding['score'] >= min_score]:
                image = Path(entry['path'])
                image = image.relative_to(data_root) if image.is_relative_to(data_root) else image
                yield {'path': image.as_posix(), 'boxes': boxes}

    _write_images(path, REGIONS_VERSION, iterate_regions())


def _encode_data_url(image: np.ndarray) -> str:
    Image.fromarray(image).save(file := io.BytesIO(), 'JPEG', quality=88, subsampling=0)
    return 'data:image/jpeg;base64,' + base64.b64encode(file.getvalue()).decode()


def write_page(path: Path, entries: Iterable[tuple[dict, np.ndarray]], **context: object) -> None:
    """`entries` pairs each ranking entry with its visualization. `context` goes to the template."""
    loader = PackageLoader(__package__, '.')
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    images = ((entry, _encode_data_url(image)) for entry, image in entries)
    stream = environment.get_template('page.html').stream(images=images, kinds=KINDS, **context)
    stream.dump(str(path), 'utf-8')
