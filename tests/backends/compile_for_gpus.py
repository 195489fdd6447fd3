"""Compiles every kernel of the losses and assigners with the installed Triton.

It needs no GPU. Usage: python -m tests.backends.compile_for_gpus DTYPE CAPABILITY...
"""

import os
import re
import sys
from types import SimpleNamespace

os.environ['TRITON_INTERPRET'] = '0'

import torch
import triton

from mmloss_ext import det, ops, seg
from mmloss_ext.benchmark.launch_counter import mock_triton_launches
from mmloss_ext.kernels import gpu
from tests.backends import cases, detector_cases
from tests.nn import references


def mock_gpu_target(capability):
    """A kernel caches its binaries by device, so `capability` is also the device index."""
    version = tuple(map(int, triton.__version__.split('.')[:2]))
    if version == (2, 1):
        compiler = sys.modules['triton.compiler.compiler']
        compiler.get_architecture_descriptor = lambda _: capability
        compiler.make_stub = lambda *_: None  # which would link against the driver
        compiler.CompiledKernel = lambda fn, stub, metadata, asm: SimpleNamespace(asm=asm)
        return dict(device=capability, device_type='cuda')
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget('cuda', capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    return {}


def run_registered_losses(dtype):
    for name in filter(lambda name: name.endswith('Loss'), seg.__all__ + det.__all__):
        cls = getattr(seg if name in seg.__all__ else det, name)
        loss = cls(4, 3) if cls is det.AMSoftmaxLoss else cls()
        inputs = references.generate_inputs(name)
        loss(inputs[0].to(dtype).requires_grad_(), inputs[1]).backward()


def record_launches(dtype):
    launches = {}

    def record_launch(kernel, programs, arguments, constants):
        launches[cases.get_binary_key(kernel, arguments, constants)] = kernel, arguments, constants

    with mock_triton_launches(record_launch):
        for case in cases.CASES:
            cases.create_step(*case, dtype=dtype)()
        run_registered_losses(dtype)
        detector_cases.run_detector_formulas(dtype)
        logits, labels = references.generate_inputs('OhemCELoss')
        noise_robust_loss = seg.OhemCELoss(noisy_labels=True, warm_up=(0, 0))
        noise_robust_loss(logits.to(dtype).requires_grad_(), labels).backward()
        ops.select_hardest_mask(torch.ones(3, dtype=dtype), 1)
        first = ops.Resize((4, 4), False)
        for source_size, size in ((2, 2), (4, 4)), ((2, 2), (5, 5)), ((4, 4), (4, 4)):
            plan = ops.ResizePlan(first, range(4), range(4), ops.Resize(size, False))
            classes = ops.predict_classes(torch.ones(3, *source_size, dtype=dtype), plan)
        ops.count_class_pixels(classes, classes, 3, 255)
        # Select the two-pass path of large inputs.
        ops.formula._MAX_LAUNCH_BOUND_SIZE = ops.formula.MAX_STORED_GRADIENT_SIZE = 0
        gpu.formula.MIN_INT64_EXTENT = 0
        gpu.formula._prepare_launch.cache_clear()
        for name in 'box_iou_loss', 'cls_focal_loss':
            cases.create_step(name, {}, dtype=dtype)()
    return list(launches.values())


def main(dtype_name, *capabilities):
    dtype, names = getattr(torch, dtype_name), set()
    launches = record_launches(dtype)
    if dtype != torch.float32:  # the other binaries are the same as for float32
        launches = [x for x in launches if any(getattr(y, 'dtype', 0) == dtype for y in x[1])]
    for capability in map(int, capabilities):
        target = mock_gpu_target(capability)
        for kernel, arguments, constants in launches:
            code = kernel.run(*arguments, grid=(1,), warmup=True, **constants, **target).asm
            assert code['cubin'] and f'.target sm_{capability}' in code['ptx']
            assert not re.search(r'\.f64|\b(atom|red)\.\S*\.f32', code['ptx']), kernel
            names.add(kernel.fn.__name__)
    print(f'Triton {triton.__version__}, {dtype_name}, {len(launches)} binaries:', *sorted(names))


if __name__ == '__main__':
    main(*sys.argv[1:])
