"""The agent's uplink against the operator's endpoint, over real TLS on the loopback."""

import asyncio
import gzip
import socket
import ssl
import threading
from types import SimpleNamespace

import httpx
import pytest
import trustme
from aiohttp.test_utils import TestServer as Server

from builders import step_record
from paceline.api.orders import Reply
from paceline.kube import ApiError
from paceline.server import limits
from paceline.server.overload import Overloaded, ReportQueue
from paceline.server.reports import report_app
from paceline.telemetry.codec import REPORT_HEADERS, encode_report
from paceline.wire.channels import REPORT_ROUTE
from paceline.wire.reports import MAX_REPORT_BYTES, PodReport, Report
from paceline_agent.uplink import Uplink

REPORT = Report(pods=(PodReport(pod_uid="uid", records=(step_record(),)),))


async def authenticate(token, _address):
    if token == "during-an-outage":
        raise ApiError(None, "no answer")
    return {"good": "node-1", "other": "node-2"}.get(token)


def post(operator, body, token="good", headers=None):
    return httpx.post(
        operator.url + REPORT_ROUTE,
        content=body,
        headers=({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {}),
        verify=ssl.create_default_context(cafile=operator.ca),
        trust_env=False,
    )


@pytest.fixture
def operator(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    ca, token, received = tmp_path / "ca.crt", tmp_path / "token", []
    authority.cert_pem.write_to_path(ca)
    token.write_text("good\n")

    loop = asyncio.new_event_loop()
    lease = SimpleNamespace(held=True)
    app = report_app(
        authenticate, lambda *report: received.append(report) or Reply(), lambda: lease.held
    )
    server = Server(app)
    loop.run_until_complete(server.start_server(ssl=tls))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    url = f"https://127.0.0.1:{server.port}"
    yield SimpleNamespace(
        url=url, ca=ca, token=token, received=received, lease=lease, uplink=Uplink(url, ca, token)
    )
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(server.close())
    loop.close()


def test_a_report_arrives_under_its_tokens_node_once_the_token_is_good(operator):
    operator.token.write_text("expired")
    assert not operator.uplink.send(REPORT)

    operator.token.write_text("good")
    assert operator.uplink.send(REPORT)
    assert operator.received == [("node-1", REPORT)]


def test_an_operator_that_may_be_deposed_sends_each_agent_away_but_not_at_every_report(operator):
    def sent_away(token):
        return post(operator, encode_report(REPORT), token).headers.get("Connection") == "close"

    assert not sent_away("good")

    operator.lease.held = False
    assert [sent_away(token) for token in ("good", "good", "other")] == [True, False, True]


def test_after_a_failure_each_detour_is_tried_in_turn(operator):
    operator.token.write_text("expired")
    assert not operator.uplink.send(REPORT)
    operator.token.write_text("good")

    replies = [operator.uplink.send(REPORT, ["absent", "lo"]) for _ in range(3)]

    assert replies == [None, Reply(), Reply()]


def test_an_operator_that_is_away_is_logged_once_with_the_cause(operator, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"https://127.0.0.1:{closed.getsockname()[1]}"
        uplink = Uplink(url, operator.ca, operator.token)

        assert [uplink.send(REPORT) for _ in range(3)] == [None] * 3
    assert caplog.text.count("Connection refused") == 1


def test_nothing_is_sent_to_an_unknown_certificate_and_that_is_logged_once(operator, caplog):
    trustme.CA().cert_pem.write_to_path(operator.ca)

    assert [operator.uplink.send(REPORT) for _ in range(3)] == [None] * 3
    assert operator.received == []
    assert caplog.text.count("Cannot report") == 1


@pytest.mark.parametrize(
    ("token", "body", "status"),
    [
        pytest.param(None, b'{"pods": []}', 401, id="no token"),
        pytest.param("during-an-outage", b'{"pods": []}', 503, id="no API server"),
        pytest.param("good", b'{"pods": 1}', 400, id="malformed"),
        pytest.param("good", b" " * (MAX_REPORT_BYTES + 1), 413, id="too large"),
    ],
)
def test_a_bad_report_is_answered_and_not_used(operator, token, body, status):
    assert post(operator, body, token).status_code == status
    assert operator.received == []


def test_an_oversized_report_is_refused_before_its_body_is_sent(operator):
    head = f"POST {REPORT_ROUTE} HTTP/1.1\r\nHost: x\r\nContent-Length: {10**10}\r\n\r\n"
    plain = socket.create_connection(("127.0.0.1", httpx.URL(operator.url).port), timeout=30)
    tls = ssl.create_default_context(cafile=operator.ca)
    with tls.wrap_socket(plain, server_hostname="127.0.0.1") as connection:
        connection.sendall(head.encode())

        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(
    ("body", "status"),
    [(gzip.compress(b" " * 50 * MAX_REPORT_BYTES), 413), (b"not gzip", 400)],
    ids=["unpacks to too much", "damaged"],
)
def test_a_bad_compressed_report_is_refused(operator, body, status):
    assert post(operator, body, headers=REPORT_HEADERS).status_code == status
    assert not operator.received


def test_an_overloaded_operator_asks_for_fewer_steps_and_then_for_all_again():
    async def report():
        async with queue.turn():
            clock.now += 0.1
        return queue.stride

    async def burst(count):
        return await asyncio.gather(*(report() for _ in range(count)), return_exceptions=True)

    async def run():
        assert set(await burst(20)) == {1}, "one pause is no overload"
        flood = await burst(60)
        assert any(isinstance(outcome, Overloaded) for outcome in flood)

        async def keep_reporting():
            return [await report() for _ in range(30)]

        await asyncio.gather(*(keep_reporting() for _ in range(10)))
        assert queue.stride == 8
        assert [await report() for _ in range(300)][-1] == 1

    clock = SimpleNamespace(now=0.0)
    queue = ReportQueue(lambda: clock.now)
    asyncio.run(run())


def test_a_node_that_reports_too_often_is_refused_and_no_other_is(operator, monkeypatch):
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: 1000.0))

    taken = sum(bool(operator.uplink.send(REPORT)) for _ in range(25))

    assert taken == pytest.approx(20, abs=1)
    assert post(operator, b'{"pods": []}').status_code == 429
    assert post(operator, b'{"pods": []}', "other").status_code == 200


def test_an_older_and_a_newer_agent_are_understood_or_told_why_not(operator):
    older = b'{"pods": [{"pod_uid": "uid"}]}'
    newer = b'{"pods": [{"pod_uid": "uid", "gpus": []}], "power": 3}'

    assert [post(operator, body).status_code for body in (older, newer)] == [200, 200]
    assert {report for _, report in operator.received} == {Report(pods=(PodReport(pod_uid="uid"),))}
    refusal = post(operator, b'{"version": 2, "pods": []}')
    assert (refusal.status_code, "version" in refusal.text) == (400, True)


def test_an_agent_takes_an_older_and_a_newer_operators_reply():
    assert Reply.model_validate_json("{}") == Reply.model_validate_json('{"later": 1}') == Reply()
