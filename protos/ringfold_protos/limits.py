"""Bounds on what users and peers may ask for. docs/security.md lists them."""

MAX_JOBS = 1024
MAX_WORKERS = 8192
# In one list of coordinators, each of which costs a worker a thread and a connection.
MAX_ADDRESSES = 9
MAX_NAME_LENGTH = 256
# A subgroup's job name extends its parent's.
MAX_SUBGROUP_NAME_LENGTH = 8 * MAX_NAME_LENGTH
MAX_TOKEN_LENGTH = 1024
# Of an access file, a token file, a certificate chain or a key.
MAX_CREDENTIAL_FILE_BYTES = 2**20
# What the history keeps: ended runs, changes of members in all runs, and the length of a reason.
MAX_PAST_RUNS = 4096
MAX_PAST_CHANGES = 65_536
MAX_REASON_LENGTH = 1000
MAX_WATCHERS = 8192
MAX_SUBCHUNKS = 64
# Planning from measurements takes a table with an entry for every two hosts.
MAX_MEASURED_HOSTS = 2048
MAX_MESH_POSITIONS = 2**20
# Entries of each ring table, over all subchunks. It keeps a plan within one message.
MAX_RING_ENTRIES = 2**18
MAX_MESSAGE_BYTES = 4 * 2**20
# The status of many large jobs is longer than anything that the coordinator takes in.
MAX_REPLY_BYTES = 256 * 2**20
# Of a small call's result, and of those that all the workers of a run report after a fault.
MAX_KEPT_BYTES = 2**18
MAX_KEPT_BYTES_OF_RUN = 2**23
# Of the description of a call, which travels only to explain a mismatch.
MAX_DESCRIPTION_BYTES = 2 * 2**20
