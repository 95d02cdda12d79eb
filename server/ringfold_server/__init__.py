"""The coordinator: it plans runs, settles their faults, and never sees an array."""
