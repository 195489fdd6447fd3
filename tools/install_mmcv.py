"""Install OneDL's mmcv with its operators, compiled for this environment's torch.

Usage: install_mmcv.py REQUIREMENT, such as onedl-mmcv==2.3.6.

PyPI has only a source archive, which needs two changes. It requests C++17, and torch requires
C++20. Its 78 C++ files each parse torch's headers, which takes over half an hour, so they are
merged into four translation units. The wheel is cached under `TORCH_HOME`.

As in mmcv's own build, the CUDA operators are included if a GPU is visible or `FORCE_CUDA=1`.
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.utils.cpp_extension import CUDA_HOME, get_cxx_compiler

PIP = sys.executable, '-m', 'pip'
CACHE_DIRECTORY = Path(torch.hub.get_dir()).parent / 'mmcv_wheels'
# These define static functions with the same names, so each starts its own translation unit.
CONFLICTING_SOURCES = (
    'cpu/bezier_align.cpp',
    'cpu/roi_align.cpp',
    'cpu/roi_align_rotated.cpp',
    'cpu/rotated_feature_align.cpp',
)


def describe_cuda_target() -> str:
    """Return the nvcc version and GPU architectures of the build, or '' for a CPU build."""
    if not torch.cuda.is_available() and os.getenv('FORCE_CUDA') != '1':
        return ''
    if CUDA_HOME is None:
        raise SystemExit(
            f"mmcv's CUDA operators require nvcc {torch.version.cuda}, which is not in PATH or "
            'CUDA_HOME. Install the CUDA toolkit, or export CUDA_VISIBLE_DEVICES= to use the CPU.'
        )
    nvcc_version = subprocess.check_output([Path(CUDA_HOME, 'bin/nvcc'), '--version'], text=True)
    capabilities = set(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    architectures = os.getenv('TORCH_CUDA_ARCH_LIST') or sorted(capabilities)
    return f'{nvcc_version} {architectures} {os.getenv("MMCV_CUDA_ARGS")}'


def compute_cache_key(requirement: str, cuda_target: str) -> str:
    """Hash every input of the build, including this script."""
    inputs = (
        requirement,
        cuda_target,
        torch.__version__,
        torch.version.git_version,
        sysconfig.get_config_var('SOABI'),
        platform.libc_ver(),
        subprocess.check_output(f'{get_cxx_compiler()} --version', shell=True),
        Path(__file__).read_bytes(),
    )
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def merge_sources(source_directory: Path) -> None:
    """Replace the C++ files, except pybind.cpp, with translation units that include them."""
    units = [[source_directory / name] for name in CONFLICTING_SOURCES]
    paths = {*source_directory.glob('*.cpp'), *source_directory.glob('cpu/*.cpp')}
    paths -= {source_directory / name for name in (*CONFLICTING_SOURCES, 'pybind.cpp')}
    # psamask.cpp defines `min` and `max` as macros, so it must be included last.
    for index, path in enumerate(sorted(paths, key=lambda path: (path.stem == 'psamask', path))):
        # The sparse convolution files share headers that are slow to compile.
        is_sparse = 'sparse' in path.stem or 'spconv' in path.stem
        units[0 if is_sparse else 1 + index % (len(units) - 1)].append(path)
    for index, unit in enumerate(units):
        # mmcv's setup.py compiles every *.cpp, so the included files get another suffix.
        includes = [f'#include "{path.rename(path.with_suffix(".inc"))}"\n' for path in unit]
        (source_directory / f'unit_{index}.cpp').write_text(''.join(includes))


def compile_wheel(project_directory: Path, output_directory: Path) -> None:
    """Build the wheel. Print a line for each compiled file, and the whole log after a failure."""
    command = *PIP, 'wheel', '--verbose', '--no-deps', '--no-build-isolation', project_directory
    environment = {'MAX_JOBS': str(os.cpu_count()), **os.environ}
    environment |= {
        'CFLAGS': '-O1 -DNDEBUG',
        'CXXFLAGS': '-O1 -DNDEBUG',
        'PATH': sysconfig.get_path('scripts') + os.pathsep + os.environ['PATH'],  # for ninja
    }
    log_lines = []
    with subprocess.Popen(
        [*command, '--wheel-dir', output_directory],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or ():
            log_lines.append(line)
            if progress := re.match(r'\s*(\[\d+/\d+\]).* -c \S*/(\S+)', line):
                print(*progress.groups(), flush=True)
    if process.returncode:
        raise SystemExit(f'{"".join(log_lines)}mmcv build exited with code {process.returncode}.')


def build_wheel(requirement: str, wheel_directory: Path) -> None:
    """Download, patch and compile mmcv. `wheel_directory` is created only after a success."""
    wheel_directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=wheel_directory.parent) as name:
        build_directory = Path(name).resolve()
        options = '--quiet', '--no-deps', '--no-build-isolation', '--no-binary', ':all:'
        subprocess.check_call([*PIP, 'download', *options, '--dest', name, requirement])
        (archive,) = build_directory.glob('*.tar.gz')
        shutil.unpack_archive(archive, build_directory, filter='data')
        (setup_script,) = build_directory.glob('*/setup.py')
        setup_script.write_text(setup_script.read_text().replace('c++17', 'c++20'))
        merge_sources(setup_script.parent / 'mmcv/ops/csrc/pytorch')
        compile_wheel(setup_script.parent, build_directory / 'dist')
        (build_directory / 'dist').rename(wheel_directory)


def install_mmcv(requirement: str) -> None:
    cuda_target = describe_cuda_target()
    wheel_directory = CACHE_DIRECTORY / compute_cache_key(requirement, cuda_target)
    if not wheel_directory.exists():
        devices = 'CPU and CUDA' if cuda_target else 'CPU'
        print(f"Compiling mmcv's {devices} operators into {wheel_directory}", flush=True)
        build_wheel(requirement, wheel_directory)
    (wheel,) = wheel_directory.glob('*.whl')
    # A wheel for another torch has the same version, which pip would consider installed.
    subprocess.check_call([*PIP, 'install', '--quiet', '--force-reinstall', '--no-deps', wheel])
    subprocess.check_call([*PIP, 'install', '--quiet', requirement])  # its dependencies


if __name__ == '__main__':
    install_mmcv(sys.argv[1])
