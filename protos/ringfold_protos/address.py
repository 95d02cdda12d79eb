"""Network addresses as users write them."""

import functools
import ipaddress
import re
from dataclasses import dataclass

from ringfold_protos.limits import MAX_ADDRESSES

DEFAULT_PORT = 7470

_HOST_NAME = re.compile(r"(?!.{254})\w[\w-]{0,62}(\.\w[\w-]{0,62})*\.?", re.ASCII)


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> "Address":
        """Reads `host`, `host:port`, `[v6]:port` or a bare IPv6 address."""
        written = text.strip()
        if bracketed := re.fullmatch(r"\[([^\]]*)\](?::(.*))?", written):
            host, port = bracketed.groups()
        elif written.count(":") == 1:
            host, port = written.split(":")
        else:
            host, port = written, None
        is_name = _HOST_NAME.fullmatch(host) and not re.fullmatch(r"[\d.]+", host)
        if not is_name and _ip(host) is None:
            raise ValueError(f"{text!r} is not an address: write HOST, HOST:PORT or [IPV6]:PORT")
        if port is None:
            return cls(host, default_port)
        if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
            raise ValueError(f"{text!r} is not an address: its port must be from 0 to 65535")
        return cls(host, int(port))

    @property
    def is_loopback(self) -> bool:
        ip = _ip(self.host)
        return ip.is_loopback if ip else self.host.lower().rstrip(".") == "localhost"

    @property
    def is_wildcard(self) -> bool:
        ip = _ip(self.host)
        return ip is not None and ip.is_unspecified

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Addresses(tuple[Address, ...]):
    """Those of coordinators that share a store, or of etcd's members."""

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> "Addresses":
        """Reads one or more, with commas between them."""
        if len(parts := text.split(",")) > MAX_ADDRESSES:
            raise ValueError(f"{len(parts)} addresses are over the limit of {MAX_ADDRESSES}")
        return cls(dict.fromkeys(Address.parse(part, default_port) for part in parts))

    def __str__(self) -> str:
        return ",".join(map(str, self))


@functools.lru_cache(maxsize=1024)
def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
