"""The parts of a model that its forward pass changes, such as BatchNorm's statistics."""

from typing import Any

Values = dict[str, Any]


class Buffers:
    """One worker's travel with each step's gradients, and replace the others'. This has none."""

    _held: Values | None = None

    def current(self) -> Values:
        return {}

    def copies(self) -> Values:
        return {}

    def write(self, values: Values) -> None:
        """Any that `values` leaves out stay as they are."""

    def to_send(self) -> Values:
        self.write(self._held or {})
        return self.current()

    def take(self, agreed: Values) -> None:
        self.write(agreed)
        self._held = self._held and self.copies()

    def hold(self) -> None:
        """Stand-in samples are about to run, and must leave no trace."""
        self._held = self.copies()

    def release(self) -> None:
        self.write(self._held or {})
        self._held = None
