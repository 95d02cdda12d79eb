"""What outlives a coordinator: the records of runs and their history, in SQLite or in etcd."""
