"""Hungarian matching of all layers and images of a batch, with one transfer to the host.

The objects of a batch are concatenated, so a cost tensor is `(objects, layers, queries)`: each
object against the queries of its own image.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from mmdet.models.task_modules import assigners
from mmengine.structures import InstanceData
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from ...integration.patching import get_unpatched_class
from ...integration.source_verification import StockCode, find_code_difference
from ...integration.specification import ReplacementSpec, SkipCondition
from ..assigners.ground_truth import upload

ASSIGNER_CODE = StockCode(assigners.HungarianAssigner, ('assign',))


def is_verified_instance(component: object, code: StockCode) -> bool:
    return get_unpatched_class(component) is code.cls and not find_code_difference(code, component)


OTHER_ASSIGNER = SkipCondition(
    'its assigner is not the stock HungarianAssigner',
    lambda head, _: not is_verified_instance(getattr(head, 'assigner', None), ASSIGNER_CODE),
)


def skip_if_any_overridden(cls: type, *names: str) -> SkipCondition:
    """Unlike `skip_if_overridden`, this disregards the methods of the replacement itself."""

    def has_override(head: nn.Module, _: object) -> bool:
        head_class = get_unpatched_class(head)
        return any(getattr(head_class, name) is not getattr(cls, name) for name in names)

    return SkipCondition(f'it overrides {", ".join(names[:-1])} or {names[-1]}', has_override)


def has_replacement(head: nn.Module, specs: dict[type, ReplacementSpec[type]]) -> bool:
    """Evaluate the specification again, as a component may have changed since the patch."""
    spec = next(specs[cls] for cls in type(head).__mro__ if cls in specs)
    return not isinstance(spec.create_replacement(head), str)


class ObjectBatch:
    """The concatenated objects of a batch. An object index of `count` means the background."""

    def __init__(self, instances: Sequence[InstanceData]) -> None:
        self.instances = instances
        self.counts = [len(x.labels) for x in instances]
        self.spans = [slice(*pair) for pair in pairwise(accumulate(self.counts, initial=0))]
        self.count = sum(self.counts)
        self.labels = self.concatenate('labels').long()

    def concatenate(self, field: str) -> Tensor:
        tensors = [getattr(x, field) for x in self.instances]
        return torch.cat([x for x in tensors if len(x)] or tensors[:1])

    def upload(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values), self.labels.device)

    @cached_property
    def padded_indices(self) -> tuple[Tensor, ...]:
        """The image of each object, and the object's index in that image."""
        is_object = np.arange(max(self.counts)) < np.array(self.counts)[:, None]
        return self.upload(np.stack(is_object.nonzero())).unbind()

    @property
    def image_indices(self) -> Tensor:
        return self.padded_indices[0]

    def pad_rows(self, rows: Tensor) -> Tensor:
        """Convert `(objects, ...)` to `(images, largest count, ...)`, padded with zeros."""
        padded = rows.new_zeros(len(self.counts), max(self.counts), *rows.shape[1:])
        padded[self.padded_indices] = rows
        return padded

    def create_background(self, layer_count: int, query_count: int) -> np.ndarray:
        """Return `(layers, images, queries)` object indices in which no query is matched."""
        return np.full((layer_count, len(self.counts), query_count), self.count, np.int64)

    def count_matches(self, query_count: int) -> list[int]:
        return [min(count, query_count) for count in self.counts]

    def match_queries(self, costs: Sequence[Tensor]) -> list[np.ndarray]:
        """Return the `(layers, images, queries)` object indices for each cost tensor."""
        results = [self.create_background(*cost.shape[1:]) for cost in costs]
        if not self.count:
            return results
        columns = [cost.flatten(1) for cost in costs]
        host_costs = (torch.cat(columns, 1) if len(costs) > 1 else columns[0]).cpu().numpy()
        offset = 0
        for object_indices in results:
            for layer_indices in object_indices:
                query_count = layer_indices.shape[1]
                layer_costs = host_costs[:, offset : offset + query_count]
                offset += query_count
                for image_indices, span in zip(layer_indices, self.spans, strict=True):
                    queries, objects = linear_sum_assignment(layer_costs[span].T)
                    image_indices[queries] = objects + span.start
        return results
