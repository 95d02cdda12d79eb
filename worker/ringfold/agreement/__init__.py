"""The worker's side of the agreement on each call's outcome. It is pure, and simulated."""
