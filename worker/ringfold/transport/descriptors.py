"""Running out of file descriptors, which is this process's own fault and never a peer's."""

import errno
import os
import resource

from ringfold_protos.errors import RingfoldError


class OutOfDescriptorsError(RingfoldError, OSError):
    @classmethod
    def create(cls, code: int | None = None) -> "OutOfDescriptorsError":
        code = code or errno.EMFILE
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        advice = f"This process may have {limit}: close some, or raise that with `ulimit -n`"
        return cls(code, f"cannot open a connection: {os.strerror(code)}. {advice}")


def ran_out(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)
