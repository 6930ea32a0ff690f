"""Writing to a terminal or a pipe. Text goes in as `Text`, so that a job's words are never read as markup."""

from __future__ import annotations

import os
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from jobguard._model.states import State

_STYLES = {
    State.QUEUED: "",
    State.RUNNING: "cyan",
    State.STOPPING: "yellow",
    State.SUCCEEDED: "green",
    State.KILLED_BY_USER: "yellow",
}


def style_of(state: State) -> str:
    return _STYLES.get(state, "red")


class Terminal(Console):
    """On a pipe nothing is wrapped or cut, so that `grep` finds a whole message and `cut` a whole id."""

    def __init__(self, *, stderr: bool = False) -> None:
        # rich would keep bold and dim under NO_COLOR.
        plain = bool(os.environ.get("NO_COLOR"))
        super().__init__(
            stderr=stderr, markup=False, emoji=False, highlight=False, color_system=None if plain else "auto"
        )

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1

    @property
    def ascii_only(self) -> bool:
        return not self.encoding.startswith("utf")

    def show(self, lines: Iterable[Text]) -> None:
        self.print(Text("\n").join(lines), soft_wrap=True)

    def wrapped(self, lead: Text, text: str, style: str = "") -> list[Text]:
        """`text` after `lead`, with later lines hanging below its start."""
        body = Text(text, style)
        lines = list(body.wrap(self, max(20, self.width - lead.cell_len))) if self.is_terminal else [body]
        for line in lines:
            line.rstrip()
        return [Text.assemble(" " * lead.cell_len if index else lead, line) for index, line in enumerate(lines)]

    def cut(self, line: Text, width: int | None = None) -> Text:
        width = width or self.width
        line.expand_tabs(8)
        if self.is_terminal and line.cell_len > width:
            line.truncate(width - 1, overflow="crop")
            line.append("~" if self.ascii_only else "\u2026")
        return line
