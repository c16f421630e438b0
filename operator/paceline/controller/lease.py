"""Leader election on a Lease, so that only one operator acts.

No clocks are compared. A standby counts from when it last saw the Lease change, and the leader
from when it sent its last renewal, so the leader always stops first. The client library's elector
gives up at the first outage of the API server, which would cost a lone operator its telemetry.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from paceline import kube
from paceline.api.base import GROUP, Manifest
from paceline.kube import ApiError, Kube

log = logging.getLogger(__name__)

LEADER_LABEL = f"{GROUP}/leader"
DURATION_S, _ACTS_FOR_S, _RENEWED_EVERY_S, _POLLED_EVERY_S = 10, 7.0, 2.0, 1.0
_ANSWER_S = 3.0


class LeaseLostError(Exception):
    pass


class Lease:
    def __init__(
        self,
        api: Kube,
        namespace: str,
        name: str,
        identity: str,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """The connection must be its own, so that no queue of writes delays a renewal."""
        self._api, self._namespace, self._name = api, namespace, name
        self._identity, self._clock = identity, clock
        self._held_until, self._released = -1.0, False
        self._seen: Manifest | None = None
        self._changed_at = clock()
        self.leader_is_alive = False
        """Another operator has been seen to renew it, so this one is a standby."""

    @property
    def held(self) -> bool:
        return not self._released and self._clock() < self._held_until

    @property
    def expired(self) -> bool:
        """For so long that a standby may have taken it."""
        return self._released or self._clock() > self._held_until + DURATION_S - _ACTS_FOR_S

    async def acquire(self) -> None:
        """Raises ApiError if the operator lacks the right to."""
        while True:
            try:
                if await self.try_to_hold():
                    return log.info("Leading, as the holder of the Lease %s.", self._name)
            except ApiError as error:
                if error.status == 403:
                    raise
                log.debug("The Lease could not be taken: %s", error)
            await asyncio.sleep(_POLLED_EVERY_S)

    async def keep_renewing(self) -> None:
        while not self._released:
            # Counted from here, so that one answer that comes late does not let it lapse.
            due = self._clock() + _RENEWED_EVERY_S
            try:
                if not await self.try_to_hold():
                    raise LeaseLostError(f"{self._holder} has taken over the Lease {self._name}")
            except ApiError as error:
                log.warning(
                    "The Lease was not renewed, so the operator will stop acting: %s", error
                )
            await asyncio.sleep(due - self._clock())

    async def release(self) -> None:
        """Stops all writes, and spares the next leader the wait."""
        was_held, self._released = self.held, True
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_ANSWER_S):
                body = await self._read() if was_held else None
                if body and self._holder == self._identity:
                    await self._api.update(kube.LEASES, {**body, "spec": {}})

    async def try_to_hold(self) -> bool:
        try:
            async with asyncio.timeout(_ANSWER_S):
                return await self._take_or_renew()
        except TimeoutError:
            raise ApiError(None, f"no answer from the API server in {_ANSWER_S:g} s") from None

    async def label_leader(self) -> None:
        """The Service selects by this label. A leader that was killed still has it."""
        labelled = await self._api.list_all(
            kube.PODS, f"{LEADER_LABEL}={self._name}", self._namespace
        )
        wanted: dict[str, str | None] = {pod["metadata"]["name"]: None for pod in labelled["items"]}
        for name, value in (wanted | {self._identity: self._name}).items():
            pod = {"metadata": {"namespace": self._namespace, "name": name}}
            await self._api.patch(kube.PODS, pod, {"metadata": {"labels": {LEADER_LABEL: value}}})

    @property
    def _holder(self) -> str:
        return str(self._seen.get("holderIdentity", "")) if self._seen else ""

    async def _read(self) -> Manifest | None:
        """A deleted Lease may still have a holder, so what was last seen of it stands."""
        body = await self._api.get(kube.LEASES, self._namespace, self._name)
        if body and (spec := body.get("spec", {})) != self._seen:
            self.leader_is_alive = self._seen is not None and bool(spec.get("holderIdentity"))
            self._seen, self._changed_at = spec, self._clock()
        return body

    async def _take_or_renew(self) -> bool:
        body = await self._read()
        if self._holder not in ("", self._identity):
            self._held_until = -1.0
            if self._clock() - self._changed_at < DURATION_S:
                return False
        if self._released:
            return True
        sent_at, renewed = self._clock(), f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}Z"
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": DURATION_S,
            "renewTime": renewed,
        }
        metadata = body["metadata"] if body else {"namespace": self._namespace, "name": self._name}
        # Either write fails if another operator's came first.
        write = self._api.update if body else self._api.create
        await write(kube.LEASES, {"metadata": metadata, "spec": spec})
        self._seen, self._held_until = spec, sent_at + _ACTS_FOR_S
        return True
