"""A job's state: what it is made of, and its ways to joiners, into checks and onto disks."""
