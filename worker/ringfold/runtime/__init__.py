"""Runs calls: their cache, the queue, the engine that recovers them, and send and recv."""
