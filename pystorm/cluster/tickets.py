"""Signed passes that expire: the links that sign a browser in, and the cookies they earn."""

import hmac
import secrets
from dataclasses import dataclass, field

from pystorm.cluster.keys import Keys

FULL, READ_ONLY = "full", "read-only"
LINK_SECS = 600
SESSION_SECS = 7 * 86_400


@dataclass(frozen=True)
class Ticket:
    role: str
    issued: int
    """In milliseconds since 1970."""
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    def signed(self, keys: Keys, purpose: str) -> str:
        text = f"{self.role}.{self.issued}.{self.id}"
        return f"{text}.{keys.sign(f'{purpose} {text}')}"


def site_url(host: str, port: int, secure: bool) -> str:
    host = f"[{host}]" if ":" in host else host
    return f"{'https' if secure else 'http'}://{host}:{port}"


def sign_in_link(keys: Keys, url: str, role: str, now: float) -> str:
    return f"{url}/login?key={Ticket(role, int(now * 1000)).signed(keys, 'link')}"


class Tickets:
    """Checks the tickets of one purpose, and remembers the spent ones until they expire."""

    def __init__(self, keys: Keys, purpose: str, life_secs: float, since: float = 0) -> None:
        """Tickets issued before `since` are refused: nobody knows whether they were spent."""
        self._keys, self._purpose = keys, purpose
        self._life_secs, self._since = life_secs, since
        self._spent: set[Ticket] = set()

    def issue(self, role: str, now: float) -> str:
        return Ticket(role, int(now * 1000)).signed(self._keys, self._purpose)

    def check(self, given: str, now: float) -> Ticket | None:
        text, _, signature = given.rpartition(".")
        if not given.isascii() or not hmac.compare_digest(
            signature, self._keys.sign(f"{self._purpose} {text}")
        ):
            return None
        role, issued, id = text.split(".")
        ticket = Ticket(role, int(issued), id)
        return ticket if self._is_current(ticket, now) and ticket not in self._spent else None

    def spend(self, ticket: Ticket, now: float) -> None:
        self._spent = {each for each in self._spent if self._is_current(each, now)} | {ticket}

    def _is_current(self, ticket: Ticket, now: float) -> bool:
        return ticket.issued >= int(max(self._since, now - self._life_secs) * 1000)
