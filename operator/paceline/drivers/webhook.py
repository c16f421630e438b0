"""The `webhook` driver: one resource at a site's own controller, to PUT, GET and DELETE."""

import asyncio
import ssl
import time
from pathlib import Path

import httpx
from pydantic import ValidationError

from paceline.api.base import Manifest, Model
from paceline.api.fabric import Fabric
from paceline.api.paths import Cut, PathPlan
from paceline.drivers.base import DriverError

_RENEWALS_AN_EXPIRY = 10


class _InForce(Model):
    cuts: frozenset[Cut]


class WebhookDriver:
    recheck_s = 3.0

    def __init__(self, fabric: Fabric, credentials: Path, timeout_s: float = 5.0) -> None:
        assert fabric.spec.webhook
        self._fabric, self._url = fabric, fabric.spec.webhook.url
        self._credentials, self._timeout_s = credentials, timeout_s
        self._client: httpx.AsyncClient | None = None
        self._renew_at = 0.0

    async def apply(self, plan: PathPlan) -> None:
        if plan.empty:
            await self._call("DELETE")
            return
        await self._call("PUT", self._body(plan))
        expiry_s = self._fabric.spec.limits.plan_expiry_seconds
        self._renew_at = time.monotonic() + expiry_s / _RENEWALS_AN_EXPIRY

    async def in_force(self, plan: PathPlan) -> bool:
        try:
            cuts = _InForce.model_validate_json(await self._call("GET")).cuts
        except ValidationError:
            message = f"{self._url} does not answer GET with the cuts in force, as JSON."
            raise DriverError("ControllerError", message) from None
        follows = cuts == set(plan.cuts)
        if follows and not plan.empty and time.monotonic() >= self._renew_at:
            await self.apply(plan)
        return follows

    def commands(self, plan: PathPlan) -> list[str]:
        cuts = ", ".join(cut.model_dump_json() for cut in plan.cuts)
        return [f"PUT {self._url} with the cuts {cuts}"] if cuts else []

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    def _body(self, plan: PathPlan) -> Manifest:
        metadata = self._fabric.metadata
        return {
            "fabric": metadata.name,
            "uid": metadata.uid,
            "generation": plan.generation,
            "expiresInSeconds": self._fabric.spec.limits.plan_expiry_seconds,
            "cuts": [cut.to_manifest() for cut in plan.cuts],
        }

    async def _call(self, method: str, body: Manifest | None = None) -> bytes:
        try:
            token = (self._credentials / "token").read_text().strip()
            self._client = self._client or self._connect()
        except OSError as error:
            message = f"The webhook's Secret needs a token, and any ca.crt in PEM: {error}"
            raise DriverError("NoCredentials", message) from None
        try:
            # httpx's own time-out starts afresh with every byte.
            async with asyncio.timeout(self._timeout_s):
                response = await self._client.request(
                    method, self._url, json=body, headers={"Authorization": f"Bearer {token}"}
                )
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            await self.close()  # the next client reads the CA again
            cause = str(error) or f"no answer in {self._timeout_s:g} s"
            raise DriverError("Unreachable", f"Cannot reach {self._url}: {cause}") from None
        if not response.is_success:
            message = f"{self._url} answers {method} with {response.status_code}."
            raise DriverError("ControllerError", message)
        return response.content

    def _connect(self) -> httpx.AsyncClient:
        ca = self._credentials / "ca.crt"
        trust = ssl.create_default_context(cafile=ca if ca.exists() else None)
        # The token must not pass through a proxy, and httpx follows no redirect.
        return httpx.AsyncClient(verify=trust, timeout=None, trust_env=False)
