"""How the workers' micro-batches become one update."""
