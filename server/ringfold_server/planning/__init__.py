"""Pure functions from who attached, and a topology, to a plan."""
