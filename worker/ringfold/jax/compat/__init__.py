"""Every unstable JAX import of the front end stands in this folder."""
