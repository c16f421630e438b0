"""The kernel's resilient next-hop groups, through `ip`. pyroute2 has no next-hop objects."""

import json
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from paceline.api.base import Manifest
from paceline.wire.paths import Misconfiguration

_BUSY_WITHIN_S = 1.0


class RouteError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.problem = Misconfiguration(reason, message)


@dataclass(frozen=True, kw_only=True)
class Group:
    id: int
    members: tuple[tuple[int, int], ...]
    """Each next hop, with its weight."""
    buckets: int
    """0 unless it is resilient."""
    idle_timer: int = 0
    unbalanced_timer: int = 0

    def remains_of(self, written: "Group") -> bool:
        """Whether it is that one, but for members whose links have gone down."""
        same_timers = replace(self, members=()) == replace(written, members=())
        return same_timers and set(self.members) <= set(written.members)

    @property
    def command(self) -> str:
        members = "/".join(f"{hop},{weight}" for hop, weight in self.members)
        return (
            f"nexthop replace id {self.id} group {members} type resilient buckets {self.buckets} "
            f"idle_timer {self.idle_timer} unbalanced_timer {self.unbalanced_timer}"
        )


@dataclass(frozen=True)
class Table:
    groups: Mapping[int, Group]
    devices: Mapping[int, str]
    """Of each single next hop. One whose link goes down is deleted, from its groups too."""


def read_table() -> Table:
    entries = json.loads(_ip(["nexthop list"]) or "[]")
    return Table(
        groups={entry["id"]: _group(entry) for entry in entries if "group" in entry},
        devices={entry["id"]: entry.get("dev", "") for entry in entries if "group" not in entry},
    )


def replace_groups(groups: Iterable[Group]) -> None:
    """In order, as far as the first that fails."""
    _ip(group.command for group in groups)


def busy_buckets(groups: Iterable[int]) -> Iterator[tuple[int, int, int]]:
    """Group, index and next hop. Only forwarded packets leave a trace, not the host's own."""
    for listing in _ip(f"nexthop bucket list id {group}" for group in groups).splitlines():
        for entry in json.loads(listing):
            if (bucket := entry["bucket"])["idle_time"] < _BUSY_WITHIN_S:
                yield entry["id"], bucket["index"], bucket["nhid"]


def _group(entry: Manifest) -> Group:
    resilient = entry.get("resilient_args", {})
    return Group(
        id=entry["id"],
        members=tuple((member["id"], member.get("weight", 1)) for member in entry["group"]),
        buckets=resilient.get("buckets", 0),
        idle_timer=round(resilient.get("idle_timer", 0)),
        unbalanced_timer=round(resilient.get("unbalanced_timer", 0)),
    )


def _ip(commands: Iterable[str]) -> str:
    if not (script := "".join(f"{command}\n" for command in commands)):
        return ""
    try:
        done = subprocess.run(
            ["ip", "-json", "-batch", "-"],
            input=script,
            capture_output=True,
            text=True,
            timeout=10,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RouteError("RouteError", f"the agent cannot run iproute2's ip: {error}") from None
    if done.returncode:
        raise RouteError("RouteError", f"ip fails: {done.stderr.partition(chr(10))[0].rstrip('.')}")
    return done.stdout
