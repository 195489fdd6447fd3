"""Reads the files that list the images of a split, as strictly as the frameworks do."""

from pathlib import Path

from mmengine.fileio import list_from_file


def read_utf8_text(path: str) -> str:
    """Exit with the cause if a framework would fail to decode the file, or would misread it."""
    try:
        text = Path(path).read_text('utf-8')
    except UnicodeDecodeError:
        text = None
    if text is None or '\0' in text:
        raise SystemExit(f'{path} is not UTF-8 text; it may be UTF-16. Save it as UTF-8.')
    if text.startswith('\ufeff'):
        problem = f'{path} starts with a byte order mark, which the dataset would read as text.'
        raise SystemExit(f'{problem} Save it as UTF-8 without BOM.')
    return text


def read_split_list(path: str) -> list[str]:
    if not read_utf8_text(path).strip():
        raise SystemExit(f'{path} is empty. Expected one image name per line.')
    lines = list_from_file(path)
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            problem = f'{path}, line {line_number} is blank, but the dataset expects an image name.'
            raise SystemExit(f'{problem} Delete the line.')
    return lines
