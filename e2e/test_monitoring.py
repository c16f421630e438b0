"""The chart's alerts and dashboard, against a real Prometheus set up as by its PodMonitor."""

import json
import re

import httpx
import pytest
import yaml

from fabrics import LiveFabric, fabric_manifest
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import CONTROL_PLANE
from paceline_lab.host import wait_until
from paceline_lab.paths import CHART

PORT = 9090


@pytest.fixture(scope="module")
def chart(cluster):
    flags = (f"--set=monitoring.{part}=true" for part in ("podMonitor", "alerts", "dashboard"))
    rendered = cluster.helm(
        "template", "paceline", CHART, "-s", "templates/monitoring.yaml", *flags
    )
    return {document["kind"]: document for document in yaml.safe_load_all(rendered) if document}


def scrape_config(monitor, kubeconfig):
    """What the Prometheus Operator would make of it."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    labels = ",".join(f"{k}={v}" for k, v in monitor["spec"]["selector"]["matchLabels"].items())
    pods = {"role": "pod", "kubeconfig_file": kubeconfig}
    port = "__meta_kubernetes_pod_container_port_name"
    return {
        "job_name": "paceline",
        "honor_labels": endpoint["honorLabels"],
        "kubernetes_sd_configs": [pods | {"selectors": [{"role": "pod", "label": labels}]}],
        "relabel_configs": [
            {"action": "keep", "source_labels": [port], "regex": endpoint["port"]},
            *(
                {"source_labels": rule["sourceLabels"], "target_label": rule["targetLabel"]}
                for rule in endpoint["relabelings"]
            ),
        ],
    }


@pytest.fixture(scope="module")
def query(lab, chart):
    site = Site(lab.folder)
    config, rules = site.folder / "prometheus.yaml", site.folder / "rules.yaml"
    scrape = scrape_config(chart["PodMonitor"], str(site.folder / "credentials/coredns.kubeconfig"))
    intervals = {"scrape_interval": "2s", "evaluation_interval": "2s"}
    rules.write_text(json.dumps(chart["PrometheusRule"]["spec"]))
    config.write_text(
        json.dumps({"global": intervals, "rule_files": [str(rules)], "scrape_configs": [scrape]})
    )
    site.start(
        "prometheus",
        CONTROL_PLANE,
        site.tools.programs / "prometheus",
        f"--config.file={config}",
        f"--storage.tsdb.path={site.folder / 'prometheus'}",
        f"--web.listen-address=127.0.0.1:{PORT}",
    )
    door, log = site.open_door("127.0.0.1", PORT), site.ledger.log("prometheus")
    site.wait_until("Prometheus is ready", lambda: "ready to receive" in log.read_text())

    with httpx.Client(base_url=f"http://{door}/api/v1", trust_env=False) as client:

        def query(expression):
            answer = client.get("query", params={"query": expression}).raise_for_status()
            return answer.json()["data"]["result"]

        yield query


@pytest.fixture
def unready_fabric(cluster):
    """Its driver is not enabled."""
    yield LiveFabric.apply(cluster, fabric_manifest())
    cluster("delete", "fabrics", "--all")


@pytest.mark.slow
def test_every_query_runs_and_a_fault_shows_in_all_panels_and_an_alert(
    chart, query, job, fault, unready_fabric
):
    dashboard = json.loads(chart["ConfigMap"]["data"]["paceline.json"])
    panels = [t["expr"].replace("$job", ".*") for p in dashboard["panels"] for t in p["targets"]]
    alerts = [rule["expr"] for rule in chart["PrometheusRule"]["spec"]["groups"][0]["rules"]]
    nodes = job.nodes()
    unready_fabric.wait_for_reason("Ready", "DriverDisabled")

    fault("delay", *nodes[2:], "60ms")
    job.wait_for_status(health="Mitigated")
    fault("slow-stage", nodes[0], 2)
    wait_until("an alert is raised", lambda: query('ALERTS{namespace!=""}'), period_s=1)
    raised = query("ALERTS")
    assert {(a["metric"]["alertname"], a["metric"].get("namespace")) for a in raised} == {
        ("PacelineJobDegraded", job.kubectl.namespace),
        ("PacelineFabricNotReady", None),
    }
    assert len(query("up == 1")) == 5

    # Last, since the probes fill so thin a link, and the job may then fall silent.
    fault("throttle", nodes[1], 0.1)
    for expression in panels:
        wait_until(f"{expression} has data", lambda e=expression: query(e), period_s=1)
    for expression in alerts:
        query(expression)
        for selector in re.findall(
            r"paceline_\w+(?:\{.*?\})?", expression.replace("Hang", "Network")
        ):
            assert query(selector), f"{selector} matches nothing"
