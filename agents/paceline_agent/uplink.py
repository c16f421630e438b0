"""The agent's HTTPS connection to the operator."""

import logging
import ssl
from pathlib import Path

import httpx

from paceline.api.orders import Reply
from paceline.telemetry.codec import encode_report
from paceline.wire.channels import REPORT_ROUTE
from paceline.wire.reports import Report
from paceline_agent import metrics

log = logging.getLogger(__name__)

_TIMEOUT = httpx.Timeout(5.0, connect=2.0)


class Uplink:
    def __init__(self, operator_url: str, ca_file: Path, token_file: Path) -> None:
        self._url, self._ca_file, self._token_file = operator_url, ca_file, token_file
        self._client: httpx.Client | None = None
        self._last_problem: str | None = None

    def send(self, report: Report) -> Reply | None:
        """None unless the operator took it. An outage is logged once, not every second."""
        reply, problem = None, ""
        try:
            reply = Reply.model_validate_json(self._post(report))
        except (httpx.HTTPError, OSError, ValueError) as error:
            problem = str(error) or type(error).__name__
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

    def _post(self, report: Report) -> bytes:
        self._client = self._client or httpx.Client(
            base_url=self._url,
            verify=ssl.create_default_context(cafile=self._ca_file),
            timeout=_TIMEOUT,
            trust_env=False,  # the token must not pass through a proxy
        )
        token = self._token_file.read_text().strip()  # the kubelet rotates it
        response = self._client.post(
            REPORT_ROUTE,
            content=encode_report(report),
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        )
        if not response.is_success:
            raise httpx.HTTPError(f"{response.status_code}, {response.text[:200]}")
        return response.content
