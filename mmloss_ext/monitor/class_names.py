"""The names of the labels, for the log and the visualizations."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest


def get_class_name(class_names: Sequence[str], label: int) -> str:
    return class_names[label] if label < len(class_names) else str(label)


def merge_class_names(metainfo: Mapping | Sequence[Mapping]) -> list[str]:
    """The name of each label, from the metainfo of a dataset or of each of its parts.

    mmdet's ConcatDataset has such a list if its parts differ. Their distinct names are joined.
    """
    parts = [metainfo] if isinstance(metainfo, Mapping) else metainfo
    names_by_label = zip_longest(*(part.get('classes') or () for part in parts))
    return [
        ' | '.join(dict.fromkeys(str(name) for name in names if name is not None))
        for names in names_by_label
    ]
