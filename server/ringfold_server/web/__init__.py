"""What the coordinator shows over HTTP: a live page, and metrics."""
