"""A guardian's handle on the job's process. `child` is what runs inside it."""

from __future__ import annotations

import contextlib
import os
import select
import signal
from collections.abc import Callable

from jobguard._job import shared_page
from jobguard._job.scratch import Scratch
from jobguard._process import inspection, linux
from jobguard._process import tree as trees
from jobguard._process.channel import Channel
from jobguard._process.starting import child
from jobguard._process.starting.running import Wiring
from jobguard._process.tree import Tree
from jobguard._process.watching import cgroup
from jobguard._process.watching.footprint import Footprint
from jobguard._process.watching.output import Output
from jobguard._process.watching.tethers import Tethers


class JobProcess:
    """Only one of a guardian's runs the application's code at a time, so every orphan that it adopts is that one's."""

    def __init__(
        self,
        launch: Callable[[Wiring], child.Launch],
        *,
        control: shared_page.Control,
        files: tuple[int, int],
        cgroups: cgroup.Supply,
        is_command: bool,
        is_spawned: bool,
        adopts_orphans: bool,
    ) -> None:
        """Fork it. `launch` is called in the child, and `files` are those for the order and the outcome."""
        self.page, self.is_spawned = control.page, is_spawned
        self.jobs = 0
        """How many have begun in it."""
        self.has_started = False
        self.start_up_was_light = False
        self.cpu_time_before = 0.0
        self._lasting: set[int] = set()
        self._held = self._total = self._largest_set_up = 0
        self.piled_up = 0
        """What is left out of the limit as this job's set-up, though it may be that of earlier jobs."""
        with contextlib.ExitStack() as undo:
            self.output = Output(passes_on_closing=is_command)
            undo.callback(self.output.close)
            undo.callback(self.output.keep_for_guardian)
            stack = shared_page.scratch_file("jobguard-stack")
            undo.callback(os.close, stack)
            self.channel, theirs = Channel.pair()
            undo.callback(self.channel.close)
            undo.callback(theirs.close)
            guardian, pid = os.getpid(), os.fork()
            undo.pop_all()
        if pid == 0:
            try:
                linux.die_with_parent()
                os.setpgid(0, 0)  # so that the job's own `kill 0` doesn't reach us
                if os.getppid() == guardian:  # or it died before we had asked to go with it
                    self.channel.close()
                    pipes = *self.output.hand_to_job(), os.dup(1), os.dup(2)
                    child.main(launch(Wiring(theirs.sock.detach(), *files, stack, *pipes)), control)
            finally:
                os._exit(70)
        theirs.close()
        self.output.keep_for_guardian()
        self._stack = stack
        self.stack = None if is_command else stack
        self.tree = Tree(pid, adopts_orphans=adopts_orphans)
        self.footprint = Footprint(self.tree, cgroups)
        self.tethers = Tethers()
        self.scratch = Scratch(self.page)

    def begin_job(self) -> int | None:
        """A job's function is about to start. Returns what the process holds from earlier jobs, if it has had any."""
        self.jobs += 1
        if self.jobs == 1:
            self._lasting = set(self.footprint.leave_out_start_up())
            return None
        pids = self.tree.pids()
        self.cpu_time_before = self.tree.live_cpu_time(pids)
        now = self.footprint.read(pids, None).total
        self.footprint.set_up = max(0, now - self._held)
        self._largest_set_up = max(self._largest_set_up, now - self._total)
        self.piled_up = max(0, self.footprint.set_up - self._largest_set_up)
        return min(now, self._held)

    def end_job(self) -> int:
        """Its hooks are over too. Returns what the process holds from all of its jobs so far."""
        set_up, self.footprint.set_up = self.footprint.set_up, 0
        self._total = self.footprint.read(self.tree.pids(), None).total
        # It still has this job's arguments. The next job's take their place, and would be counted as left behind.
        # If it has freed them already, what it held before is all still there.
        self._held = max(min(self._held, self._total), self._total - set_up)
        return self._total

    def cpu_time(self) -> float:
        return self.tree.live_cpu_time(self.tree.pids())

    def left_running(self) -> list[int]:
        """The processes that a job has started and not ended. Those of the start-up belong to the process."""
        others = [pid for pid in self.tree.pids() if pid not in self._lasting and pid != self.tree.root]
        return [pid for pid in others if trees.is_alive(pid) and not trees.is_tracker(pid)]

    def has_lost_a_helper(self) -> bool:
        """One of the start-up's, such as a model server."""
        return not all(map(trees.is_alive, self._lasting))

    def kill_branches(self, pids: list[int]) -> None:
        """Those of these that are still the job's, with their descendants."""
        for pid in set(pids) & set(self.tree.pids()):
            for victim in (*inspection.descendants(pid), pid):
                trees.send(victim, signal.SIGKILL)

    def clear_traces(self) -> None:
        """Before it takes a job, so that nothing of an earlier one is taken for that job's."""
        shared_page.clear(self.page)
        self.output.clear()
        os.ftruncate(self._stack, 0)
        os.lseek(self._stack, 0, os.SEEK_SET)

    def register(self, poller: select.poll) -> None:
        self.channel.register(poller)
        for descriptor in self.output.idle:
            poller.register(descriptor, select.POLLIN)

    def disown(self) -> None:
        """In any other fork of the guardian."""
        self.output.disown()
        self.tethers.disown()
        self.scratch.disown()
        self.channel.close()
        os.close(self._stack)

    def close(self) -> None:
        self.tree.kill()  # every descendant of the guardian but its helpers, of which there is usually none
        self.tethers.hold(())
        self.scratch.remove()
        self.footprint.close()
        self.output.close()
        self.channel.close()
        os.close(self._stack)
