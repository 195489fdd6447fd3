"""Loads the ignore regions that `mmloss audit --ignore-missing` writes for unlabelled objects."""

import json
from collections import defaultdict
from pathlib import Path, PurePosixPath

FORMAT_VERSION = 1


class LoadIgnoreRegions:
    """Adds the ignore regions in `file` to an image's boxes. It precedes `LoadAnnotations`."""

    def __init__(self, file: str) -> None:
        self._by_name: dict[str, list] = defaultdict(list)
        try:
            content = json.loads(Path(file).read_bytes())
            if (version := content['format_version']) > FORMAT_VERSION:
                raise ValueError(f'format_version={version} is from a later release')
            for image in content['images']:
                path = PurePosixPath(image['path'])
                corners = [tuple(map(float, box)) for box in image['boxes']]
                boxes = [(x1, y1, x2, y2) for x1, y1, x2, y2 in corners]
                self._by_name[path.name].append((path.parts, boxes))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(
                f'Cannot parse file={file}: {error!r}. Expected the ignore_regions.json of '
                f'`mmloss audit --ignore-missing`, with format_version <= {FORMAT_VERSION}.'
            ) from None

    def find_boxes(self, image_path: str) -> list[tuple[float, ...]]:
        """The regions of an image, as (x1, y1, x2, y2)."""
        path = Path(image_path)
        entries = self._by_name.get(path.name, ())
        return [x for parts, boxes in entries if path.parts[-len(parts) :] == parts for x in boxes]

    def __call__(self, results: dict) -> dict:
        if 'gt_bboxes' in results:
            raise ValueError(
                'results already has gt_bboxes. Move LoadIgnoreRegions before LoadAnnotations.'
            )
        regions = [
            {'bbox': [x1, y1, x2, y2], 'mask': [[x1, y1, x2, y1, x2, y2, x1, y2]]}
            for x1, y1, x2, y2 in self.find_boxes(results['img_path'])
        ]
        ignored = [region | {'bbox_label': 0, 'ignore_flag': 1} for region in regions]
        return results | {'instances': [*results.get('instances', ()), *ignored]}
