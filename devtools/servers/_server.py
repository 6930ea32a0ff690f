"""What all private servers share: a life inside a `with` block, and ports and folders that go with it."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from devtools.servers._ports import ReservedPort

_Self = TypeVar("_Self", bound="Server")


class Server(ABC):
    """Entering starts the server. Leaving, or `close()`, ends it and removes its files."""

    def __init__(self) -> None:
        self._resources = ExitStack()

    @abstractmethod
    def start(self) -> None:
        """Return once the server answers. Does nothing if it is running already."""

    @abstractmethod
    def kill(self) -> None:
        """End the server at once. Does nothing if it isn't running."""

    def close(self) -> None:
        with self._resources:
            self.kill()

    def __enter__(self: _Self) -> _Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _reserve_port(self) -> int:
        port = ReservedPort()
        self._resources.callback(port.release)
        return port.number

    def _make_folder(self, parent: Path | str | None, name: str) -> Path:
        """A new folder in `parent`, or in the system's temporary folder."""
        if parent is not None:
            Path(parent).mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent)).resolve()
        self._resources.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder
