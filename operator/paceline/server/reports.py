"""The HTTPS endpoint that agents report to. It refuses what it can before reading the body."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import Counter, Gauge

from paceline.api.orders import PLAIN_REPLY, Reply
from paceline.kube import ApiError
from paceline.server.auth import Throttled
from paceline.server.limits import RateLimit
from paceline.server.overload import Overloaded, ReportQueue
from paceline.telemetry.codec import decode_report
from paceline.wire.channels import REPORT_ROUTE
from paceline.wire.reports import MAX_REPORT_BYTES, MAX_REPORTS_A_SECOND, Report

REPORTS = Counter("paceline_reports", "Agents' reports, by what became of them.", ["result"])
STRIDE = Gauge(
    "paceline_report_stride",
    "Large jobs report at most one step in this many. It is above 1 while the operator is busy.",
)

_BURST = 20
_RECONNECT_EVERY_S = 10
"""A handshake for every report would keep a busy operator from ever renewing its Lease."""
_TOO_LARGE = 413, "too_large", f"a report may have {MAX_REPORT_BYTES} bytes"

Authenticate = Callable[[str, str], Awaitable[str | None]]
"""Turns a token, and the address that it came from, into a node's name."""


def report_app(
    authenticate: Authenticate,
    receive: Callable[[str, Report], Reply],
    leading: Callable[[], bool] = lambda: True,
) -> web.Application:
    rate, accepted = RateLimit(MAX_REPORTS_A_SECOND, _BURST), REPORTS.labels("accepted")
    plain_reply, reconnections = encode_reply(PLAIN_REPLY), RateLimit(1 / _RECONNECT_EVERY_S, 1)
    queue = ReportQueue()
    STRIDE.set_function(lambda: queue.stride)

    async def handle(request: web.Request) -> web.Response:
        if (request.content_length or 0) > MAX_REPORT_BYTES:
            return _refusal(*_TOO_LARGE)
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        try:
            node = await authenticate(token, request.remote or "") if scheme == "Bearer" else None
        except ApiError:
            return _refusal(503, "unavailable", "the token cannot be checked now")
        except Throttled:
            return _refusal(429, "too_frequent", "too many bad tokens have come from this address")
        if node is None:
            return _refusal(401, "unauthenticated", "only an agent pod's own token may report")
        if not rate.take(node):
            return _refusal(429, "too_frequent", f"at most {MAX_REPORTS_A_SECOND} reports a second")
        try:
            body = await request.read()
            async with queue.turn():
                report = decode_report(body)
        except web.HTTPRequestEntityTooLarge:
            return _refusal(*_TOO_LARGE)
        except (ValueError, web.RequestPayloadError) as error:
            return _refusal(400, "malformed", str(error)[:1000])
        except Overloaded:
            return _refusal(503, "overloaded", "the operator has more reports than it can take")
        reply = receive(node, report)
        if queue.stride > 1:
            reply = reply.replace(stride=queue.stride)
        accepted.inc()
        body = plain_reply if reply is PLAIN_REPLY else encode_reply(reply)
        response = web.Response(body=body, content_type="application/json")
        if not leading() and reconnections.take(node):
            response.force_close()  # so that the agent's next report finds the new leader, if any
        return response

    app = web.Application(client_max_size=MAX_REPORT_BYTES)
    app.router.add_post(REPORT_ROUTE, handle)
    return app


def encode_reply(reply: Reply) -> bytes:
    return reply.model_dump_json(by_alias=True, exclude_none=True).encode()


def _refusal(status: int, result: str, text: str) -> web.Response:
    REPORTS.labels(result).inc()
    return web.Response(status=status, text=text)
