"""The arithmetic, all of it XLA's. Only `forms` and `ops` import no JAX."""
