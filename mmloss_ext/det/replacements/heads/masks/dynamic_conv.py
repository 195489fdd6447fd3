"""The summed loss of masks that dynamic 1x1 convolutions predict, in bounded memory.

The convolutions are matrix products. Each chunk of positives is predicted, scored and
differentiated before the next one, so no activation is kept for backward or computed twice.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..... import ops
from .....kernels.constants import cache_constants, upload_tensor
from .....nn import MaskDiceLoss
from .....ops.gradients import Context, Gradients, forbid_double_backward
from .....ops.primitive import get_result_dtype

Upsample = Callable[[Tensor, int], Tensor]  # takes (N, C, h, w) maps and a factor

# The elements of a chunk's largest activation. A CPU is bound by its cache, a GPU by launches.
_CPU_CHUNK_SIZE = 1 << 20  # for each thread
_MAX_CHUNK_SIZE = 1 << 25


class MaskTargets(NamedTuple):
    """The positives are in the order of their images."""

    masks: Tensor  # (objects, H, W), boolean, at the resolution of the loss
    object_indices: Tensor  # (positives,), into `masks`
    positive_counts: Sequence[int]  # for each image


@cache_constants
def _get_interpolation_matrix(
    upsample: Upsample, size: int, factor: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The `(size, size * factor)` matrix of a separable `upsample` along one axis."""
    impulses = torch.eye(size, dtype=dtype, device='cpu').view(1, size, 1, size)
    return upload_tensor(upsample(impulses, factor)[0, :, 0].to(dtype).contiguous(), device)


