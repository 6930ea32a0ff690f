"""What a test does about a server that can't be had."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from devtools.servers._programs import Unavailable


@contextmanager
def skip_if_unavailable() -> Iterator[None]:
    """Turn `Unavailable` into a skipped test, except when CI is set, where a skip would hide a gap."""
    import pytest  # Here, because the demo's environment goes without it.

    try:
        yield
    except Unavailable as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
