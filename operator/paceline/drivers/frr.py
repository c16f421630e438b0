"""The `frr` driver: each spine tells the leaves, by BGP, how much traffic it wants.

It owns the `set` lines of one route-map entry on each spine, which the administrator leaves empty.
So the original state is known without being stored, and no other line is ever touched.
"""

import asyncio
import json
import shlex
from collections.abc import Awaitable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import asyncssh

from paceline.api.fabric import FabricSpec, Switch
from paceline.api.paths import FULL_WEIGHT, PathPlan
from paceline.drivers.base import DriverError

T = TypeVar("T")

MARK = "paceline"
_BANDWIDTH = "extcommunity bandwidth"
# A bandwidth of 0 would put the leaves back on plain ECMP. A longer path also stays as a spare.
_DRAIN = "as-path prepend last-as 3"
_TIMEOUT_S = 8.0


@dataclass(frozen=True)
class _Entry:
    sequence: int
    settings: frozenset[str]


class FrrDriver:
    recheck_s = 5.0

    def __init__(self, spec: FabricSpec, credentials: Path, allowed: Collection[str]) -> None:
        self._switches = {path.name: path.frr for path in spec.paths if path.frr}
        self._credentials, self._allowed = credentials, allowed
        self._connections: dict[Switch, asyncssh.SSHClientConnection] = {}

    async def apply(self, plan: PathPlan) -> None:
        """A plan is begun only if every spine can be read. Restoring does all that it can."""
        wanted = self._settings(plan)
        if not plan.empty:
            await _all(map(self._read, wanted))
        await _all(self._edit(switch, settings) for switch, settings in wanted.items())

    async def in_force(self, plan: PathPlan) -> bool:
        wanted = self._settings(plan)
        entries = await _all(map(self._read, wanted))
        return [entry.settings for entry in entries] == list(wanted.values())

    def commands(self, plan: PathPlan) -> list[str]:
        return [
            f"on {switch.address}, in route-map {switch.route_map}: set {setting}"
            for switch, settings in self._settings(plan).items()
            for setting in settings
        ]

    async def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def _settings(self, plan: PathPlan) -> dict[Switch, frozenset[str]]:
        weights = {switch: plan.weight(path) for path, switch in self._switches.items()}
        # Leaves weigh their paths only if every one of them states a bandwidth.
        weighted = any(0 < weight < FULL_WEIGHT for weight in weights.values())
        return {
            switch: frozenset([f"{_BANDWIDTH} {weight}"] * weighted if weight else [_DRAIN])
            for switch, weight in weights.items()
        }

    async def _edit(self, switch: Switch, wanted: frozenset[str]) -> None:
        entry = await self._read(switch)
        if entry.settings != wanted:
            await self._vtysh(
                switch,
                "configure terminal",
                f"route-map {switch.route_map} permit {entry.sequence}",
                *(f"no set {setting}" for setting in entry.settings - wanted),
                *(f"set {setting}" for setting in wanted - entry.settings),
            )

    async def _read(self, switch: Switch) -> _Entry:
        name, where = switch.route_map, f"Route map {switch.route_map} on {switch.address}"
        output = await self._vtysh(switch, f"show route-map {name} json", "show bgp neighbors json")
        try:
            *maps, neighbours = _json_documents(output)
            of_bgp = (each.get("bgpd") or each.get("BGP", {}) for each in maps)  # FRR 10, or older
            rules = (rule for each in of_bgp for rule in each.get(name, {}).get("rules", ()))
            marked = [r for r in rules if (r.get("description"), r["type"]) == (MARK, "permit")]
            entries = [_Entry(r["sequenceNumber"], frozenset(r["setClauses"])) for r in marked]
            in_use = name in _outbound_maps(neighbours.values())
        except (ValueError, LookupError, TypeError, AttributeError):
            message = f"{switch.address} does not answer as FRR does: {output[:200]!r}"
            raise DriverError("SwitchError", message) from None

        if len(entries) != 1:
            message = f"{where} needs one permit entry with the description `{MARK}`."
            raise DriverError("MissingRouteMap", message)
        if any(s != _DRAIN and not s.startswith(_BANDWIDTH) for s in entries[0].settings):
            message = f"{where} has `set` lines of its own in the `{MARK}` entry."
            raise DriverError("MissingRouteMap", message)
        if not in_use:
            raise DriverError("MissingRouteMap", f"{where} is outbound to no BGP neighbour.")
        return entries[0]

    async def _vtysh(self, switch: Switch, *lines: str) -> str:
        command = shlex.join(["vtysh", *(word for line in lines for word in ("-c", line))])
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                if switch not in self._connections:
                    self._connections[switch] = await self._connect(switch)
                done = await self._connections[switch].run(command)
        except (asyncssh.Error, OSError) as error:
            if broken := self._connections.pop(switch, None):
                broken.abort()
            cause = str(error) or f"no answer in {_TIMEOUT_S:g} s"
            raise DriverError("Unreachable", f"Cannot reach {switch.address}: {cause}") from None
        if done.exit_status:
            said = f"{done.stdout!s}{done.stderr!s}".strip()[:200]
            raise DriverError("SwitchError", f"vtysh fails on {switch.address}: {said}")
        return str(done.stdout)

    async def _connect(self, switch: Switch) -> asyncssh.SSHClientConnection:
        if not {switch.host, switch.address} & set(self._allowed):
            message = f"The chart's drivers.frr.allow does not list {switch.address}."
            raise DriverError("NotAllowed", message)
        try:
            user = (self._credentials / "username").read_text().strip()
            key = asyncssh.read_private_key(self._credentials / "ssh-privatekey")
            known = asyncssh.read_known_hosts(str(self._credentials / "known_hosts"))
        except (OSError, ValueError) as error:
            message = f"The frr Secret needs username, ssh-privatekey and known_hosts: {error}"
            raise DriverError("NoCredentials", message) from None
        return await asyncssh.connect(
            switch.host,
            switch.port,
            username=user,
            client_keys=[key],
            known_hosts=known,
            config=None,
            agent_path=None,
        )


async def _all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Every call runs to its end, before the first error is raised."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if not isinstance(result, BaseException)]


def _json_documents(text: str) -> Sequence[Any]:
    """vtysh prints one for each daemon and command."""
    documents, decoder = [], json.JSONDecoder()
    while text := text.lstrip():
        document, end = decoder.raw_decode(text)
        documents.append(document)
        text = text[end:]
    return documents


def _outbound_maps(neighbours: Iterable[Mapping[str, Any]]) -> set[str]:
    families = (f for neighbour in neighbours for f in neighbour["addressFamilyInfo"].values())
    return {family.get("routeMapForOutgoingAdvertisements") for family in families}