@dataclass
class ChunkedMaskLoss:
    """The sum of `loss` over the positives' masks, which are upsampled by `factor` first."""

    loss: MaskDiceLoss
    targets: MaskTargets
    upsample: Upsample | None = None
    factor: int = 1

    def compute_linear(self, features: Tensor, kernels: Tensor) -> Tensor:
        """Apply `(positives, C)` kernels without a bias to `(images, C, h, w)` features."""
        dtype = get_result_dtype(features)
        return self._compute(features.to(dtype), kernels.to(dtype)[:, None])

    def compute_conditional(
        self,
        features: Tensor,
        locations: Tensor,
        parameters: Tensor,
        layer_widths: Sequence[int],
        centres: Tensor,
        scales: Tensor,
    ) -> Tensor:
        """Layers with a ReLU between them, whose input is relative coordinates and `features`.

        Args:
            features: `(images, C, h, w)`.
            locations: The `(h * w, 2)` coordinates of the features.
            parameters: For each positive, the weights of all layers, and then their biases.
            layer_widths: The number of output channels of each layer.
            centres: `(positives, 2)`. The relative coordinates are `(centre - location) / scale`.
            scales: `(positives,)`.
        """
        dtype = get_result_dtype(features)
        image_count, channel_count, *size = features.shape
        shapes = [(rows, columns) for columns, rows in pairwise([channel_count + 2, *layer_widths])]
        shapes += [(rows, 1) for rows in layer_widths]
        parts = parameters.to(dtype).split([rows * columns for rows, columns in shapes], 1)
        matrices = [x.unflatten(1, shape) for x, shape in zip(parts, shapes, strict=True)]
        weights, biases = matrices[: len(layer_widths)], matrices[len(layer_widths) :]

        # The first layer is linear in the centre, which moves into its bias. Then all positives of
        # an image have the same input: the negated locations, the features and a constant 1.
        coordinate_weight, feature_weight = weights[0].split([2, channel_count], 2)
        coordinate_weight = coordinate_weight / scales[:, None, None]
        bias = biases[0] + (coordinate_weight * centres[:, None]).sum(2, keepdim=True)
        first_weight = torch.cat([coordinate_weight, feature_weight, bias], 2)
        coordinates = -locations.T.reshape(2, *size).to(dtype)
        ones = coordinates.new_ones(image_count, 1, *size)
        inputs = torch.cat(
            [coordinates.expand(image_count, -1, -1, -1), features.to(dtype), ones], 1
        )
        later_layers = [x for layer in zip(weights[1:], biases[1:], strict=True) for x in layer]
        return self._compute(inputs, first_weight, *later_layers)

    def _compute(self, *operands: Tensor) -> Tensor:
        """`operands` are the inputs, the first weight, and each later layer's weight and bias."""
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        detached = [x.detach().contiguous() for x in operands]
        # In half precision, gradients would underflow: AMP's loss scale arrives only in backward.
        with torch.autocast(operands[0].device.type, enabled=False):
            gradients = [torch.zeros_like(x) for x in detached] if needs_grad else []
            chunks = self._split_positives(*detached[:2])
            total = torch.stack([self._run_chunk(x, detached, gradients) for x in chunks]).sum()
        return _AttachGradients.apply(total, gradients, *operands) if needs_grad else total

    def _split_positives(self, inputs: Tensor, first_weight: Tensor) -> Iterator[slice]:
        count, width, channel_count = first_weight.shape
        row_size = max(width, self.factor**2) * inputs[0, 0].numel()
        if ops.get_backend(inputs).NAME == 'numba':
            # A chunk reads all inputs of its image, so it is at least as large as they are.
            size = min(_CPU_CHUNK_SIZE * torch.get_num_threads(), _MAX_CHUNK_SIZE)
            limit = max(size // row_size, channel_count // width, 1)
        else:
            limit = max(_MAX_CHUNK_SIZE // row_size, 1)
        limit = min(limit, (count + 1) // 2)  # two chunks halve the memory of a small batch
        return (slice(start, min(start + limit, count)) for start in range(0, count, limit))

    def _split_by_image(self, chunk: slice) -> Iterator[tuple[int, slice]]:
        """Yield each image that has positives in `chunk`, and their rows within the chunk."""
        ranges = pairwise(accumulate(self.targets.positive_counts, initial=0))
        for image, (start, stop) in enumerate(ranges):
            start, stop = max(start, chunk.start), min(stop, chunk.stop)
            if start < stop:
                yield image, slice(start - chunk.start, stop - chunk.start)

    def _run_chunk(
        self, chunk: slice, operands: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> Tensor:
        """Return the loss of `chunk`. Unless `gradients` is empty, add the chunk's to them."""
        inputs = operands[0].flatten(2)
        first_weight, *layers = (x[chunk] for x in operands[1:])
        images = list(self._split_by_image(chunk))
        values = inputs.new_empty(*first_weight.shape[:2], inputs.shape[2])
        for image, rows in images:
            torch.mm(
                first_weight[rows].flatten(0, 1), inputs[image], out=values[rows].flatten(0, 1)
            )
        activations = []
        for weight, bias in zip(layers[::2], layers[1::2], strict=True):
            activations.append(values.relu_())
            values = torch.baddbmm(bias, weight, values)
        logits = values.view(-1, *operands[0].shape[2:])
        total, upstream = self._score_logits(logits, chunk, needs_grad=bool(gradients))
        if upstream is None:
            return total

        upstream = upstream.reshape(values.shape)
        d_inputs = gradients[0].flatten(2)
        d_first_weight, *d_layers = (x[chunk] for x in gradients[1:])
        for index in reversed(range(0, len(layers), 2)):
            activation = activations.pop()
            torch.bmm(upstream, activation.mT, out=d_layers[index])
            torch.sum(upstream, 2, keepdim=True, out=d_layers[index + 1])
            upstream = torch.bmm(layers[index].mT, upstream)
            torch.ops.aten.threshold_backward(upstream, activation, 0, grad_input=upstream)
        for image, rows in images:
            d_values = upstream[rows].flatten(0, 1)
            torch.mm(d_values, inputs[image].T, out=d_first_weight[rows].flatten(0, 1))
            d_inputs[image].addmm_(first_weight[rows].flatten(0, 1).T, d_values)
        return total

    def _score_logits(
        self, logits: Tensor, chunk: slice, needs_grad: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the loss of `(n, h, w)` logits, and their gradient if `needs_grad`."""
        masks = self.targets.masks.index_select(0, self.targets.object_indices[chunk])
        with torch.set_grad_enabled(needs_grad):
            pred = logits.requires_grad_(needs_grad)
            if self.factor != 1:
                vertical, horizontal = (
                    _get_interpolation_matrix(
                        self.upsample, n, self.factor, pred.dtype, pred.device
                    )
                    for n in logits.shape[1:]
                )
                pred = torch.bmm(vertical.T.expand(len(pred), -1, -1), pred @ horizontal)
            total = self.loss.dispatch_loss(pred, masks, reduction='sum')
        return total.detach(), torch.autograd.grad(total, logits)[0] if needs_grad else None


class _AttachGradients(torch.autograd.Function):
    """Makes a scalar differentiable, from its known gradient with respect to each operand."""

    @staticmethod
    def forward(ctx: Context, total: Tensor, gradients: list[Tensor], *operands: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients, *operands)
        return total.clone()

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Context, saved: Sequence[Tensor], upstream: Tensor) -> Gradients:
        return None, None, *(gradient * upstream for gradient in saved[: len(saved) // 2])
