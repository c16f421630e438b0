"""Ties a report's token to the node that it came from."""

import asyncio
import base64
import json
import random
import time
from dataclasses import dataclass

from paceline.kube import TOKEN_REVIEWS, ApiError, Kube
from paceline.server.limits import RateLimit
from paceline.wire.channels import TOKEN_AUDIENCE

_NODE_CLAIM = "authentication.kubernetes.io/node-name"
# Spread out, or all agents would be reviewed in the same second, as they were at the start.
_REVIEWED_EVERY_S = 150.0, 300.0
_RETRY_S = 10.0
_REFUSALS_A_SECOND, _REFUSALS_AT_ONCE = 2, 10


class Throttled(Exception):
    """Too many bad tokens have come from one address."""


@dataclass
class _Trust:
    node: str
    expires: float
    """By the wall clock."""
    review_due: float


class NodeAuthenticator:
    def __init__(self, kube: Kube, agent_user: str) -> None:
        self._kube, self._agent_user = kube, agent_user
        self._trusted: dict[str, _Trust] = {}
        self._refusals = RateLimit(_REFUSALS_A_SECOND, _REFUSALS_AT_ONCE)
        self._reviews: set[asyncio.Task[None]] = set()
        self._swept_at = time.monotonic()

    async def __call__(self, token: str, address: str) -> str | None:
        """The node of the agent pod that the token was issued to; None for any other token.

        A known token is reviewed again in the background, so reports outlast the API server.
        """
        trust = self._trusted.get(token)
        if trust and time.time() < trust.expires:
            if (now := time.monotonic()) > trust.review_due:
                trust.review_due = now + _RETRY_S
                self._reviews.add(review := asyncio.create_task(self._review_again(token)))
                review.add_done_callback(self._reviews.discard)
            return trust.node

        if self._refusals.exhausted(address):
            raise Throttled
        if (node := await self._review(token)) is None:
            self._refusals.take(address)
        return node

    async def _review_again(self, token: str) -> None:
        try:
            await self._review(token)
        except ApiError:
            return

    async def _review(self, token: str) -> str | None:
        """The API server has the last word, also on a token that seems expired by this clock."""
        node, (subject, expires) = None, _claims(token)
        if subject == self._agent_user:
            review = {"spec": {"token": token, "audiences": [TOKEN_AUDIENCE]}}
            status = (await self._kube.create(TOKEN_REVIEWS, review))["status"]
            user = status.get("user", {})
            meant_for_us = TOKEN_AUDIENCE in status.get("audiences", ())
            if status.get("authenticated") and meant_for_us and user["username"] == subject:
                node = next(iter(user.get("extra", {}).get(_NODE_CLAIM, ())), None)
        if node is None:
            self._trusted.pop(token, None)
            return None

        now = time.monotonic()
        if now - self._swept_at > _REVIEWED_EVERY_S[1]:
            self._trusted = {
                t: own for t, own in self._trusted.items() if own.review_due > self._swept_at
            }
            self._swept_at = now
        self._trusted[token] = _Trust(node, expires, now + random.uniform(*_REVIEWED_EVERY_S))
        return str(node)


def _claims(token: str) -> tuple[str, float]:
    """Its subject and expiry, unchecked. They only spare the API server a hopeless review."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return str(claims["sub"]), float(claims["exp"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return "", 0
