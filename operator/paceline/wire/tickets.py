"""The operator's word that a job may use the aggregators. They check it with a shared key."""

import hmac
from dataclasses import astuple, dataclass
from pathlib import Path

_LEAST_KEY_BYTES = 16


class TicketError(ValueError):
    """The message says what is wrong, and repeats nothing secret."""


@dataclass(frozen=True)
class Ticket:
    job_uid: str
    attempt: int
    seats: int
    """One for each node, whose first process speaks for the others."""
    expires: int
    """In seconds since the epoch. It limits joining, and ends no connection."""

    def signed(self, key: bytes) -> str:
        claims = ".".join(map(str, astuple(self)))
        return f"{claims}.{_signature(claims, key)}"

    @classmethod
    def verified(cls, text: str, key: bytes, now: float) -> "Ticket":
        claims, _, signature = text.rpartition(".")
        if not (text.isascii() and hmac.compare_digest(signature, _signature(claims, key))):
            raise TicketError("the ticket was not signed with this aggregator's key")
        job_uid, *numbers = claims.rsplit(".", 3)
        ticket = cls(job_uid, *map(int, numbers))
        if now > ticket.expires:
            raise TicketError("the ticket has expired by this aggregator's clock")
        return ticket


def read_key(file: Path) -> bytes:
    """Read it for each use, so that it can be changed with no restart."""
    try:
        key = file.read_bytes().strip()
    except OSError as error:
        raise TicketError(f"the aggregators' key cannot be read: {error.strerror}") from None
    if len(key) < _LEAST_KEY_BYTES:
        raise TicketError(f"the aggregators' key must have at least {_LEAST_KEY_BYTES} bytes")
    return key


def _signature(claims: str, key: bytes) -> str:
    return hmac.new(key, claims.encode(), "sha256").hexdigest()
