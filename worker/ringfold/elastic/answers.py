"""The results of `map` and `mean` in an item of `epochs`, before its loop.

A joiner or a resumed job comes by those calls with the state of a later step, and would get other
results than the run did. So the position keeps them until the item ends.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ringfold.elastic.driver import Driver
from ringfold.values import portable

T = TypeVar("T")


class Answers:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._item = self._given = 0
        """How many calls this worker's script has made in that item."""

    def recall_or(self, compute: Callable[[], T]) -> T:
        driver, machine = self._driver, self._driver.machine
        if not driver.is_before_items_loop:
            return compute()
        item, answers = machine.position.item, machine.position.answers
        number = self._given if item == self._item else 0
        self._item, self._given = item, number + 1
        if number < len(answers):
            remembered: T = portable.decode(answers[number])
            return remembered
        result = compute()
        if driver.has_arrived:
            encoded = portable.encode(result, "the result")
            machine.position = replace(machine.position, answers=(*answers, encoded))
        return result
