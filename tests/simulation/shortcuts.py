"""A fixture that makes simulated jobs quick. It lasts as long as the process."""

import gc
import pickle
from functools import lru_cache

import pytest

import simulation
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.collective import detector, search
from paceline.remedies import replan_pipeline


@lru_cache(maxsize=4096)
def _faults_in(timeline, threshold, steps, whole_steps):
    policy = StragglerPolicySpec(slowdown_threshold=threshold, persistence={"steps": steps})
    return search.find_faults(pickle.loads(timeline), policy, whole_steps)


def find_faults(timeline, policy, whole_steps):
    """It reads no more of a policy than these two, and simulated jobs repeat each other's steps."""
    settings = policy.slowdown_threshold, policy.persistence.steps
    return _faults_in(pickle.dumps(timeline), *settings, whole_steps)


@pytest.fixture(autouse=True, scope="session")
def quick_simulations():
    """Simulated jobs ask for the same few plans, and make many objects but few cycles."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replan_pipeline, "plan", simulation.plan)
        patch.setattr(detector, "find_faults", find_faults)
        yield
