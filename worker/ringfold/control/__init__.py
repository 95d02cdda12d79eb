"""Talking to the coordinator: a worker's session, the commands' client, and starting one."""
