"""Reads class weights from a file."""

import json
import pickle
import re
from pathlib import Path

import numpy as np


def _parse_numbers(text: str) -> list[float]:
    if ',' in text and re.search('[;\t]', text):
        raise ValueError('expected one separator, got commas mixed with semicolons or tabs')
    if quoted := [field for field in text.split('"')[1::2] if ',' in field]:
        raise ValueError(f'expected a number without a comma, got "{quoted[0]}"')
    rows = [row for line in text.splitlines() if (row := re.findall(r'[^\s,;"\[\]]+', line))]
    numbers = [float(token) for row in rows for token in row]
    if 1 < len(rows) < len(numbers):
        raise ValueError(f'expected one row or one column, got {len(rows)} multi-column rows')
    return numbers


def _load_file(path: Path) -> object:
    suffix = path.suffix.lower()
    if suffix == '.npy':
        return np.load(path)
    if suffix in ('.pkl', '.pickle'):
        return pickle.loads(path.read_bytes())
    text = path.read_text('utf-8-sig')
    if suffix in ('.yaml', '.yml'):
        import yaml

        return yaml.safe_load(text)
    return json.loads(text) if suffix == '.json' else _parse_numbers(text)


def read_class_weights(path: str | Path) -> list[float]:
    """Read a list of numbers from a .npy, .pkl, .json, .yaml, .txt or .csv file.

    Converting each value through `str` accepts `1e-3` (a string in YAML) and rejects `true`.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise ValueError(f'class_weight={str(path)!r} is not a file. Pass a list or a file path.')
    try:
        content = _load_file(path)
        values = content.tolist() if hasattr(content, 'tolist') else content
        if not isinstance(values, list | tuple) or not values:
            raise ValueError(f'expected a non-empty list of numbers, got {values!r:.60}')
        return [float(str(x.item() if hasattr(x, 'item') else x)) for x in values]
    except Exception as error:  # each parser has its own exception types
        raise ValueError(
            f'Cannot read class weights from {path}: {error}. The file must contain only the '
            'numbers, in class order, as UTF-8 text with decimal points.'
        ) from error
