"""A script: install one conda-forge package and its dependencies. Arguments: SPEC PREFIX CACHE."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(spec: str, prefix: Path, cache: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
    # rattler's threads can still call into Python while the interpreter shuts down, and crash it.
    os._exit(0)
