"""Parameters for local steps, in which each computation of a micro-batch leaves a mark."""

import numpy as np

# Fragments cut the first of equal axes, so each of its rows has room for every mark.
SHAPE = (5, 5, 5, 5, 5)
_SMALLEST_MARK = 1e-9


class ToyParameters:
    nbytes = 5

    def __init__(self, model):
        self._model = model

    def trained(self):
        return "tags", "weight"

    def specs(self):
        return {name: self._model[name] for name in self.trained()}

    def part(self, name):
        return None

    def note_start(self):
        pass

    def read(self, indices):
        return ((name, self._model[name][index]) for name, index in indices.items())

    def write(self, indices, values):
        for name, index in indices.items():
            self._model[name][index] = values[name]

    def among(self, leaves):
        return ((n, leaf.heading.name.removeprefix("model")[2:-2]) for n, leaf in enumerate(leaves))


class Tags:
    """Knows the samples behind each mark, over all the runs of a job."""

    def __init__(self, samples):
        self._samples, self._counts = samples, []
        self._merged = np.zeros(SHAPE)

    def gradient(self, rows):
        mark = np.zeros(SHAPE)
        mark.reshape(len(mark), -1)[:, len(self._counts)] = 1
        self._counts.append(np.bincount(rows, minlength=self._samples))
        return mark

    def check(self, merged):
        is_there = merged > _SMALLEST_MARK
        is_known = is_there & (self._merged > 0)
        assert abs(merged - self._merged)[is_known].sum() < _SMALLEST_MARK, "a change merged twice"
        self._merged[is_there] = merged[is_there]

    def uses(self, merged):
        """Of each sample, in each row."""
        self.check(merged)
        is_there = merged.reshape(len(merged), -1)[:, : len(self._counts)] > _SMALLEST_MARK
        return is_there @ np.array(self._counts)
