from pathlib import Path
from runpy import run_path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
# The wheel carries each folder of configs/ inside the package.
CONFIGS = {
    '.'.join(['mmloss_ext', *folder.parts]): folder.as_posix()
    for folder in sorted({path.parent.relative_to(ROOT) for path in ROOT.glob('configs/**/*.py')})
}


def requirements(name: str) -> list[str]:
    lines = (ROOT / 'requirements' / f'{name}.txt').read_text('utf-8').splitlines()
    return [line for line in lines if line and not line.startswith('#')]


setup(
    name='mmloss_ext',
    version=run_path(str(ROOT / 'mmloss_ext' / 'version.py'))['__version__'],
    description='Fused losses and hard-example mining for MMSegmentation and MMDetection',
    long_description=(ROOT / 'README.md').read_text('utf-8'),
    long_description_content_type='text/markdown',
    license='Apache-2.0',
    packages=[*find_packages(include=['mmloss_ext*']), *CONFIGS],
    package_dir=CONFIGS,
    package_data={
        'mmloss_ext': [
            'py.typed',
            'compare/page.html',
            'integration/verified_sources.json',
            'audit/page.html',
        ]
    },
    python_requires='>=3.10',
    entry_points={'console_scripts': ['mmloss = mmloss_ext.commands:main']},
    install_requires=requirements('runtime'),
    extras_require={name: requirements(name) for name in ('benchmark', 'gpu', 'hub', 'tests')},
)
