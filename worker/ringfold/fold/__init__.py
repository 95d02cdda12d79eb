"""The arithmetic, all of it XLA's. Only `reducer` can be imported without importing JAX."""
