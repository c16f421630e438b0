"""The webhook driver against the example's controller, over real TLS on the loopback."""

import asyncio
import threading

import pytest
import trustme

from controllers import fickle_controller
from paceline.api.paths import Cut, PathPlan
from paceline.drivers.rollout import Progress, Rollout
from paceline.drivers.webhook import WebhookDriver
from simulated_fabric import fabric

PLAN = PathPlan(generation=2, cuts=(Cut(path="b", nodes=("n1",), weight=0),))
RESTORED = PathPlan(generation=3)


@pytest.fixture
def controller(tmp_path):
    server = fickle_controller(tmp_path, "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def roll_out(controller, *plans, timeout_s=10):
    """As a newly started operator would. Gives the progress after the last."""
    webhook = {"url": f"https://127.0.0.1:{controller.server_port}/plans/lab"}
    secret = controller.mood.with_name("secret")
    driver = WebhookDriver(fabric(driver="webhook", webhook=webhook), secret, timeout_s)

    async def each():
        rollout = Rollout(driver)
        progress = [await rollout.advance(plan) for plan in plans]
        await driver.close()
        return progress[-1]

    return asyncio.run(each())


def test_a_plan_is_applied_read_back_renewed_and_restored(controller, capsys):
    assert roll_out(controller, PLAN) == roll_out(controller, PLAN) == Progress(in_force=True)
    assert controller.switches.read() == [{"path": "b", "nodes": ["n1"], "weight": 0}]
    assert controller.requests.count("PUT") == 2
    assert capsys.readouterr().out.count("cuts") == 1

    assert roll_out(controller, RESTORED).in_force
    assert controller.switches.read() == []


def test_a_plan_that_is_accepted_and_ignored_is_not_in_force(controller):
    controller.mood.write_text("ignoring")

    assert roll_out(controller, PLAN) == Progress(in_force=False)
    assert "PUT" in controller.requests


@pytest.mark.parametrize(
    ("mood", "reason", "words"),
    [
        ("silent", "Unreachable", "no answer in 0.2 s"),
        ("failing", "ControllerError", "503"),
        ("redirecting", "ControllerError", "307"),
        ("babbling", "ControllerError", "as JSON"),
    ],
)
def test_a_failure_is_named_and_survived(controller, mood, reason, words):
    controller.mood.write_text(mood)
    progress = roll_out(controller, PLAN, timeout_s=0.2 if mood == "silent" else 10)
    assert (progress.in_force, progress.problem.reason) == (False, reason)
    assert words in progress.problem.message

    controller.mood.write_text("obedient")
    assert roll_out(controller, PLAN).in_force


def test_each_end_must_prove_itself(controller, tmp_path):
    (tmp_path / "secret/token").write_text("guess")
    assert "401" in roll_out(controller, PLAN).problem.message

    controller.requests.clear()
    trustme.CA().cert_pem.write_to_path(tmp_path / "secret/ca.crt")
    assert "CERTIFICATE_VERIFY_FAILED" in roll_out(controller, PLAN).problem.message
    assert (controller.requests, controller.switches.read()) == ([], [])


def test_a_late_request_cannot_bring_back_an_older_plan(controller):
    older = PathPlan(generation=1, cuts=(Cut(path="a", weight=0),))

    assert "409" in roll_out(controller, PLAN, older).problem.message
