"""The census in Prometheus's text format. Every figure comes from Redis, so any replica gives the same."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry
from prometheus_client.utils import floatToGoString

from jobguard._model.states import State
from jobguard._present.explain import booked_share
from jobguard._store.overview import Census, Histogram, Host

_WORKER_STATES = ("ready", "draining", "cordoned", "unresponsive")


def exposition(census: Census, hosts: Sequence[Host]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_CensusCollector(census, hosts))
    return generate_latest(registry)


class _CensusCollector(Collector):
    def __init__(self, census: Census, hosts: Sequence[Host]) -> None:
        self._census, self._hosts = census, hosts

    def collect(self) -> Iterator[Metric]:
        census = self._census
        live = GaugeMetricFamily("jobguard_jobs", "Jobs in each live state.", labels=["state"])
        for state, count in census.live.items():
            live.add_metric([state.value], count)
        yield live
        yield from _endings(census.ended)
        yield _histogram("jobguard_attempt_duration_seconds", "Wall time of ended attempts.", census.durations)
        yield _histogram(
            "jobguard_peak_memory_ratio", "Peak RAM of ended attempts as a share of max_memory.", census.memory_shares
        )
        yield GaugeMetricFamily("jobguard_unresponsive_jobs", "Jobs whose heartbeat is overdue.", census.unresponsive)
        yield GaugeMetricFamily(
            "jobguard_unsettled_endings",
            "Endings whose queue record, retry or hook is due, and that no worker has taken.",
            sum(census.unsettled.values()),
        )
        yield GaugeMetricFamily(
            "jobguard_oldest_unsettled_seconds",
            "How long the oldest unsettled ending has been due.",
            max(census.longest_unsettled.values(), default=0),
        )
        yield _histogram("jobguard_waiting_seconds", "How long attempts waited for their GPUs or RAM.", census.waits)
        yield from _hosts(self._hosts)
        yield from _gpus(self._hosts)


def _hosts(hosts: Sequence[Host]) -> Iterator[Metric]:
    workers = GaugeMetricFamily("jobguard_workers", "Guarded workers in each state.", labels=["state"])
    for state in _WORKER_STATES:
        workers.add_metric([state], sum(worker.state == state for host in hosts for worker in host.workers))
    memory = GaugeMetricFamily("jobguard_host_memory_bytes", "RAM that a host hands out.", labels=["host"])
    reserved = GaugeMetricFamily("jobguard_host_memory_reserved_bytes", "RAM set aside for jobs.", labels=["host"])
    for host in hosts:
        if host.memory is not None:
            memory.add_metric([host.name], host.memory)
            reserved.add_metric([host.name], host.memory_reserved)
    yield from (workers, memory, reserved)


def _gpus(hosts: Sequence[Host]) -> Iterator[Metric]:
    # The number alone may not tell a host's devices apart: each container counts from 0, and MIG instances share one.
    labels = ["host", "gpu", "uuid"]
    booked = GaugeMetricFamily("jobguard_gpu_booked_ratio", "The share of a GPU that is booked.", labels=labels)
    memory = GaugeMetricFamily("jobguard_gpu_memory_bytes", "A GPU's memory.", labels=labels)
    used = GaugeMetricFamily("jobguard_gpu_memory_used_bytes", "A GPU's memory in use, by any process.", labels=labels)
    for host in hosts:
        for gpu in host.gpus:
            for family, value in ((booked, booked_share(gpu)), (memory, gpu.memory), (used, gpu.used)):
                if value is not None:
                    family.add_metric([host.name, str(gpu.number), gpu.uuid or ""], value)
    yield from (booked, memory, used)


def _endings(counts: Mapping[tuple[str, str], float]) -> Iterator[Metric]:
    endings = CounterMetricFamily("jobguard_endings", "Ended jobs, by state and reason.", labels=["state", "reason"])
    # A series that first appears at 1 shows no increase(), so alerts need these, which start at 0.
    totals = {state.value: 0.0 for state in State if state.terminal}
    for (state, reason), count in sorted(counts.items()):
        endings.add_metric([state, reason], count)
        totals[state] = totals.get(state, 0) + count
    yield endings
    ended = CounterMetricFamily("jobguard_ended_jobs", "Ended jobs, by state.", labels=["state"])
    for state, count in totals.items():
        ended.add_metric([state], count)
    yield ended


def _histogram(name: str, description: str, histogram: Histogram) -> Metric:
    buckets, total = [], 0.0
    for bound, count in histogram.counts.items():
        total += count
        buckets.append((floatToGoString(bound), total))  # type: ignore[no-untyped-call]
    return HistogramMetricFamily(name, description, buckets, histogram.sum)
