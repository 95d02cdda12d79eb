"""The worker's side of the promise that every call has one outcome on all survivors."""
