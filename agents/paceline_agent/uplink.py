"""The agent's HTTPS connection to the operator."""

import logging
import socket
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import urllib3
from urllib3.exceptions import HTTPError

from paceline.api.orders import Reply
from paceline.telemetry.codec import REPORT_HEADERS, compress_report
from paceline.wire.channels import REPORT_ROUTE
from paceline.wire.reports import Report
from paceline_agent import metrics

log = logging.getLogger(__name__)

_TIMEOUT = urllib3.Timeout(connect=2.0, read=5.0)


class Uplink:
    def __init__(self, operator_url: str, ca_file: Path, token_file: Path) -> None:
        self._url, self._ca_file, self._token_file = operator_url, ca_file, token_file
        self._pool: urllib3.PoolManager | None = None
        self._last_problem: str | None = None
        self._failures = 0

    def send(self, report: Report, detours: Sequence[str] = ()) -> Reply | None:
        """None unless the operator took it. An outage is logged once, not every second.

        The way to the operator may itself hash onto a dead path, every time. So after a failure,
        the interfaces in `detours` take turns with the usual route.
        """
        reply, problem = None, ""
        try:
            interface = (None, *detours)[self._failures % (1 + len(detours))]
            self._pool = self._pool or self._open(interface)
            reply = Reply.model_validate_json(self._post(self._pool, report))
            self._failures = 0
        except (HTTPError, OSError, ValueError) as error:
            problem = str(error.__cause__ or error) or type(error).__name__
            self._failures += 1
            if self._pool:
                self._pool.clear()
            self._pool = None  # the next one reads the CA again, in case it was replaced

        if problem and problem != self._last_problem:
            log.warning("Cannot report to %s, and will keep trying: %s", self._url, problem)
        elif problem != self._last_problem:
            log.info("Reporting to %s", self._url)
        self._last_problem = problem
        metrics.REPORTS.labels("failed" if problem else "delivered").inc()
        return reply

    def _open(self, interface: str | None) -> urllib3.PoolManager:
        """Not httpx, which sets a socket's options only once it has connected."""
        options: list[tuple[int, int, int | bytes]] = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
        if interface:
            options.append((socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode()))
        return urllib3.PoolManager(
            ca_certs=str(self._ca_file), socket_options=options, timeout=_TIMEOUT, retries=False
        )

    def _post(self, pool: urllib3.PoolManager, report: Report) -> bytes:
        token = self._token_file.read_text().strip()  # the kubelet rotates it
        response = pool.request(
            "POST",
            self._url.rstrip("/") + REPORT_ROUTE,
            body=compress_report(report),
            headers={"Authorization": f"Bearer {token}", **REPORT_HEADERS},
        )
        if response.status != HTTPStatus.OK:
            raise HTTPError(f"{response.status}, {response.data[:200].decode(errors='replace')}")
        return response.data
