"""The agent's uplink against the operator's endpoint, over real TLS on the loopback."""

import asyncio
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
from paceline.intake.server import report_app
from paceline.kube import ApiError
from paceline.wire.channels import REPORT_ROUTE
from paceline.wire.reports import MAX_REPORT_BYTES, PodReport, Report
from paceline_agent.uplink import Uplink

REPORT = Report(pods=(PodReport(pod_uid="uid", records=(step_record(),)),))


async def authenticate(token):
    if token == "during-an-outage":
        raise ApiError(None, "no answer")
    return "node-1" if token == "good" else None


@pytest.fixture
def operator(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    ca, token, received = tmp_path / "ca.crt", tmp_path / "token", []
    authority.cert_pem.write_to_path(ca)
    token.write_text("good\n")

    loop = asyncio.new_event_loop()
    server = Server(report_app(authenticate, lambda *report: received.append(report) or Reply()))
    loop.run_until_complete(server.start_server(ssl=tls))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    url = f"https://127.0.0.1:{server.port}"
    yield SimpleNamespace(
        url=url, ca=ca, token=token, received=received, uplink=Uplink(url, ca, token)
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
    response = httpx.post(
        operator.url + REPORT_ROUTE,
        content=body,
        headers={"Authorization": f"Bearer {token}"} if token else {},
        verify=ssl.create_default_context(cafile=operator.ca),
        trust_env=False,
    )

    assert response.status_code == status
    assert operator.received == []
