"""A training script with a toy state, in many variations."""

import contextlib
from dataclasses import dataclass, replace

import numpy as np

from ringfold import Indices, Local
from ringfold.elastic.base import BaseElastic
from ringfold.elastic.driver import Driver
from ringfold.elastic.local.merges import Merges
from ringfold.elastic.trainee import Trainee
from ringfold.state.packing import Codec
from ringfold.state.registry import Item, Placement, Registry
from tests.support.training import tags

SAMPLES, BATCH, EPOCHS = 14, 3, 2
BATCHES = 5
MOST_WORKERS = 256


@dataclass(frozen=True)
class Script:
    """All that decides what an undisturbed run computes."""

    form: str
    """`steps` over one kind of source, or `shares` with `mean` or with a call of its own."""
    has_items: bool
    accumulate: int
    micro_batch: int | None
    has_call_before_loop: bool
    local: Local | None = None

    @classmethod
    def drawn(cls, dice, form, is_local):
        sources = "indices", "indices", "list", "function", "stream", "saved stream"
        form = form or dice.choice(sources if is_local else [*sources, "shares", "own reduction"])
        micro_batch = dice.choice([1, 2, None]) if form == "indices" else None
        has_items = dice.random() < 0.7
        accumulate = dice.randint(1, 3) if form in sources else 1
        has_call, local = has_items and dice.random() < 0.2, None
        if is_local:  # Without momentum, a mark stays as it was merged.
            steps, fragments = dice.randint(1, 5), dice.choice([1, 2, 3, 5])
            delay = dice.randint(0, min(steps, 2))
            local = Local(steps, lr=1, momentum=0, fragments=fragments, delay=delay)
        return cls(form, has_items, accumulate, micro_batch, has_call, local)

    @property
    def is_short_form(self):
        return self.form in ("shares", "own reduction")

    @property
    def has_fixed_pieces(self):
        return not self.is_short_form and (self.form != "indices" or self.micro_batch is not None)

    @property
    def steps_an_epoch(self):
        return -(-BATCHES // self.accumulate)


class Generators:
    """A worker's draw is just its latest seed."""

    draw = 0

    def seed(self, seed):
        self.draw = seed

    @contextlib.contextmanager
    def seeded(self, seed):
        earlier, self.draw = self.draw, seed
        yield
        self.draw = earlier


class Toy(Trainee):
    def __init__(self, division, seed, on_save):
        def save():
            on_save()
            return self.model

        self.division, self.generators, self.default_seed = division, Generators(), seed
        self.specs = []
        self.model = {"uses": np.zeros(SAMPLES), "weight": np.zeros(1), "begun": np.zeros(1)}
        self.plain = {"best": 0}
        items = [
            Item("model", Placement.SAME, save, self.model.update),
            Item("plain", Placement.RANK_0, lambda: self.plain, self.plain.update),
        ]
        self.registry = Registry(items, [], Codec(), lambda: True)

    def train_apart(self, *, extrapolates):
        self.model["tags"] = np.zeros(tags.SHAPE)
        return tags.ToyParameters(self.model)


class Elastic(BaseElastic):
    def __init__(self, driver):
        self._serve(driver, contextlib.ExitStack())


class Stream:
    """Its order depends on the epoch and on the generators."""

    def __init__(self, generators, is_saved):
        self._generators, self._is_saved, self._epoch = generators, is_saved, 0
        self.reads = 0

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __iter__(self):
        rows = np.roll(np.arange(SAMPLES), self._epoch + self._generators.draw)
        return (SavedReader if self._is_saved else Reader)(self, in_batches(rows))


class Reader:
    def __init__(self, stream, batches):
        self._stream, self._batches, self._place = stream, batches, 0

    def __next__(self):
        if self._place == len(self._batches):
            raise StopIteration
        self._place, self._stream.reads = self._place + 1, self._stream.reads + 1
        return self._batches[self._place - 1]


class SavedReader(Reader):
    def get_state(self):
        return {"place": self._place}

    def set_state(self, state):
        self._place = state["place"]


def in_batches(rows):
    return [rows[start : start + BATCH] for start in range(0, SAMPLES, BATCH)]


def one_hot(rows):
    return np.bincount(rows, minlength=SAMPLES) / len(rows)


class Job:
    """One worker's run of the script, on a clock of its own. It tells `witness` what it sees."""

    def __init__(self, script, worker, division, disk, world):
        self.script, self.worker, self.witness = script, worker, world.witness
        self.toy = Toy(division, worker.index, lambda: self._wait(world.seconds_of_a_check))
        self.stream = Stream(self.toy.generators, script.form == "saved stream")
        self.elastic, self.is_joiner, self.steps = None, not worker.is_member, set()
        self.disk = disk and disk(self._wait)
        self._arguments = worker, self.toy, worker.notice, self.disk, world.checkpoint_every
        self._now, self._slowness = 0, world.dice.choice([1, 1, 4])
        self.merges = None
        if script.local:
            local = replace(script.local, site=world.dice.choice(world.sites))
            self.merges = Merges(local, None, worker, self.toy, lambda: self._now)
            self.toy.mean_among_parts = lambda x: worker.siblings.exchange("", mean=x).mean(1)
            worker.on_wait = lambda: self._wait(world.seconds_of_a_merge)

    def run(self):
        script, model = self.script, self.toy.model
        with Elastic(Driver(*self._arguments, self.merges, lambda: self._now)) as self.elastic:
            elastic = self.elastic
            model["weight"] += 1
            for item in elastic.epochs(EPOCHS) if script.has_items else [None]:
                model["weight"] *= 0.5
                if script.has_call_before_loop:
                    self.worker.all_reduce(1)
                epochs = 1 if script.has_items else EPOCHS
                self._shares(epochs) if script.is_short_form else self._steps(item, epochs)
                if script.has_items:
                    self.witness.sees_end_of_item(self, item)
                    results = elastic.map(np.sum, self._source(is_for_map=True))
                    model["weight"] += sum(results) / 100
            self.witness.sees_end(self)
            model["weight"] += 1

    @property
    def is_in_extra_step(self):
        return self.elastic._driver.loop.is_ending

    def _wait(self, seconds):
        self._now += seconds

    def _source(self, is_for_map=False):
        batches = in_batches(np.arange(SAMPLES))
        if self.script.form == "function" and not is_for_map:
            return lambda number: batches[number % BATCHES]
        if "stream" in self.script.form:
            return Stream(self.toy.generators, False) if is_for_map else self.stream
        return batches if self.script.form == "list" else Indices(SAMPLES, BATCH)

    def _steps(self, item, epochs):
        script, model, generators = self.script, self.toy.model, self.toy.generators
        options = {"accumulate": script.accumulate, "micro_batch": script.micro_batch}
        if script.form == "function":
            options["max_steps"] = script.steps_an_epoch * (EPOCHS if item is None else item + 1)
        for step in self.elastic.steps(self._source(), epochs=epochs, **options):
            self._begin_step()
            reads = self.stream.reads
            for rows in step:
                has_read = self.stream.reads > reads and step._averaged._micro_batch.counts
                self.witness.sees_micro_batch(self, has_read)
                self._wait(self._slowness)
                noise = generators.draw / 2**31 * script.has_fixed_pieces
                gradient = np.sin(rows * model["weight"]).mean() + noise
                used = self.witness.tags.gradient(rows) if script.local else one_hot(rows)
                step.add((used, gradient), weight=len(rows))
                reads = self.stream.reads
            used, gradient = step.mean()
            if script.local:
                model["tags"] += used
            self._update(0 if script.local else np.rint(used / used[used > 0].min()), gradient)

    def _shares(self, epochs):
        """The means of a loss stand on either side of the gradient's, and must decide nothing."""
        for rows in self.elastic.shares(SAMPLES, BATCH, epochs=epochs):
            self._begin_step()
            self.witness.sees_share(self)
            self.elastic.mean(np.float64(1))
            if self.script.form == "shares":
                # Each worker's own element of the second is one over the number of samples.
                own = np.arange(MOST_WORKERS) == self.worker.id
                used, parts = self.elastic.mean((one_hot(rows), own / len(rows)))
                counts = np.rint(used / (parts.max() or 1))
            else:
                is_stand_in = self.elastic._shared_step.share.is_empty
                counts = self.worker.all_reduce(one_hot(rows) * len(rows) * (not is_stand_in))
            self.elastic.mean(np.float64(1))
            self._update(counts, 0.0)

    def _begin_step(self):
        self.witness.sees_step(self)
        is_new = self.elastic.step not in self.steps and not self.is_in_extra_step
        self.toy.model["begun"] = self.toy.model["begun"] + is_new
        self.steps.add(self.elastic.step)
        if self.worker.rank == 0 and self.elastic.step == self.witness.best_step:
            self.toy.plain["best"] = 1

    def _update(self, counts, gradient):
        model = self.toy.model
        model["uses"] += counts
        model["weight"] += self.toy.generators.draw / 2**31 - 0.1 * gradient
        model["weight"] += self.witness.drift(self)
