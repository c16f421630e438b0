"""Evaluates the policies' queries in the background. A job's turn never waits for Prometheus."""

import asyncio
import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
from prometheus_api_client.exceptions import PrometheusApiClientException
from prometheus_api_client.prometheus_connect import PrometheusConnect
from urllib3.util import Retry

from paceline.api.account import Answer, Reading
from paceline.api.policy import Query
from paceline.api.queries import expand, unknown_placeholder

_THREADS = 8
_USED_FOR = 3
"""An answer is used for this many of its periods."""
_FORGOTTEN_AFTER_S = 600
_DETAIL_LENGTH, _MOST_SERIES = 200, 256
_MATCHES_NOTHING = r"[^\s\S]"


Series = Sequence[tuple[Mapping[str, str], float]]
"""Each one's labels and value."""


def any_of(names: Sequence[str]) -> str:
    """A pattern for `=~`. An empty one would match every series that lacks the label."""
    return "|".join(re.sub(r"[^-\w]", r"\\\g<0>", name) for name in names) or _MATCHES_NOTHING


@dataclass(frozen=True)
class PrometheusSettings:
    url: str | None = None
    credentials: Path | None = None
    """A folder that may hold `token` and `ca.crt`. They are read anew for each query."""
    timeout_s: float = 5.0


@dataclass
class _Known:
    asked_at: float = -math.inf
    answered_at: float = -math.inf
    answer: tuple[Answer, str] = Answer.UNKNOWN, ""
    series: Series = ()
    task: asyncio.Task[None] | None = None


class Prometheus:
    PROBE = Query(name="probe", query="vector(1)")

    def __init__(self, settings: PrometheusSettings) -> None:
        self._settings = settings
        self._threads = ThreadPoolExecutor(_THREADS, "promql")
        self._known: dict[str, _Known] = {}

    def latest(self, query: Query, values: Mapping[str, str], period_s: float) -> Reading | None:
        """None until there is a fresh answer. Jobs that ask the same thing share it."""
        if mistake := unknown_placeholder(query.query):
            return Reading(name=query.name, answer=Answer.UNKNOWN, detail=mistake.rstrip("."))
        if not (known := self._fresh(expand(query.query, values), period_s)):
            return None
        answer, detail = known.answer
        return Reading(name=query.name, answer=answer, detail=detail[:_DETAIL_LENGTH])

    def latest_series(self, text: str, period_s: float) -> Series:
        known = self._fresh(text, period_s) if self._settings.url else None
        return known.series if known else ()

    def _fresh(self, text: str, period_s: float) -> _Known | None:
        now = time.monotonic()
        if text not in self._known:
            recent = {t: k for t, k in self._known.items() if now - k.asked_at < _FORGOTTEN_AFTER_S}
            self._known = recent | {text: _Known()}
        known = self._known[text]
        if now - known.asked_at >= period_s and (known.task is None or known.task.done()):
            known.asked_at, known.task = now, asyncio.create_task(self._refresh(text, known))
        is_stale = now - known.answered_at > _USED_FOR * period_s + self._settings.timeout_s
        return None if is_stale else known

    async def evaluate(self, text: str) -> tuple[Answer, str]:
        return (await self._evaluated(text))[0]

    async def _evaluated(self, text: str) -> tuple[tuple[Answer, str], Series]:
        """What it says of an error names no address, since tenants read it."""
        if not self._settings.url:
            return (Answer.UNKNOWN, "the chart's prometheus.url is not set"), ()
        asked = asyncio.get_running_loop().run_in_executor(self._threads, self._ask, text)
        try:
            return _answer(await asyncio.wait_for(asked, self._settings.timeout_s))
        except (TimeoutError, requests.Timeout):
            why = f"Prometheus gave no answer within {self._settings.timeout_s:g} s"
        except requests.exceptions.SSLError:
            why = "Prometheus's certificate is not trusted"
        except PrometheusApiClientException as error:
            why = _refusal(str(error))
        except (ValueError, LookupError, TypeError):
            why = "the answer is not that of a Prometheus"
        except OSError:
            why = "Prometheus cannot be reached"
        return (Answer.UNKNOWN, why), ()

    async def _refresh(self, text: str, known: _Known) -> None:
        known.answer, known.series = await self._evaluated(text)
        known.answered_at = time.monotonic()

    def _ask(self, text: str) -> Any:
        settings, headers, session = self._settings, {}, requests.Session()
        if folder := settings.credentials:
            if (folder / "token").exists():
                headers["Authorization"] = f"Bearer {(folder / 'token').read_text().strip()}"
            if (folder / "ca.crt").exists():
                session.verify = str(folder / "ca.crt")
        url, retry = (settings.url or "").rstrip("/"), Retry(0, read=False)
        with PrometheusConnect(url, headers, retry=retry, session=session) as client:
            limits = {"timeout": f"{settings.timeout_s:g}"}
            return client.custom_query(text, limits, timeout=settings.timeout_s)


def _answer(result: Any) -> tuple[tuple[Answer, str], Series]:
    if not result:
        return (Answer.EMPTY, ""), ()
    if not all(isinstance(series, dict) and "value" in series for series in result):
        return (Answer.UNKNOWN, "it must return an instant vector, as `up == 0` does"), ()
    values = [(series["metric"], float(series["value"][1])) for series in result]
    if not (real := [(labels, value) for labels, value in values if not math.isnan(value)]):
        return (Answer.UNKNOWN, "it returned NaN"), ()
    labels, value = real[0]
    name = labels.pop("__name__", "")
    selector = ", ".join(f"{key}={json.dumps(text)}" for key, text in labels.items())
    more = f" (1 of {len(real)} series)" * (len(real) > 1)
    kept = [series for series in real[:_MOST_SERIES] if math.isfinite(series[1])]
    return (Answer.SERIES, f"{value:.3g}{more}: {name}{{{selector}}}"), kept


def _refusal(error: str) -> str:
    """The client puts the status and the body's repr into one text."""
    status = re.search(r"\d{3}", error)
    cause = re.search(r'"errorType":"bad_data","error":"(.*)"', error)
    why = ": " + cause[1].replace("\\", "") if cause else ""
    return f"Prometheus answered {status[0] if status else 'with an error'}{why}"
