"""The errors that users catch."""


class RingfoldError(Exception):
    """The base of Ringfold's errors."""


class TopologyError(RingfoldError, ValueError):
    """A topology is malformed, or cannot be read."""


class AttachError(RingfoldError):
    """This worker could not enter the job. The other workers are unharmed."""


class MismatchError(RingfoldError):
    """The workers disagreed on a call. It raised on all of them, and the group is usable."""


class MembershipChangedError(RingfoldError):
    """An elastic job's members changed under a call that depends on them. The group is usable."""


class WorkerLostError(RingfoldError):
    """A worker that the call needs has died, frozen or left, or an operator stopped the run."""


class CallTimeoutError(RingfoldError):
    """A call outlasted the group's timeout."""


class EvictedError(RingfoldError):
    """The run went on without this worker, which may attach again."""


class CoordinatorLostError(RingfoldError):
    """A fault found no coordinator to settle it. The call's outcome is unknown."""
