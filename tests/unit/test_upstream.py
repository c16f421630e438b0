"""What other programs answer, as their sources have it."""

import asyncio
import json

import pytest
from aiohttp import test_utils, web
from kubernetes.aio.client import ApiClient, Configuration

from paceline import kube
from paceline.api.fabric import Switch
from paceline.drivers.frr import MARK, FrrDriver
from paceline.kube import ApiError, Kube


def asking(answers, ask):
    """Of an API server that gives these answers in turn."""

    async def answer(_):
        status, body = answers.pop(0)
        return web.json_response(body, status=status, headers={"Retry-After": "0"})

    async def main():
        (app := web.Application()).router.add_route("*", "/{path:.*}", answer)
        async with test_utils.TestServer(app, host="127.0.0.1") as server:
            api = Kube(ApiClient(Configuration(host=str(server.make_url("")))))
            try:
                return await ask(api)
            finally:
                await api.close()

    return asyncio.run(main())


def test_a_throttled_request_is_sent_again_a_few_times(monkeypatch):
    monkeypatch.setattr(kube, "_THROTTLED_PAUSE_S", 0)

    def create(api):
        return api.create(kube.EVENTS, {})

    assert asking([(429, {}), (429, {}), (201, {"kind": "Event"})], create) == {"kind": "Event"}
    with pytest.raises(ApiError, match="slow down"):
        asking([(429, {"message": "slow down"})] * 3, create)


def test_a_watch_whose_version_is_too_old_ends_so_that_its_owner_lists_again():
    gone = {"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}}

    with pytest.raises(ApiError, match="too old") as error:
        asking([(200, gone)], lambda api: anext(api.watch(kube.PODS, "", "", "1")))

    assert error.value.status == 410


@pytest.mark.parametrize("daemon", ["BGP", "bgpd"], ids=["FRR 9", "FRR 10"])
def test_the_frr_driver_finds_its_route_map(daemon):
    rule = {"sequenceNumber": 10, "type": "permit", "description": MARK, "setClauses": []}
    family = {"ipv4Unicast": {"routeMapForOutgoingAdvertisements": "PACELINE"}}
    documents = {daemon: {"PACELINE": {"rules": [rule]}}}, {"leaf": {"addressFamilyInfo": family}}

    class Answering(FrrDriver):
        def __init__(self):
            pass

        async def _vtysh(self, *_):
            return "\n".join(map(json.dumps, documents))

    assert asyncio.run(Answering()._read(Switch(host="spine"))).sequence == 10
