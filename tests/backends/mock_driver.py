"""A CUDA driver for Triton that needs no GPU. Only the launcher's C function is replaced."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.compiler import CompiledKernel

_UTILS = SimpleNamespace(
    get_device_properties=lambda device: {'max_shared_mem': 1 << 16},
    unload_module=lambda module: None,
)


def _install_for_triton_2(capability, on_launch, get_stream):
    def launch(grid_size, _y, _z, _warps, _shared, stream, _function, _enter, _exit, binary, *rest):
        on_launch(binary, grid_size, stream, rest)

    def create_binary(function, stub_path, metadata, asm):
        binary = CompiledKernel.__new__(CompiledKernel)
        vars(binary).update(metadata, asm=asm, c_wrapper=launch, cu_module=1, cu_function=1)
        return binary

    create_binary.launch_enter_hook = create_binary.launch_exit_hook = None
    compiler = sys.modules['triton.compiler.compiler']
    compiler.get_architecture_descriptor = lambda _: capability
    compiler.make_stub, compiler.CompiledKernel = lambda *_: None, create_binary
    triton.JITFunction._conclude_device_type = lambda *_: 'cuda'
    torch.cuda.current_device, torch.cuda.set_device = lambda: 0, lambda device: None
    torch._C._cuda_getCurrentRawStream = get_stream


def install_driver(capability, on_launch, get_stream=lambda device: 0):
    """Call `on_launch(binary, grid_size, stream, arguments)` for each launch of this process."""
    if triton.__version__.startswith('2.1.'):
        return _install_for_triton_2(capability, on_launch, get_stream)
    from triton.backends.compiler import GPUTarget

    def launch(grid_size, _y, _z, stream, binary, _packed, _metadata, _enter, _exit, *rest):
        on_launch(binary, grid_size, stream, rest)

    def load_binary(name, cubin, shared, device):
        """The function handle is an object with the attributes that the tests read."""
        return 1, SimpleNamespace(asm=pending.pop(), shared=shared), 0, 0, 1024

    def initialize_handles(binary):
        pending[:] = [binary.asm]
        original_initialize_handles(binary)

    pending, original_initialize_handles = [], CompiledKernel._init_handles
    CompiledKernel._init_handles = initialize_handles
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=get_stream,
        get_current_target=lambda: GPUTarget('cuda', capability, 32),
        launcher_cls=lambda source, metadata: launch,
        utils=SimpleNamespace(**vars(_UTILS), load_binary=load_binary),
    )
    triton.runtime.driver.set_active(driver)
