"""Pure functions from the evidence about a run to what its coordinator does next."""
