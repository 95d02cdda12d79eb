"""A status as Prometheus metrics. docs/deployment.md lists them."""

from collections.abc import Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ringfold_protos.protocol.status import JobStatus, Status
from ringfold_protos.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4"

# Prometheus keeps the label "job" for itself. Names may repeat, but ids and addresses do not.
_OF_RUN = ["job_name", "run"]
_OF_WORKER = [*_OF_RUN, "worker", "address"]

_WORKER_COUNTERS = {
    "calls": ("ringfold_calls", "Calls that the worker has finished."),
    "bytes_sent": ("ringfold_sent_bytes", "Bytes that it has sent to its peers."),
    "waited_seconds": ("ringfold_waiting_seconds", "Time that it has slept in calls, for peers."),
}


def exposition(status: Status) -> bytes:
    return generate_latest(_Snapshot(status.jobs))


class _Snapshot(Collector):
    def __init__(self, jobs: tuple[JobStatus, ...]) -> None:
        self._runs = {(printable(job.job), job.run_id): job for job in jobs}

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("ringfold_jobs", "Jobs and subgroups.", len(self._runs))
        yield from self._of_runs()
        yield from self._of_workers()

    def _of_runs(self) -> list[Metric]:
        states = GaugeMetricFamily(
            "ringfold_job_state", "1 for the job's present state.", labels=[*_OF_RUN, "state"]
        )
        epochs = GaugeMetricFamily("ringfold_epoch", "The plan's number.", labels=_OF_RUN)
        evictions = CounterMetricFamily(
            "ringfold_evictions", "Workers that the run has evicted.", labels=_OF_RUN
        )
        for labels, job in self._runs.items():
            states.add_metric([*labels, job.state], 1)
            epochs.add_metric(labels, job.epoch)
            evictions.add_metric(labels, job.evictions)
        return [states, epochs, evictions]

    def _of_workers(self) -> list[Metric]:
        workers = {
            (*labels, printable(worker.name), printable(worker.address)): worker
            for labels, job in self._runs.items()
            for worker in job.workers
            if worker.address  # Former members have none.
        }
        states = GaugeMetricFamily(
            "ringfold_worker_state", "1 for its present state.", labels=[*_OF_WORKER, "state"]
        )
        counters = {
            field: CounterMetricFamily(name, meaning, labels=_OF_WORKER)
            for field, (name, meaning) in _WORKER_COUNTERS.items()
        }
        for labels, worker in workers.items():
            states.add_metric([*labels, worker.state], 1)
            if worker.progress is not None:
                for field, counter in counters.items():
                    counter.add_metric(labels, getattr(worker.progress, field))
        return [states, *counters.values()]
