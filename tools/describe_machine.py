"""Prints the versions and hardware that affect the kernels. Fails if the device is unavailable."""

import platform
import shutil
import subprocess
import sys

import torch

import mmloss_ext


def main(device: torch.device) -> None:
    print(f'mmloss_ext {mmloss_ext.__version__}, Python {platform.python_version()}')
    print(f'{platform.platform()}, C compiler: {shutil.which("gcc") or shutil.which("clang")}')
    print(f'torch {torch.__version__} for CUDA {torch.version.cuda}')
    if device.type == 'cuda':
        if not torch.cuda.is_available():
            sys.exit(f'Device {device} is unavailable. Install a CUDA build of torch and a driver.')
        print(torch.cuda.get_device_properties(device))
        subprocess.run('nvidia-smi --query-gpu=name,driver_version --format=csv', shell=True)
    import triton

    print(f'Triton {triton.__version__}')


if __name__ == '__main__':
    main(torch.device(sys.argv[1]))
