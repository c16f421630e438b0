"""The agent's HTTPS connection to the operator."""

import logging
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path

import httpx

from paceline.api.orders import Reply
from paceline.telemetry.codec import encode_report
from paceline.wire.channels import REPORT_ROUTE
from paceline.wire.reports import Report
from paceline_agent import metrics

log = logging.getLogger(__name__)

_TIMEOUT = httpx.Timeout(5.0, connect=0.9)
_GIVE_UP_UNACKNOWLEDGED = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000


class Uplink:
    def __init__(self, operator_url: str, ca_file: Path, token_file: Path) -> None:
        self._url, self._ca_file, self._token_file = operator_url, ca_file, token_file
        self._client: httpx.Client | None = None
        self._last_problem: str | None = None
        self._failures = 0

    def send(self, report: Report, detours: Sequence[str] = ()) -> Reply | None:
        """None unless the operator took it. An outage is logged once, not every second.

        The way to the operator may itself hash onto a dead path, every time. So after a failure,
        the source addresses in `detours` take turns with the usual one, for another hash.
        """
        reply, problem = None, ""
        try:
            source = (None, *detours)[self._failures % (1 + len(detours))]
            self._client = self._client or self._connect(source)
            reply = Reply.model_validate_json(self._post(self._client, report))
            self._failures = 0
        except (httpx.HTTPError, OSError, ValueError) as error:
            problem = str(error) or type(error).__name__
            self._failures += 1
            if self._client:
                self._client.close()
            self._client = None  # the next one reads the CA again, in case it was replaced

        if problem and problem != self._last_problem:
            log.warning("Cannot report to %s, and will keep trying: %s", self._url, problem)
        elif problem != self._last_problem:
            log.info("Reporting to %s", self._url)
        self._last_problem = problem
        metrics.REPORTS.labels("failed" if problem else "delivered").inc()
        return reply

    def _connect(self, source: str | None) -> httpx.Client:
        return httpx.Client(
            base_url=self._url,
            transport=httpx.HTTPTransport(
                verify=ssl.create_default_context(cafile=self._ca_file),
                socket_options=[_GIVE_UP_UNACKNOWLEDGED],
                local_address=source,
            ),
            timeout=_TIMEOUT,
            trust_env=False,  # the token must not pass through a proxy
        )

    def _post(self, client: httpx.Client, report: Report) -> bytes:
        token = self._token_file.read_text().strip()  # the kubelet rotates it
        response = client.post(
            REPORT_ROUTE,
            content=encode_report(report),
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        )
        if not response.is_success:
            raise httpx.HTTPError(f"{response.status_code}, {response.text[:200]}")
        return response.content
