"""The backends: `cpu` (Numba), `gpu` (Triton) and `eager` (torch).

Each package implements the `PRIMITIVES`, on plain tensors and without autograd, and also exports:

    NAME                       its value of MMLOSS_BACKEND
    IS_FUSED                   whether a formula runs without temporary tensors
    SORT_CHUNK_SIZE            elements per call of `compute_cumulative_weights`; a larger chunk
                               takes fewer launches and more memory
    get_unsupported_reason     why the backend does not support a device, or None
    cast_to_supported_dtype    casts a tensor whose dtype the kernels cannot read

The callers in `mmloss_ext.ops` document the contracts and validate the shapes.
"""

PRIMITIVES = (
    'evaluate_formula',  # an element-wise formula: the sum of one output, and the other outputs
    'evaluate_channels',  # a formula of (N, C, P) tensors, with sums over pixels or channels
    'compute_softmax',  # upsampling, softmax, argmax and per-class sums
    'sum_over_classes',  # a formula of each upsampled logit, summed per output pixel
    'sum_onto_source',  # the same terms, reduced by the transpose of the upsampling
    'compute_row_normalizers',  # the maximum and the log-sum-exp of each row of logits
    'encode_labels',
    'select_hardest',
    'sum_by_group',
    'gather_by_group',
    'compute_cumulative_weights',
    'compute_axis_distances',  # one axis of a distance transform
    'predict_classes',  # two resizes and the argmax
    'count_class_pixels',  # the areas of an IoU
)
