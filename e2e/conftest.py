import os
import secrets
from functools import partial
from pathlib import Path

import pytest

from fabrics import STEERING
from harness import Job, Lab, policy_manifest, skip_without_privilege
from paceline_lab.cluster import faults, routes
from paceline_lab.cluster.images import write_thin_image
from paceline_lab.cluster.nodeless import LocalOperator, nodeless_cluster
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import SPINES
from paceline_lab.host import wait_until
from paceline_lab.install import install_paceline
from paceline_lab.janitor import Janitor
from paceline_lab.kubectl import Kubectl
from paceline_lab.paths import EXAMPLE
from portable_faults import PortableFaults
from stand_ins import new_tenant

OWN_CLUSTER = os.environ.get("PACELINE_E2E_KUBECONFIG")


def pytest_collection_modifyitems(items):
    """Tests that start a lab of their own go first, so that two never run at once."""
    items.sort(key=lambda item: "cluster" in item.fixturenames)
    for item in items if OWN_CLUSTER else ():
        if "cluster" not in item.fixturenames:
            item.add_marker(pytest.mark.skip("it does not run on the given cluster"))


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    if OWN_CLUSTER:
        pytest.skip("it needs the lab's spines, nodes or control plane")
    skip_without_privilege()
    lab = Lab(tmp_path_factory.mktemp("lab"))
    with Janitor(lab.folder):
        lab("up")
        yield lab


@pytest.fixture(scope="session")
def cluster(request, tmp_path_factory):
    """A cluster with Paceline installed."""
    if OWN_CLUSTER:
        kubectl = Kubectl(Path(OWN_CLUSTER), scratch=tmp_path_factory.mktemp("clients"))
    else:
        kubectl = Site(request.getfixturevalue("lab").folder).kubectl
    install_paceline(kubectl)
    return kubectl


@pytest.fixture
def kubectl(cluster):
    """In a new namespace that enforces the restricted Pod Security level."""
    kubectl = cluster.within(f"test-{secrets.token_hex(3)}")
    kubectl.create_namespace("restricted")
    yield kubectl
    kubectl("delete", "trainingjobs", "--all")
    kubectl("delete", "pods", "--all", "--wait=false")
    wait_until("the job's pods are gone", lambda: not kubectl.items("pods"))
    kubectl("delete", "noderecords", "--all")
    kubectl("delete", "namespace", kubectl.namespace, "--wait=false")


@pytest.fixture
def job(kubectl):
    """The example, healthy."""
    kubectl("apply", "--kustomize", EXAMPLE)
    job = Job(kubectl)
    job.wait_for_status(health="Healthy")
    return job


@pytest.fixture
def image(lab, tmp_path):
    def load(name, **how):
        tag = f"localhost/{name}:test"
        lab("load", write_thin_image(tmp_path / f"{name}.tar", [tag], **how))
        return tag

    return load


@pytest.fixture
def set_policy(kubectl):
    """Applies a policy that is named as the test's namespace, and gives that name."""

    def apply(**spec):
        kubectl.apply(policy_manifest(kubectl.namespace, **spec))
        return kubectl.namespace

    yield apply
    kubectl("delete", "stragglerpolicy", kubectl.namespace, "--ignore-not-found")


@pytest.fixture
def fault(request, cluster):
    """Takes the arguments of `paceline-lab fault`."""
    if OWN_CLUSTER:
        fault = PortableFaults(cluster, os.environ.get("PACELINE_E2E_NODE_SHELL", "").split())
    else:
        fault = partial(request.getfixturevalue("lab"), "fault")
    yield fault
    fault("clear")


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """A real one with no nodes, on which a test stands in for the kubelets."""
    skip_without_privilege()
    with nodeless_cluster(tmp_path_factory.mktemp("control-plane")) as site:
        yield site


@pytest.fixture
def tenant(control_plane):
    """kubectl, in a new namespace there."""
    return new_tenant(control_plane)


@pytest.fixture
def operator(control_plane):
    operator = LocalOperator(control_plane)
    operator.start()
    yield operator
    operator.kill()


@pytest.fixture(scope="module")
def linux_driver(lab, cluster):
    install_paceline(cluster, STEERING)
    yield
    install_paceline(cluster, "--reset-values")


@pytest.fixture
def spines(lab, linux_driver, cluster, fault):
    """With limited spines. Whatever a test does, deleting its Fabric must undo."""
    site = Site(lab.folder)
    for spine in SPINES:
        faults.throttle_spine(site, spine, 200)
    before = routes.next_hops(site)
    yield site
    cluster("delete", "fabrics", "--all", "--timeout=90s")
    assert routes.next_hops(site) == before
