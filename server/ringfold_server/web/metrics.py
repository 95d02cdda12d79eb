"""A status as Prometheus metrics. docs/operations.md lists them."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ringfold_protos.protocol.history import History
from ringfold_protos.protocol.status import Status
from ringfold_protos.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4"
MOST_ENDED_RUNS = 64

# Prometheus keeps the label "job" for itself. Names may repeat, but ids and addresses do not.
_OF_RUN = ["job_name", "run"]
_OF_WORKER = [*_OF_RUN, "worker", "address"]

_WORKER_COUNTERS = {
    "calls": ("ringfold_calls", "Calls that the worker has finished."),
    "steps": ("ringfold_steps", "Steps that it has finished in an Elastic."),
    "bytes_sent": ("ringfold_sent_bytes", "Bytes that it has sent to its peers."),
    "waited_seconds": ("ringfold_waiting_seconds", "Time that it has slept in calls, for peers."),
}


def exposition(
    status: Status, history: History, broken: Mapping[str, bool], *, leads: bool
) -> bytes:
    """`broken` says of each file that the coordinator follows whether it cannot be used."""
    return generate_latest(_Snapshot(status, history, broken, leads=leads))


class _Snapshot(Collector):
    def __init__(
        self, status: Status, history: History, broken: Mapping[str, bool], *, leads: bool
    ) -> None:
        self._history = history
        self._broken = broken
        self._runs = {(printable(job.job), job.run_id): job for job in status.jobs}
        self._leads, self._has_problem = leads, bool(status.problem)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("ringfold_jobs", "Jobs and subgroups.", len(self._runs))
        yield GaugeMetricFamily("ringfold_leader", "1 while this coordinator leads.", self._leads)
        yield GaugeMetricFamily(
            "ringfold_store_unavailable", "1 while it cannot use etcd.", self._has_problem
        )
        yield from self._of_runs()
        yield from self._of_training()
        yield from self._of_workers()
        yield from self._of_stragglers()
        yield self._of_ended_runs()
        yield self._of_files()

    def _of_runs(self) -> list[Metric]:
        states = GaugeMetricFamily(
            "ringfold_job_state", "1 for the job's present state.", labels=[*_OF_RUN, "state"]
        )
        epochs = GaugeMetricFamily("ringfold_epoch", "The plan's number.", labels=_OF_RUN)
        evictions = CounterMetricFamily(
            "ringfold_evictions", "Workers that the run has evicted.", labels=_OF_RUN
        )
        stalls = GaugeMetricFamily(
            "ringfold_stalled_seconds", "How long a call has moved no byte.", labels=_OF_RUN
        )
        links = GaugeMetricFamily(
            "ringfold_links", "1 for how its bytes travel.", labels=[*_OF_RUN, "encryption"]
        )
        for labels, job in self._runs.items():
            if job.encryption:
                links.add_metric([*labels, job.encryption], 1)
            heard = (worker.progress for worker in job.workers if worker.progress)
            stalls.add_metric(labels, max((each.stalled_seconds for each in heard), default=0))
            states.add_metric([*labels, job.state], 1)
            epochs.add_metric(labels, job.epoch)
            evictions.add_metric(labels, job.evictions)
        return [states, epochs, evictions, stalls, links]

    def _of_training(self) -> list[Metric]:
        ages = GaugeMetricFamily(
            "ringfold_checkpoint_age_seconds", "The age of the newest checkpoint.", labels=_OF_RUN
        )
        unsaved = GaugeMetricFamily(
            "ringfold_unsaved_steps", "Finished steps that are in no checkpoint.", labels=_OF_RUN
        )
        failing = GaugeMetricFamily(
            "ringfold_checkpoints_failing", "1 while a save is being retried.", labels=_OF_RUN
        )
        waiting = GaugeMetricFamily(
            "ringfold_merge_waiting_ratio",
            "The share of their recent time that the workers have waited for merges.",
            labels=_OF_RUN,
        )
        for labels, job in self._runs.items():
            if training := job.training:
                if training.merge_waiting_share is not None:
                    waiting.add_metric(labels, training.merge_waiting_share)
                unsaved.add_metric(labels, training.step - training.checkpoint_step)
                failing.add_metric(labels, training.are_saves_failing)
                if training.checkpoint_age_seconds is not None:
                    ages.add_metric(labels, training.checkpoint_age_seconds)
        return [ages, unsaved, failing, waiting]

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

    def _of_stragglers(self) -> list[Metric]:
        seconds = GaugeMetricFamily(
            "ringfold_straggler_seconds", "By how much a step it is late.", labels=_OF_WORKER
        )
        shares = GaugeMetricFamily(
            "ringfold_straggler_ratio",
            "The share of their time that this costs the others.",
            labels=_OF_WORKER,
        )
        for of_run, job in self._runs.items():
            if straggler := job.straggler:
                labels = [*of_run, printable(straggler.name), printable(straggler.address)]
                seconds.add_metric(labels, straggler.seconds)
                shares.add_metric(labels, straggler.share)
        return [seconds, shares]

    def _of_ended_runs(self) -> Metric:
        """A run that fails between two scrapes would otherwise leave no trace."""
        ends = GaugeMetricFamily(
            "ringfold_run_end_timestamp_seconds",
            "When the run ended.",
            labels=[*_OF_RUN, "outcome"],
        )
        for run in self._history.runs:
            if run.ended_at is not None:
                ends.add_metric([printable(run.job), run.run_id, run.outcome], run.ended_at)
        return ends

    def _of_files(self) -> Metric:
        files = GaugeMetricFamily(
            "ringfold_file_broken", "1 while an earlier version stands in for it.", labels=["file"]
        )
        for kind, is_broken in self._broken.items():
            files.add_metric([kind], is_broken)
        return files
