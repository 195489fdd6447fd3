"""Aligned and misaligned tensors take different paths of a kernel, with equal results."""

import pytest
import torch

from mmloss_ext import functional, ops
from mmloss_ext.benchmark.launch_counter import mock_triton_launches
from mmloss_ext.ops.backend import use_backend


def _compute_batched_loss(scores, labels):
    return ops.sum_formula(_multiply_add, scores, labels)


def _multiply_add(score, label):
    return score * score + score * label


# A loss, the shapes of its prediction and target, and the class count of an integer target.
STEPS = {
    'coordinates': (functional.box_coord_loss, (300, 4), (300, 4), None),
    'focal': (functional.cls_focal_loss, (1100, 3), (1100,), 4),
    'boxes': (functional.box_iou_loss, (1101, 4), (1101, 4), None),
    'batched': (_compute_batched_loss, (2, 4, 131), (2, 1, 131), 3),
    'channels': (functional.pixel_cross_entropy, (1, 2, 20, 26), (1, 2, 20, 26), None),
    'full_size': (functional.pixel_cross_entropy, (2, 3, 10, 26), (2, 10, 26), 3),
    'odd_size': (functional.pixel_cross_entropy, (2, 3, 11, 25), (2, 11, 25), 3),
    'small_cells': (functional.soft_dice_loss, (1, 3, 7, 20), (1, 10, 26), 3),
    'large_cells': (functional.pixel_cross_entropy, (1, 3, 2, 1), (1, 34, 24), 3),
}


def _copy_at_offset(values, device, offset):
    storage = values.new_empty(values.numel() + offset, device=device)
    return storage[offset:].view(values.shape).copy_(values)


def run_step(name, device, dtype=torch.float32, offset=0):
    """Return the loss and its gradient, for inputs that start `offset` elements into a storage."""
    compute_loss, pred_shape, target_shape, class_count = STEPS[name]
    generator = torch.Generator().manual_seed(0)
    pred, target = (torch.rand(x, generator=generator) for x in (pred_shape, target_shape))
    if name == 'boxes':
        pred[:, 2:] += 1
        target[:, 2:] += 1
    target = target if class_count is None else (target * class_count).long()
    pred, target = (_copy_at_offset(x, device, offset) for x in (pred.to(dtype), target))
    loss = compute_loss(pred.requires_grad_(), target)
    return loss.detach(), torch.autograd.grad(loss, pred)[0]


def record_launches(step):
    """Return the name, the grid size and the named arguments of each launch of `step`."""
    launches = []

    def record_launch(kernel, grid_size, arguments, constants):
        named_arguments = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
        launches.append((kernel.fn.__name__, grid_size, named_arguments))

    with mock_triton_launches(record_launch):
        step()
    return launches


@pytest.mark.parametrize('offset', [0, 1])
@pytest.mark.parametrize('name', STEPS)
def test_results_do_not_depend_on_alignment(name, offset, triton_device):
    with use_backend('torch'):
        expected = run_step(name, triton_device)
    with use_backend('triton'):
        actual = run_step(name, triton_device, offset=offset)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize('offset', [0, 1])
@pytest.mark.parametrize('name', STEPS)
def test_only_aligned_inputs_take_the_vector_path(name, offset):
    """A misaligned vector access is a fault on a GPU, but not in the interpreter."""
    pytest.importorskip('triton')
    launches = record_launches(lambda: run_step(name, 'cpu', offset=offset))
    vector_sizes = [
        arguments['vector_size']
        for kernel_name, _, arguments in launches
        if 'vector_size' in arguments and _reads_prediction(arguments, STEPS[name][1])
    ]
    is_gathered = name.endswith('cells')  # then only new tensors are read as vectors
    is_aligned = (offset == 0 or is_gathered) and name != 'odd_size'
    assert vector_sizes and all(bool(size) == is_aligned for size in vector_sizes)


def _reads_prediction(arguments, shape):
    inputs = [x for name, x in arguments.items() if name.startswith(('tensor', 'logits'))]
    return any(x.numel() == torch.Size(shape).numel() for x in inputs)


@pytest.mark.parametrize('class_count', [2, 19])
@pytest.mark.parametrize('factor', [1, 2, 3, 4, 8, 16, 32])
def test_backward_kernel_fills_the_gpu(factor, class_count):
    """Two crops of 512 x 512 must give at least 2**16 active lanes, about 16 warps for each SM."""
    gpu = pytest.importorskip('mmloss_ext.kernels.gpu')
    from mmloss_ext.kernels import expr
    from mmloss_ext.kernels.program import Program

    logits = torch.empty(2, class_count, 512 // factor, 512 // factor, device='meta')
    classes = torch.empty(2, 512, 512, dtype=torch.int16, device='meta')
    inputs = Program([expr.create_input(0)]), logits, classes, False, [], logits[:, :0, 0], 0
    name, grid_size, arguments = record_launches(lambda: gpu.sum_onto_source(*inputs))[0]
    lane_count = grid_size * arguments['num_warps'] * 32
    if name == 'sum_cells':
        assert max(arguments['row_splits'], arguments['column_splits']) <= factor
        assert factor / arguments['column_splits'] <= 8  # the distance of adjacent lanes, in pixels
        split_count = arguments['row_splits'] * arguments['column_splits']
        active_count = logits[:, :: arguments['CLASSES']].numel() * split_count
    else:
        active_count = classes.numel() * arguments['num_warps'] * 32 // arguments['BLOCK']
    assert active_count >= max(2**16, 0.95 * lane_count)
