"""A worker's side of the agreement on calls. It does no I/O, so the simulation drives all of it."""
