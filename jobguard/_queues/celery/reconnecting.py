"""Keeping the worker's account of its running tasks while it reconnects to the broker, or shuts down.

Celery 5.3 then forgets all of the pool's tasks, and 5.7 those that it has not heard begin. Their processes would pass
for idle: a new job could wait days behind one, the autoscaler could kill it, and nobody would hear how its task ended.
Both versions also drop a result that is half read, after which that process is never heard again. At a shutdown,
a process whose result nobody reads waits 30 s for that, or for ever if the result doesn't fit in its pipe. One whose
task is half written takes the word to exit for a part of that, and waits for the rest for ever.

Everything here runs in the loop of the worker's main process.
"""

from __future__ import annotations

import inspect
from typing import Any

from jobguard._queues.celery import internals
from jobguard._queues.celery.internals import Consumer, PoolProcess, Writer


class Reconnecting:
    def __init__(self, consumer: Consumer) -> None:
        """Call it once, when the pool has started."""
        self._pool, self._hub = internals.PreforkPool(consumer), consumer.hub
        self._pool.mend_flush()
        self._half_read: list[tuple[int, object, Any]] = []
        """For each such result: its pipe, its process, and the generator that has read the first part."""
        self._half_written: list[tuple[PoolProcess, Writer]] = []
        self._stock_stop, consumer.pool.on_stop = consumer.pool.on_stop, self._stop_pool
        self._stock_close, consumer.on_close = consumer.on_close, self._on_close
        consumer.blueprint.on_close = self._on_close  # which a shutdown calls
        if self._hub:
            self._stock_reset, self._hub.reset = self._hub.reset, self._reset_loop

    def _on_close(self) -> None:
        self._note_half_read()  # Celery doesn't reset the loop if the connection is lost before that has begun
        reserved, sent = list(internals.reserved()), self._pool.sent()
        self._half_written = self._pool.writers_of(sent)  # which Celery is about to drop, if this is a shutdown
        self._stock_close()
        running = self._pool.take_back(sent)
        for request in reserved:
            if request.id in running or internals.has_begun(request):
                internals.reserve(request)
                if not (request.id in running or internals.has_begun(request)):  # its thread has just ended
                    internals.unreserve(request)

    def _stop_pool(self) -> None:
        """A warm shutdown calls this, and then waits for the pool's processes."""
        self.read_on()  # the worker may not have reconnected
        for process, writer in self._half_written:
            self._pool.write_rest(process, writer)
        self._stock_stop()

    def _reset_loop(self) -> None:
        self._note_half_read()
        self._stock_reset()

    def _note_half_read(self) -> None:
        for pipe, process in self._pool.processes_by_result_pipe().items():
            reader, _ = self._hub.readers.get(pipe) or (None, ())
            if inspect.isgenerator(reader):
                self._half_read.append((pipe, process, reader))

    def read_on(self) -> None:
        """The pool is about to read again, and would take the rest of a result for the start of one."""
        processes = self._pool.processes_by_result_pipe()
        for pipe, process, reader in self._half_read:
            if processes.get(pipe) is process:
                self._hub.add_reader(pipe, reader)
        self._half_read.clear()
