import pytest

from paceline.api.orders import Reply
from paceline.api.paths import Cut, PathPlan
from paceline.fabric.agent_configs import AgentConfigs
from paceline.fabric.tenants import Tenant
from paceline.server.reports import encode_reply
from paceline.wire.paths import PathReport
from simulated_fabric import fabric


def configs(nodes, job_size):
    big = fabric(nodes)
    names = tuple(big.spec.by_name)
    return AgentConfigs(
        big, [Tenant(f"t/{n}", names[n : n + job_size]) for n in range(0, nodes, job_size)], b""
    )


def sent(reply):
    return Reply.model_validate_json(encode_reply(reply))


def test_a_node_is_told_of_its_partners_and_a_few_more_however_large_the_fabric():
    config = sent(configs(1024, 32).reply("n1023", None)).orders

    assert {*config.partners, *config.peers, "n1023", "n0"} <= config.spec.by_name.keys()
    assert (len(config.partners), len(config.spec.nodes)) == (31, 48)


@pytest.mark.parametrize("takes_updates", [True, False], ids=["this release", "the first release"])
def test_a_new_plan_reaches_an_agent_in_the_form_that_it_takes(takes_updates):
    own = configs(64, 64)
    report = PathReport(
        revision=own.reply("n0", None).orders.revision, takes_plan_updates=takes_updates
    )
    assert sent(own.reply("n0", report)) == Reply(member=True)

    own.set_plan(plan := PathPlan(generation=1, cuts=(Cut(path="b", weight=0),)))
    reply = sent(own.reply("n0", report))

    news = reply.plan_update if takes_updates else reply.orders
    assert (news.plan, news.revision) == (plan, own.revision)
    assert not (reply.orders and reply.plan_update)
