"""The command line: runs the cells, a few at a time, and prints the table."""

import argparse
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from devtools.comparison import _report
from devtools.comparison._columns import COLUMNS, Column
from devtools.comparison._rows import ROWS, Row
from devtools.comparison._stage import Stage, applies, set_stage
from devtools.comparison._trial import Interrupted
from devtools.comparison._wording import describe
from devtools.servers import Unavailable

_AT_ONCE = 5
_FAILED = "could not be run"


def _choose_rows(text: str) -> list[Row]:
    names = {name.strip() for name in text.split(",")}
    if unknown := names - {name for row in ROWS for name in (row.label, str(row.number))}:
        raise argparse.ArgumentTypeError(f"no row {min(unknown)!r}: choose from {', '.join(r.label for r in ROWS)}")
    return [row for row in ROWS if names & {row.label, str(row.number)}]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m devtools.comparison", description="Run the same faults on Celery, RQ and jobguard."
    )
    parser.add_argument("--rows", type=_choose_rows, default=ROWS, help="such as 1,3,13b (default: all)")
    parser.add_argument("--markdown", action="store_true", help="print a Markdown table with short cells")
    return parser.parse_args()


def _fill_cell(stage: Stage, row: Row, column: type[Column], brief: bool) -> str:
    if stage.interrupted.is_set():
        raise Interrupted
    if not applies(row, column):
        return "not applicable"
    try:
        seen = stage.run(row, column)
    except Interrupted:
        raise
    except Exception:  # One broken cell shouldn't cost the minutes that the others took.
        sys.stderr.write(f"[{row.label}] {column.title} {_FAILED}:\n{traceback.format_exc()}")
        return _FAILED
    sys.stderr.write(f"[{row.label}] {column.title}: {describe(seen, row, brief=False)}\n")
    return describe(seen, row, brief=brief)


def _fill_cells(stage: Stage, rows: Sequence[Row], brief: bool) -> _report.Cells:
    longest_first = sorted(rows, key=lambda row: -row.watch)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        futures = {
            (row, column): pool.submit(_fill_cell, stage, row, column, brief)
            for row in longest_first
            for column in COLUMNS
        }
        # The kernel may give a signal to another thread, and its handler then runs only once this one wakes.
        while wait(futures.values(), timeout=0.2).not_done:
            pass
    return {place: future.result() for place, future in futures.items()}


def main() -> int:
    arguments = _parse_arguments()
    # A flag rather than an exception, so that a second Ctrl-C can't cut the clean-up short.
    interrupted = threading.Event()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, lambda signum, frame: interrupted.set())
    try:
        with set_stage(arguments.rows, interrupted) as stage:
            cells = _fill_cells(stage, arguments.rows, brief=arguments.markdown)
    except Interrupted:
        print("Interrupted. The servers and the workers have stopped.", file=sys.stderr)
        return 130
    except Unavailable as error:
        print(error, file=sys.stderr)
        return 1
    lay_out = _report.as_markdown if arguments.markdown else _report.as_text
    print(*lay_out(arguments.rows, cells), *_report.conditions(arguments.rows, stage), sep="\n")
    return int(_FAILED in cells.values())


if __name__ == "__main__":
    sys.exit(main())
