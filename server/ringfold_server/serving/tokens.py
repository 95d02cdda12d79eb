"""What each token allows, and the access file that says so."""

import enum
import fnmatch
import re
import tomllib
from dataclasses import dataclass
from typing import Any

from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol.trust import digest
from ringfold_protos.text import clipped, decoded, printable


class Role(enum.IntEnum):
    """Each may do all that those before it may."""

    READ = 1
    JOIN = 2
    ADMIN = 3


@dataclass(frozen=True)
class Grant:
    role: Role
    jobs: tuple[str, ...] = ("*",)
    """Patterns for the names of jobs, as a shell has them."""
    name: str = ""
    """That of its table in the access file."""

    def covers(self, job: str) -> bool:
        return any(fnmatch.fnmatchcase(job, pattern) for pattern in self.jobs)

    @property
    def operator(self) -> str:
        """What errors and the history call whoever uses it for a command."""
        return f"an operator (token {self.name})" if self.name else "an operator"


FULL_ACCESS = Grant(Role.ADMIN)

Grants = dict[bytes, Grant]
"""By the digest of the token. The time of a look-up can tell only of that digest."""

_ROLES = {role.name.lower(): role for role in Role}
_KEYS = ("sha256", "jobs", "role")
_LONGEST_ERROR = 300
_SPARE = 2000
_DIGEST = re.compile(r"""sha256["']?\s*+=\s*+["']++[0-9a-fA-F]{64}""")
_USUAL_PARTS = re.compile(r"tokens\s*+\.|\.\s*+(?:sha256|jobs|role)\s*+=")
# A string that is never closed matches too, which keeps the search linear.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\[\s\S]|[^"\\]|""?(?=[^"]))*+"{0,5}|"(?:\\.|[^"\\\n])*+"?'
    r"|'''(?:[^']|''?(?=[^']))*+'{0,5}|'[^'\n]*+'?|#.*+"
)


def parse_access_file(content: bytes) -> Grants:
    """No error quotes a value, in case someone has put a token itself there."""
    _check_is_cheap(text := decoded(content))
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise RingfoldError(f"it is not TOML: {clipped(str(error), _LONGEST_ERROR)}") from None
    if not isinstance(document.get("tokens"), dict) or len(document) > 1:
        raise RingfoldError("it must hold a table [tokens.NAME] for each token, and nothing else")
    grants: Grants = {}
    for key, table in document["tokens"].items():
        name = printable(clipped(key, 64))
        token, grant = _parse_table(name, table)
        if token in grants:
            raise RingfoldError(f"[tokens.{name}] has the sha256 of [tokens.{grants[token].name}]")
        grants[token] = grant
    return grants


def _check_is_cheap(text: str) -> None:
    """tomllib takes about a kilobyte for each table, and the square of a dotted key's length."""
    text = _STRING_OR_COMMENT.sub(lambda found: "" if found[0][0] == "#" else found[0], text)
    bare = _STRING_OR_COMMENT.sub("'", text)
    if re.search(r"\.(?:[^.=,\]\n]*+\.){3}", bare):
        raise RingfoldError("a key has more parts than tokens.NAME.role")
    if re.search(r"[=,\[]\s*+[-+0-9][\w.:+-]{100}", bare):
        raise RingfoldError("it holds a very long number, where every value is text")
    tokens = len(_DIGEST.findall(text))
    costly = _USUAL_PARTS.sub("", bare)
    if sum(map(costly.count, "[{.")) > 3 * tokens + _SPARE or bare.count("=") > 4 * tokens + _SPARE:
        raise RingfoldError("it has far more tables and keys than its tokens need")
    if bare.count(",") > bare.count("'") + 2 * tokens + _SPARE:
        raise RingfoldError("it has far more values than names of jobs")


def _parse_table(name: str, table: Any) -> tuple[bytes, Grant]:
    def complaint(problem: str) -> RingfoldError:
        return RingfoldError(f"in [tokens.{name}], {problem}")

    if not isinstance(table, dict) or table.keys() != set(_KEYS):
        raise complaint("the keys must be sha256, jobs and role")
    sha256, jobs, role = (table[key] for key in _KEYS)
    if not isinstance(sha256, str) or not re.fullmatch(r"[0-9a-fA-F]{64}", sha256):
        raise complaint("sha256 must be the token's SHA-256, as 64 hexadecimal digits")
    if bytes.fromhex(sha256) == digest(""):
        raise complaint("sha256 is that of an empty token")
    if not isinstance(jobs, list) or not all(isinstance(each, str) for each in jobs):
        raise complaint('jobs must be a list of names or patterns, such as ["a-*"]')
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise complaint('role must be "read", "join" or "admin"')
    return bytes.fromhex(sha256), Grant(_ROLES[role.lower()], tuple(jobs), name)
