"""Where the server and the files are."""

import os
from pathlib import Path

if not (REDIS_URL := os.environ.get("REDIS_URL", "")):
    raise SystemExit("Set REDIS_URL to the address of your Redis, such as redis://localhost:6379/0.")

# A retry may run on any worker, so all of them have to see this folder.
DATA_DIR = Path(os.environ.get("DATA_DIR", "data")).resolve()
