"""Where etcd is, and how to log in. The variables are those of etcdctl."""

import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ringfold_protos.address import Addresses
from ringfold_server.storage.store import StoreError

_CLIENT_PORT = 2379
_FILES = "ETCDCTL_CACERT", "ETCDCTL_KEY", "ETCDCTL_CERT"


@dataclass(frozen=True)
class EtcdSettings:
    members: Addresses
    prefix: str
    files: tuple[Path | None, ...] = (None, None, None)
    """The authorities, the client's key and its certificate. Any of them turns TLS on."""
    user: str = ""
    password: str = field(default="", repr=False)

    @classmethod
    def parse(cls, url: str, variables: Mapping[str, str]) -> "EtcdSettings":
        if "@" in url:  # The error must not quote it.
            raise StoreError(
                "--store takes no user or password, which every user of this host could read: "
                "set ETCDCTL_USER and ETCDCTL_PASSWORD"
            )
        parts = re.fullmatch(r"etcd://([^/]+)((?:/[\w.-]+)+)/?", url.strip(), re.ASCII)
        if parts is None:
            raise StoreError(
                f"--store is {url!r:.200}: write etcd://HOST:PORT[,HOST:PORT]/PREFIX, with "
                "letters, digits and any of . _ - / in the prefix"
            )
        try:
            members = Addresses.parse(parts[1], _CLIENT_PORT)
        except ValueError as error:
            raise StoreError(f"--store: {error}") from None
        files = tuple(
            Path(variables[name]).expanduser() if variables.get(name) else None for name in _FILES
        )
        if (files[1] is None) != (files[2] is None):
            raise StoreError("ETCDCTL_CERT and ETCDCTL_KEY go together")
        is_allowed = variables.get("ETCDCTL_INSECURE_TRANSPORT", "").lower() in ("1", "true")
        if not (any(files) or is_allowed or all(member.is_loopback for member in members)):
            raise StoreError(
                f"the store holds the runs' secrets, which would reach {members} in clear text. "
                "Set ETCDCTL_CACERT to use TLS, or ETCDCTL_INSECURE_TRANSPORT=true if nobody else "
                "can reach that network"
            )
        user, password = variables.get("ETCDCTL_USER", ""), variables.get("ETCDCTL_PASSWORD", "")
        if not password:
            user, _, password = user.partition(":")
        if bool(user) != bool(password):
            raise StoreError("set both ETCDCTL_USER and ETCDCTL_PASSWORD, or neither")
        settings = cls(members, parts[2], files, user, password)
        settings.read_files()
        if files[1] and files[2]:
            try:
                ssl.create_default_context().load_cert_chain(files[2], files[1], password="")
            except OSError:
                raise StoreError("ETCDCTL_KEY is not the unencrypted key of ETCDCTL_CERT") from None
        return settings

    def read_files(self) -> list[bytes | None]:
        """Each new connection reads them, and so follows a renewal."""

        def read(name: str, path: Path) -> bytes:
            try:
                text = path.read_bytes()
            except OSError as error:
                raise StoreError(f"{name} names {str(path)!r}: {error.strerror}") from None
            if b"-----BEGIN " not in text:
                raise StoreError(f"{name} names {str(path)!r}, which is no PEM file")
            return text

        named = zip(_FILES, self.files, strict=True)
        return [read(name, path) if path else None for name, path in named]

    def __str__(self) -> str:
        return f"etcd://{self.members}{self.prefix}"
