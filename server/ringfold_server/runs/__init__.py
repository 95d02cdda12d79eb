"""The state machines. An event and the time go in, actions come out, and none does I/O."""
