"""`python -m devtools.oldest_python`: print the path of a working Python 3.10, or else of this Python."""

import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST = "3.10"


def find_python(version: str) -> str | None:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    # Path.glob would raise on a PYENV_ROOT that belongs to another user.
    under_pyenv = glob.glob(f"{pyenv}/versions/{version}*/bin/python")
    for candidate in filter(None, [shutil.which(f"python{version}"), *sorted(under_pyenv)]):
        # A pyenv shim is on PATH even when its version is not selected, and then it fails.
        if subprocess.run([candidate, "-c", "import ensurepip, ssl"], capture_output=True).returncode == 0:
            return candidate
    return None


if __name__ == "__main__":
    oldest = find_python(OLDEST)
    if oldest is None:
        print(f"No Python {OLDEST} found: testing the oldest libraries on {sys.executable}.", file=sys.stderr)
    print(oldest or sys.executable)
