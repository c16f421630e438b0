"""The HTTPS endpoint that agents report to."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import Counter

from paceline.api.orders import Reply
from paceline.kube import ApiError
from paceline.telemetry.codec import decode_report
from paceline.wire.channels import REPORT_ROUTE
from paceline.wire.reports import MAX_REPORT_BYTES, Report

REPORTS = Counter("paceline_reports", "Agents' reports, by what became of them.", ["result"])


def report_app(
    authenticate: Callable[[str], Awaitable[str | None]], receive: Callable[[str, Report], Reply]
) -> web.Application:
    """`authenticate` turns a token into a node's name, with which `receive` gets each report."""

    async def handle(request: web.Request) -> web.Response:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        try:
            node = await authenticate(token) if scheme == "Bearer" and token else None
        except ApiError:
            return _answer(503, "unavailable", "the token cannot be checked now")
        if node is None:
            return _answer(401, "unauthenticated", "only an agent pod's own token may report")
        try:
            report = decode_report(await request.read())
        except web.HTTPRequestEntityTooLarge:
            return _answer(413, "too_large", f"a report may have {MAX_REPORT_BYTES} bytes")
        except ValueError as error:
            return _answer(400, "malformed", str(error)[:1000])
        reply = receive(node, report)
        REPORTS.labels("accepted").inc()
        return web.json_response(reply.to_manifest())

    app = web.Application(client_max_size=MAX_REPORT_BYTES)
    app.router.add_post(REPORT_ROUTE, handle)
    return app


def _answer(status: int, result: str, text: str) -> web.Response:
    REPORTS.labels(result).inc()
    return web.Response(status=status, text=text)
