"""Install conda-forge's micromamba into the given directory, using py-rattler from PyPI."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def install_micromamba(prefix: str) -> None:
    records = await solve(['conda-forge'], ['micromamba'], virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


if __name__ == '__main__':
    asyncio.run(install_micromamba(sys.argv[1]))
    os._exit(0)  # rattler's worker threads can abort the interpreter during a normal exit
