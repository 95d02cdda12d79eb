"""How a token vouches for a coordinator's certificate, as in the joins of kubeadm and k3s.

gRPC has no pre-shared keys, so the coordinator signs a certificate for itself. A client looks at
that certificate, opens a channel that accepts no other, and calls `Introduce`:

    client -> the certificate's SHA-256, a nonce, a hint of its token, and its proof
    coordinator -> its own proof, if the certificate is its own and it knows that token

A proof is an HMAC of the role, the certificate and the nonce, under the token's SHA-256. Whoever
stands between the two must show another certificate, for which neither proof is good. The client
sends its token, and all else, only once it has checked the coordinator's proof.
"""

import hashlib
import hmac
from typing import Literal

SERVER_NAME = "ringfold.invalid"
"""The name in every self-signed certificate. It is reserved, so no user's certificate has it."""
NONCE_BYTES = 16


def digest(token: str) -> bytes:
    """All that an access file and the store hold of a token."""
    return hashlib.sha256(token.encode(errors="backslashreplace")).digest()


def hint(token_digest: bytes) -> bytes:
    """Enough to tell most tokens apart, and too little to confirm a guess of one."""
    return token_digest[:2]


def proof(
    token_digest: bytes, role: Literal["client", "coordinator"], fingerprint: bytes, nonce: bytes
) -> bytes:
    return hmac.digest(token_digest, role.encode() + fingerprint + nonce, "sha256")


def fingerprint(certificate_der: bytes) -> bytes:
    return hashlib.sha256(certificate_der).digest()
