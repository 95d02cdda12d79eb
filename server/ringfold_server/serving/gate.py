"""Judges the tokens that callers show, for gRPC and for HTTP alike."""

import hmac
import logging
import math
import time
from dataclasses import dataclass, field
from pathlib import Path

from ringfold_protos.protocol.trust import digest
from ringfold_protos.text import clipped
from ringfold_server.serving.tokens import FULL_ACCESS, Grant, Grants, Role
from ringfold_server.serving.watched import Watched

logger = logging.getLogger("ringfold.coordinator")

# Strangers must not be able to fill the log.
_SECONDS_BETWEEN_WARNINGS = 10.0
# A gRPC status travels percent-encoded, and clients drop one of over 8 KB.
_QUOTED_LENGTH = 300


class Unknown(Exception):
    """The caller's token is missing, or is none of the coordinator's."""


class Forbidden(Exception):
    """The caller's token does not allow this."""


@dataclass
class Gate:
    """The coordinator's own token allows everything. At an open gate, so does any or none."""

    own_token: str | Watched[str] = field(repr=False)
    access: Watched[Grants] | None = None
    is_open: bool = False
    users_file: Path | None = None
    """Where the own token is, if it is the user's and so was not given."""
    _warned_at: float = -math.inf

    @property
    def files(self) -> list[Watched[str] | Watched[Grants]]:
        return [each for each in (self.own_token, self.access) if isinstance(each, Watched)]

    @property
    def token_digests(self) -> list[bytes]:
        return [self._own_digest, *(self.access.value if self.access else ())]

    @property
    def page_key(self) -> str:
        """Shows the page and the metrics, and nothing else. So unlike a token it can be printed."""
        return hmac.digest(self._own_digest, b"page", "sha256")[:16].hex()

    @property
    def _own_digest(self) -> bytes:
        own = self.own_token
        return digest(own.value if isinstance(own, Watched) else own)

    def grant_of(self, token_digest: bytes) -> Grant:
        if self.is_open or token_digest == self._own_digest:
            return FULL_ACCESS
        if self.access and (grant := self.access.value.get(token_digest)):
            return grant
        raise Unknown(f"the token is {'missing' if token_digest == digest('') else 'wrong'}")

    def check(self, token_digest: bytes, role: Role, *jobs: str) -> Grant:
        grant = self.grant_of(token_digest)
        if grant.role < role:
            raise Forbidden(
                f"the token {grant.name} has the role {grant.role.name.lower()}, "
                f"and this needs {role.name.lower()}"
            )
        for job in jobs:
            if not grant.covers(job):
                quoted = clipped(repr(job), _QUOTED_LENGTH)
                raise Forbidden(f"the token {grant.name} does not cover the job {quoted}")
        return grant

    def log_refusal(self, peer: str | None, refusal: Unknown | Forbidden) -> None:
        if time.monotonic() - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            logger.warning("refused a request%s: %s", f" from {peer}" if peer else "", refusal)


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
