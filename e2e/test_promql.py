"""Guards' queries, against a real Prometheus on the loopback, behind TLS."""

import asyncio
import json
import socket
import subprocess
from dataclasses import replace

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from paceline.api.queries import expand
from paceline.controller.promql import Prometheus, PrometheusSettings, any_of
from paceline_lab.host import wait_until
from paceline_lab.tools import cached_tools

HOSTILE = ['a"} or vector(1) #', "a'b`c\\", "x\ny", "$namespace", ".*"]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    program, folder = cached_tools().programs / "prometheus", tmp_path_factory.mktemp("prometheus")
    if not program.exists():
        pytest.skip("it needs the Prometheus that `make tools` fetches")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.crt")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls")
    tls = {"tls_server_config": dict.fromkeys(("cert_file", "key_file"), "tls")}
    (folder / "web.yaml").write_text(json.dumps(tls))
    (folder / "prometheus.yml").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        address, log = f"127.0.0.1:{vacant.getsockname()[1]}", folder / "log"
    flags = "--web.config.file=web.yaml", f"--web.listen-address={address}"
    with (
        log.open("w") as out,
        subprocess.Popen([program, *flags], cwd=folder, stderr=out) as server,
    ):
        try:
            wait_until("it is ready", lambda: "ready to receive" in log.read_text())
            yield PrometheusSettings(f"https://{address}", folder)
        finally:
            server.kill()


def evaluate(settings, query):
    return asyncio.run(Prometheus(settings).evaluate(query))


@pytest.mark.parametrize(
    ("query", "answer", "detail"),
    [
        ("vector(0)", "Series", "0: {}"),
        ("vector(0) > 0", "Empty", ""),
        ("vector(0) / 0", "Unknown", "NaN"),
        ("1", "Unknown", "instant vector"),
        ("vector(1)[1m:]", "Unknown", "instant vector"),
        ("up{", "Unknown", "parse error"),
    ],
)
def test_each_kind_of_result_has_its_meaning(settings, query, answer, detail):
    given, said = evaluate(settings, query)

    assert (given, detail in said) == (answer, True), said


@pytest.mark.parametrize("value", HOSTILE)
@pytest.mark.parametrize("written", ["$job", '"$job"', "'${job}'", "`$job`"])
def test_a_value_stays_text_however_it_is_quoted(settings, written, value):
    query = f'label_join(label_replace(vector(1), "a", "", "", ""), "job", {written}, "a", "a")'

    said = evaluate(settings, expand(query, {"job": value, "namespace": "other"}))

    assert said == ("Series", f"1: {{job={json.dumps(value)}}}")


@pytest.mark.parametrize(
    ("nodes", "matches"), [(["b", "gpu.1"], True), (["gpu.."], False), ([], False)]
)
def test_nodes_match_by_their_whole_names(settings, nodes, matches):
    series = 'label_replace(vector(1), "node", "gpu.1", "", "")'
    query = f'label_replace({series}, "matched", "yes", "node", "$nodes")'

    _, said = evaluate(settings, expand(query, {"nodes": any_of(nodes)}))

    assert ('node="gpu.1"' in said, "matched" in said) == (True, matches)


def test_a_server_that_is_untrusted_silent_or_unnamed_gives_unknown(settings):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        mute = PrometheusSettings(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout_s=0.2)
        causes = {
            "certificate is not trusted": replace(settings, credentials=None),
            "no answer within 0.2 s": mute,
            "prometheus.url is not set": PrometheusSettings(),
        }
        for cause, faulty in causes.items():
            answer, said = evaluate(faulty, "vector(1)")
            assert (answer, cause in said) == ("Unknown", True), said


def test_the_bearer_token_is_read_anew_for_each_query(tmp_path):
    """Prometheus leaves tokens to a proxy, which this stands in for."""

    async def guarded(request):
        allowed = request.headers["Authorization"] == "Bearer new"
        return web.json_response({"data": {"result": []}}, status=200 if allowed else 401)

    async def ask_with(*tokens):
        application = web.Application()
        application.router.add_route("*", "/api/v1/query", guarded)
        async with Server(application, host="127.0.0.1") as proxy:
            prometheus, answers = (
                Prometheus(PrometheusSettings(str(proxy.make_url("")), tmp_path)),
                [],
            )
            for token in tokens:
                (tmp_path / "token").write_text(f"{token}\n")
                answers.append(await prometheus.evaluate("up"))
            return answers

    assert asyncio.run(ask_with("old", "new")) == [
        ("Unknown", "Prometheus answered 401"),
        ("Empty", ""),
    ]
