"""One worker's place in a run: attaching, subgroups, closing, and the door for its calls."""
