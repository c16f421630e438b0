"""Ties a report's token to the node that it came from."""

import hashlib
import time

from paceline.kube import TOKEN_REVIEWS, Kube
from paceline.wire.channels import TOKEN_AUDIENCE

_NODE_CLAIM = "authentication.kubernetes.io/node-name"
_TRUSTED_FOR_S = 60.0


class NodeAuthenticator:
    def __init__(self, kube: Kube, agent_user: str) -> None:
        self._kube, self._agent_user = kube, agent_user
        self._nodes: dict[bytes, tuple[str, float]] = {}

    async def __call__(self, token: str) -> str | None:
        """The node of the agent pod that the token was issued to; None for any other token."""
        key, now = hashlib.sha256(token.encode(errors="replace")).digest(), time.monotonic()
        known_node, until = self._nodes.get(key, (None, 0.0))
        if now < until:
            return known_node

        review = {"spec": {"token": token, "audiences": [TOKEN_AUDIENCE]}}
        status = (await self._kube.create(TOKEN_REVIEWS, review))["status"]
        user = status.get("user", {})
        nodes: list[str] = user.get("extra", {}).get(_NODE_CLAIM, [])
        if not (
            status.get("authenticated")
            and TOKEN_AUDIENCE in status.get("audiences", [])
            and user.get("username") == self._agent_user
            and nodes
        ):
            return None
        self._nodes = {k: entry for k, entry in self._nodes.items() if now < entry[1]}
        self._nodes[key] = nodes[0], now + _TRUSTED_FOR_S
        return nodes[0]
