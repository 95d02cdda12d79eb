"""Takes a job from step to step. The thread that runs the loop owns it.

A step is one batch, or several that are accumulated. Its batches are shared among the members that
it began with. Its gradients' mean then commits it: those who took part have used their samples, and
the others' are owed.

Between two steps every worker answers a poll, and all act alike on the answers. They admit joiners,
write a checkpoint, let preempted workers go, or wait for more, and then poll again. Only there do
the members grow, so a joiner's first call after its `sync` is always that poll.
"""

import contextlib
import logging
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace

from ringfold.api.group import Group, attachment_of
from ringfold.elastic import consistency
from ringfold.elastic.checkpoints import Checkpoints, Key
from ringfold.elastic.exchange import Exchange
from ringfold.elastic.handover import Handover, Stateful
from ringfold.elastic.orders import Order
from ringfold.elastic.preemption import Notice, Preemption
from ringfold.elastic.progress import Loop, Progress, owing
from ringfold.elastic.resuming import Founding
from ringfold.elastic.shares import Members, Share, Split
from ringfold.values.pool import fault_in
from ringfold_protos.errors import (
    CallTimeoutError,
    CoordinatorLostError,
    WorkerLostError,
)

logger = logging.getLogger("ringfold")

RUN_ENDINGS = (CoordinatorLostError, WorkerLostError, CallTimeoutError)


