"""A run's identity: the values of its config, and digests of the files that they name."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

Settings = dict[str, str]  # by dotted key
Differences = dict[str, tuple[str, str]]
CONTENT_SUFFIX = ' (content)'  # appended to a key, for the digest of the file that its value names

RECORD_HOOK = 'mmloss_ext.compare.record.RecordRunHook'  # `compare` adds it to `custom_hooks`
# The keys that a Runner trains and validates from. Other names are the config's own variables.
_SETTING_KEY = re.compile(
    r'(model|model_wrapper_cfg|optim_wrapper|param_scheduler|auto_scale_lr|load_from|randomness'
    r'|data_preprocessor|(train|val)_(cfg|dataloader|evaluator)|(custom|default|mmloss)_hooks'
    r'|runner_type|strategy|sync_bn|compile|activation_checkpointing)(\.|$)'
)
_EXCLUDED_KEY = re.compile(
    r'randomness\.seed|default_hooks\.(logger|checkpoint|visualization|mining)\.'
    r'|default_hooks\.(fused_loss\.type|val_loss\.)|mmloss_hooks\.mining'
    r'|\w+_dataloader\.(num_workers|persistent_workers|pin_memory)'
)
_ROOT_RELATIVE_KEY = re.compile(r'(.*)\.(ann_file|proposal_file|data_prefix\.\w+)')
# Hashing a whole dataset takes minutes, so this is a sample; `label_digest` covers all labels.
# Checkpoints and comparisons store these digests, so their computation must not change.
_MAX_FILE_COUNT, _MAX_BYTE_COUNT = 2000, 1 << 26


def _iter_leaves(node: object, key: str = '') -> Iterator[tuple[str, object]]:
    if isinstance(node, list | tuple) and any(isinstance(x, Mapping | list) for x in node):
        node = dict(enumerate(node))
    if isinstance(node, Mapping):
        for name, child in node.items():
            yield from _iter_leaves(child, f'{key}.{name}' if key else name)
    elif _SETTING_KEY.match(key) and not _EXCLUDED_KEY.match(key):
        yield key, node


def compute_digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:12]


def iter_file_chunks(path: str | Path) -> Iterator[bytes]:
    with open(path, 'rb') as file:
        yield from iter(lambda: file.read(1 << 20), b'')


def _iter_directory_chunks(directory: Path, split_file: Path) -> Iterator[bytes]:
    """Yield the name and size of each file that a dataset reads, and the smallest files' bytes."""
    stems = None
    if split_file.is_file():
        if split_file.suffix == '.json':  # it contains the labels and the image names
            return
        stems = {os.path.basename(name) for name in os.fsdecode(split_file.read_bytes()).split()}
    paths = (
        os.path.join(parent, name)
        for parent, _, names in os.walk(directory, followlinks=True)
        for name in names
        if not name.startswith('.') and (stems is None or name.rpartition('.')[0] in stems)
    )
    sized_paths = sorted((os.path.getsize(path), path) for path in paths if os.path.isfile(path))
    byte_count = 0
    for index, (size, path) in enumerate(sized_paths):
        yield os.fsencode(f'{path.removeprefix(str(directory))} {size}')
        byte_count += size
        if index < _MAX_FILE_COUNT and byte_count < _MAX_BYTE_COUNT:
            yield from iter_file_chunks(path)


def _compute_content_digests(config: Mapping, output_dirs: set[Path]) -> Settings:
    """Hash the files and data directories that the settings name. A hook's files are outputs."""
    paths = {key: value for key, value in _iter_leaves(config) if isinstance(value, str | Path)}
    digests: Settings = {}
    for key, value in paths.items():
        if '_hooks.' in key:
            continue
        dataset_key = match[1] if (match := _ROOT_RELATIVE_KEY.fullmatch(key)) else None
        root = paths.get(f'{dataset_key}.data_root', '')
        path = Path(root, os.path.expanduser(value))
        if os.path.isfile(path):
            digests[key] = compute_digest(iter_file_chunks(path))
        elif '.data_prefix.' in key and os.path.isdir(path) and path.resolve() not in output_dirs:
            split_file = Path(root, paths.get(f'{dataset_key}.ann_file', ''))
            digests[key] = compute_digest(_iter_directory_chunks(path, split_file))
        if root and key in digests:
            digests.setdefault(f'{dataset_key}.data_root', '')
    for root_key in [key for key, digest in digests.items() if not digest]:
        child_keys = sorted(k for k in digests if k.startswith(root_key.removesuffix('data_root')))
        digests[root_key] = compute_digest(digests[key].encode() for key in child_keys)
    return {key + CONTENT_SUFFIX: digest for key, digest in digests.items()}


def extract_values(config: Mapping) -> Settings:
    """Return the `repr` of every value that can change a run's metrics."""
    return {key: repr(value) for key, value in _iter_leaves(config)}


def compute_settings(config: Mapping) -> Settings:
    """Return the values, and a digest of each file or data directory that they name."""
    outputs = Path.cwd(), Path(config.get('work_dir') or '').resolve()
    output_dirs = {path for output in outputs for path in (output, *output.parents)}
    return extract_values(config) | _compute_content_digests(config, output_dirs)


def diff_settings(old: Settings, new: Settings) -> Differences:
    """Compare files by digest where both sides have one, so data may move but not change.

    A changed digest of a `data_root` is not reported, because its children's are more specific.
    """
    changes = {}
    for key in sorted(old | new):
        old_value, new_value = old.get(key, 'unset'), new.get(key, 'unset')
        old_digest, new_digest = old.get(key + CONTENT_SUFFIX), new.get(key + CONTENT_SUFFIX)
        if key.endswith(CONTENT_SUFFIX) or (old_digest and old_digest == new_digest):
            continue
        if old_value != new_value:
            changes[key] = old_value, new_value
        elif old_digest and new_digest and not key.endswith('.data_root'):
            changes[key] = f'{old_value} with content {old_digest}', f'content {new_digest}'
    return changes


def format_differences(changes: Differences) -> str:
    return ''.join(f'\n  {key}: {old} -> {new}' for key, (old, new) in changes.items())
