"""Finding that a process which the job started, such as a rank, died for lack of GPU memory.

Such an error reaches the job only as a printed traceback. `mp.spawn` quotes it in an exception of its own, which the
job's process reads. torchrun and accelerate leave it in the output, which the guardian reads.
"""

from __future__ import annotations

import builtins
import contextlib
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from jobguard._model.text import one_line, printable
from jobguard._process.ending import faults

_LONGEST_OUTPUT = 1 << 16
_LONGEST_MESSAGE = 4000

_SOURCE = re.compile(r"(?:\[\w+\]: ?)*")  # "[rank1]: " from PyTorch, "[default1]:" from torchrun's --tee
_FRAME = re.compile(r'\s+File ".*", line \d+, in (\S+)')
_ERROR = re.compile(r"([A-Za-z_][\w.<>]*)(?:: ?(.*))?")

# A traceback begins at the frame that caught the error. One that begins at none of these was logged and outlived.
_OUTERMOST = {"<module>", "_run_module_as_main", "_bootstrap", "_wrap"}

_LAUNCHERS_ERRORS = {"CalledProcessError", "ChildFailedError", "ProcessExitedException", "ProcessRaisedException"}
# What the launcher and the other ranks raise once one rank has died.
_ECHOES = _LAUNCHERS_ERRORS | {"DistBackendError", "DistNetworkError", "DistStoreError"}
_ECHOES |= {"SignalException", "KeyboardInterrupt", "BrokenPipeError", "ConnectionResetError"}
_ECHO_TEXT = re.compile(r"Connection (closed|reset) by|NCCL communicator was aborted|killed by signal: Terminated")


@dataclass
class _Printed:
    """One traceback, filled in as its lines are read."""

    cause: _Printed | None = None
    was_caught: bool | None = None
    is_cut: bool = False
    """Its beginning is missing, so nothing in it says whether it was caught."""
    name: str = ""
    text: str = ""

    def is_gpu_oom(self) -> bool:
        module, _, name = self.name.rpartition(".")
        builtin = None if module else getattr(builtins, name, None)
        # The bases of another class aren't printed, and those that frameworks raise derive from RuntimeError.
        kinds = faults.kinds_of(builtin if isinstance(builtin, type) else RuntimeError)
        return faults.of_allocator(kinds | {(module.partition(".")[0], name)}, self.text) in ("gpu", "xla")

    def is_echo(self) -> bool:
        return self.name.rpartition(".")[2] in _ECHOES or bool(_ECHO_TEXT.search(self.text))


def _tracebacks(output: str) -> list[_Printed]:
    """Those that have an error, in order. Ranks print at the same time, so each prefix is followed apart."""
    found: list[_Printed] = []
    reading: dict[str, _Printed] = {}
    causes: dict[str, _Printed] = {}
    for whole in output.splitlines():
        source = prefix[0].strip() if (prefix := _SOURCE.match(whole)) else ""
        line = whole[prefix.end() :] if prefix else whole
        current = reading.get(source)
        if line.startswith("Traceback (most recent call last)"):
            reading[source] = _Printed(cause=causes.pop(source, None))
        elif current is None:  # the output is only a tail, which may begin in the middle of a traceback
            if _FRAME.match(line):
                reading[source] = _Printed(was_caught=False, is_cut=True)
        elif not current.name:
            if current.was_caught is None and (frame := _FRAME.match(line)):
                current.was_caught = frame[1] not in _OUTERMOST
            elif error := _ERROR.fullmatch(line):
                current.name, current.text = error[1], error[2] or ""
                found.append(current)
        elif line.startswith("The above exception was the direct cause"):
            causes[source] = current
        # Nothing marks the end of a message, so more lines are taken only for errors that are known to have them.
        elif ("NCCL" in current.text or "tensorflow" in current.name) and len(current.text) < _LONGEST_MESSAGE:
            current.text += f"\n{line}"
    return found


def gpu_error_in(output: str, *, is_all_fatal: bool = False) -> str | None:
    """The last error that a process died of, if that was a lack of GPU memory."""
    tracebacks = _tracebacks(output)
    outlives_errors = any(printed.was_caught for printed in tracebacks)
    for printed in reversed(tracebacks):
        if (printed.was_caught or (printed.is_cut and outlives_errors)) and not is_all_fatal:
            continue
        link: _Printed | None = printed
        while link:
            if link.is_gpu_oom():
                return one_line(f"{link.name}: {link.text}")
            link = link.cause
        if not printed.is_echo():
            return None
    return None


def _launchers_errors(error: BaseException) -> Iterator[BaseException]:
    for cause in faults.causes(error):
        if any(name in _LAUNCHERS_ERRORS for _, name in faults.kinds_of(type(cause))):
            yield cause


def blames_a_child(error: BaseException) -> bool:
    """Whether all that the job's exception says is that some process failed."""
    if isinstance(error, SystemExit):  # as in sys.exit(subprocess.call(...))
        return isinstance(error.code, int) and error.code != 0
    return any(True for _ in _launchers_errors(error))


def gpu_error_quoted_by(error: BaseException) -> str | None:
    for cause in _launchers_errors(error):
        with contextlib.suppress(Exception):  # the class is known only by its name, so it may hold anything
            is_command = isinstance(cause, subprocess.CalledProcessError)
            if found := gpu_error_in(_quoted(cause), is_all_fatal=not is_command):
                return found
    return None


def _quoted(error: BaseException) -> str:
    if isinstance(error, subprocess.CalledProcessError):
        captured = (error.stderr or error.output or "")[-_LONGEST_OUTPUT:]
        return printable(captured.decode(errors="replace") if isinstance(captured, bytes) else captured)
    if failures := getattr(error, "failures", None):  # torchrun's, which has tracebacks if the ranks use @record
        messages = [failure.message for failure in failures.values()]
        return "\n".join(message["extraInfo"]["py_callstack"] for message in messages if isinstance(message, dict))
    return str(error)