class Steps:
    def __init__(
        self,
        group: Group,
        stateful: Stateful,
        split: Split,
        notice: Notice,
        checkpoints: Checkpoints | None,
        checkpoint_every: float,
        compress: str | None,
    ) -> None:
        self.exchange = Exchange(group, split, compress)
        self._attachment = attachment_of(group)
        self._dispatcher = self._attachment.dispatcher
        self._stateful = stateful
        self._handover = Handover(stateful)
        self._split = split
        self._notice = notice
        self._checkpoints = checkpoints
        self._checkpoint_every = checkpoint_every
        self._checkpointed_at = time.monotonic()
        self._loops_begun = 0
        self._loop: Loop | None = None
        self._roster: tuple[Members, int] = ((), 0)
        """The members that this step began with, and this worker's rank among them."""
        self._shares: list[Share] = []
        self._cursor = Progress()
        """The progress after `_shares`."""
        self._is_mid_step = False
        """Whether the state may have moved on from `progress`."""
        self._is_cut_short = False
        """Whether the loop was left in a step that had committed, and so perhaps in its update."""
        self._has_joined = False
        self._fence = self._dispatcher.fence
        self._saved_step = 0

        if self._dispatcher.is_member:
            self._found()
        else:
            notice.exits_at_once = True
            self.exchange.compile_step(spec.dtype for spec in stateful.specs)

    @property
    def progress(self) -> Progress:
        """As of the last finished step."""
        return self._handover.progress

    @property
    def stream(self) -> tuple[int, int]:
        """Two workers have the same only if they take the same samples, as a replica's may."""
        if not self.is_joining:
            return self.exchange.rank, self._split.part
        settings = self._attachment.settings
        return zlib.crc32((settings.replica or settings).name.encode()), self._split.part

    @property
    def is_joining(self) -> bool:
        return not self._dispatcher.is_member

    @property
    def is_in_step_with_run(self) -> bool:
        """False for a joiner that has yet to reach the loop that the others are in."""
        return not self.is_joining and not (self._has_joined and self._handover.pending)

    @property
    def run_progress(self) -> Progress:
        """The run's, even if this script has yet to reach its loop."""
        return self._handover.pending or self.progress

    @property
    def _has_committed(self) -> bool:
        return bool(self._shares and self._shares[-1].contributors)

    # A loop.

    def begin_loop(self, order: Order, epochs: int) -> bool:
        """Returns False for a loop that the run has already been through."""
        if self._loop is not None:
            raise RuntimeError("another loop of this Elastic is still running")
        number, self._loops_begun = self._loops_begun, self._loops_begun + 1
        if self.is_joining:
            with self._notice.exiting_at_once():
                fault_in(self._stateful.specs)  # Or the others would wait for these page faults.
                self._sync(has_state=False)
            self._has_joined = True
            # The others are waiting in a poll, and any other call would be a mismatch for all.
            self._fence, self._dispatcher.fence = self._dispatcher.fence, _refuse_calls
        if pending := self._handover.pending:
            if pending.loop > number:
                return False
            self._handover.apply()
            if self._dispatcher.fence is _refuse_calls:
                self._dispatcher.fence = self._fence

        start = self.progress
        is_new = start.terms is None or start.loop < number
        terms = None
        if is_new or not self._has_joined:
            with self.rescuing():
                terms = consistency.agree_on_terms(self.exchange, order, epochs)
        if is_new and terms:
            start = start.in_next_loop(number, terms)
        loop = Loop(order, start, epochs)
        if not is_new:
            consistency.check_terms(start, order, terms, loop)
        self._loop = loop
        self._handover.progress = self._cursor = replace(start, digest=loop.digest(start))
        return True

    def skip_to(self, epoch: int, batch: int) -> None:
        """Between two steps. It never goes back."""
        assert self._loop is not None
        if (epoch, batch) > (self.progress.epoch, self.progress.batch):
            there = replace(self.progress, epoch=epoch, batch=batch)
            self._handover.progress = self._cursor = replace(there, digest=self._loop.digest(there))

    def next_step(self) -> bool:
        """Returns whether there is another, or raises `Preemption`."""
        with self.rescuing():
            while self._poll_and_act():
                pass
        if not self.has_more:
            return False
        self._roster = self.exchange.members, self.exchange.rank
        self._is_mid_step = True
        if self._checkpoints is not None:
            self._stateful.mark()
        return True

    @property
    def has_more(self) -> bool:
        return self._loop is not None and self._loop.has_more(self._cursor)

    @property
    def next_batch(self) -> int:
        """Its number within its epoch."""
        return self._cursor.batch

    def take(self) -> Share:
        """Adds the next batch to this step."""
        assert self._loop is not None
        epoch = self._cursor.epoch
        batch, self._cursor = self._loop.take(self._cursor)
        self._shares.append(Share(batch, epoch, *self._roster, self._split))
        return self._shares[-1]

    def forecast(self) -> Iterator[Share]:
        """The batches to come, unless the members change."""
        assert self._loop is not None
        roster, batches = self._roster, self._loop.forecast(self._cursor)
        return (Share(batch, epoch, *roster, self._split) for epoch, batch in batches)

    def finish_step(self, *, counts: bool = True) -> None:
        self._is_mid_step = self._is_cut_short = False
        if not self._shares or self._loop is None:
            return
        unused = [piece for each in self._shares for piece in each.unused(self.exchange.members)]
        done = replace(self._cursor, step=self._cursor.step + counts)
        self._cursor = owing(replace(done, digest=self._loop.digest(done)), unused)
        self._handover.progress, self._shares = self._cursor, []
        self._attachment.engine.steps += counts
        self._loop.forget_before(self._cursor)

    def end_loop(self) -> None:
        """Also after a `break`, or an exception, in which case the state may be half updated."""
        if self._loop is None:
            return
        if self._has_committed:
            self.finish_step()
            self._is_cut_short = True
        if not self._notice.has_come and (owed := self.progress.owed):
            logger.warning("the loop has ended with %d samples still owed", len(owed))
        self._loop, self._shares, self._cursor = None, [], self.progress

    def close(self, error: BaseException | None) -> None:
        pending = self._handover.pending
        if error is None and pending and self._has_joined:
            raise ValueError(
                f"the run's state is from loop {pending.loop + 1} of its script, but this one has "
                f"only {self._loops_begun}, so it was never loaded"
            )
        if error is None and not pending:
            self.end_loop()
            self._save()
        elif isinstance(error, RUN_ENDINGS) and not self._is_cut_short:
            self._rescue()

    @contextlib.contextmanager
    def rescuing(self) -> Iterator[None]:
        """Saves the last finished step if the run ends, before the script hears of that."""
        try:
            yield
        except RUN_ENDINGS:
            self._rescue()
            raise

    # Entering.

    def _found(self) -> None:
        replica = self._attachment.settings.replica
        founding = Founding(
            self.exchange, self._handover, self._checkpoints, replica.index if replica else 0
        )
        founding.run(lambda has_state: self._sync(has_state=has_state, admits=False))
        if pending := self._handover.pending:
            self._saved_step = pending.step
            if pending.terms is None:
                self._handover.apply()
            else:
                self._handover.preview()

    def _sync(self, *, has_state: bool = True, admits: bool = True) -> None:
        lines = self._stateful.lines
        self._dispatcher.sync(lines, self._handover, has_state=has_state, admits=admits)

    # Between steps.

    def _poll_and_act(self) -> bool:
        """Returns whether there must be another poll."""
        checkpoints, progress = self._checkpoints, self.progress
        row = [
            self._notice.has_come,
            time.monotonic() - self._checkpointed_at >= self._checkpoint_every,
            checkpoints is not None and checkpoints.is_busy,
            checkpoints.written_step if checkpoints else 0,
            self._stateful.has_drifted(),
            progress.digest,
            self._stateful.settings_digest(),
        ]
        table, needs_sync = self.exchange.poll(f"step {progress.step}", row)
        noticed, due, busy, written, drifted, orders, settings = table.transpose(2, 0, 1)
        consistency.check_digests(progress, orders, settings)
        newest, *others = set(written.max(axis=0).tolist())
        if checkpoints is not None and newest and not others:
            checkpoints.note_whole(int(newest))
        if drifted.any():
            self._stateful.align()

        shared, leavers = self._attachment.settings.shared, noticed.any(axis=1)
        least = shared.min_workers or shared.workers
        if needs_sync and len(table) >= least:
            self._sync()  # Before anyone leaves, since these joiners may have to take over.
            return True
        is_short = len(table) - leavers.sum() < least
        if is_short or not self.has_more:
            self._save()
        elif due.any() and not busy.any():
            self._save(in_background=True)
        if not self.has_more:
            return False
        if leavers.any():
            self._part(is_leaving=leavers[self.exchange.rank])
        elif is_short:
            with self._notice.exiting_at_once():
                self._sync()
        return bool(leavers.any() or is_short)

    def _part(self, *, is_leaving: bool) -> None:
        """Nobody goes until all have heard the poll and saved, as one exit can end its siblings."""
        if not is_leaving:
            self.exchange.poll("parting", [])
            return
        with contextlib.suppress(Exception):  # A sibling that left first has had it evicted.
            self.exchange.poll("parting", [])
        self._notice.has_come = True
        self._attachment.close(preemption := Preemption())
        raise preemption

    def _save(self, *, in_background: bool = False) -> None:
        self._checkpointed_at = time.monotonic()
        if self._checkpoints is None or self.progress.step == self._saved_step:
            return
        key = Key(self.progress.step, int(self._dispatcher.plan.run_id[:12], 16))
        write = self._checkpoints.start_writing if in_background else self._checkpoints.write
        write(key, self._handover.export_by_name)

    def _rescue(self) -> None:
        if self._checkpoints is None or self.is_joining or self._handover.pending:
            return
        if not self._is_mid_step or self._stateful.rewind(may_be_updated=self._has_committed):
            self._save()
        else:
            logger.error("no checkpoint is written, since the run ended in the midst of an update")
        self._checkpoints, self._shares = None, []


def _refuse_calls(deadline: float | None = None) -> None:
    if deadline is None:
        raise RuntimeError(
            "this worker is passing through loops that the run has finished, so nobody would "
            "answer a call on its group. Between loops, use elastic.mean"
        )
