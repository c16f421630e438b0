import gc

import pytest

import simulation
from paceline.remedies import replan_pipeline


@pytest.fixture(autouse=True, scope="session")
def quick_simulations():
    """Simulated jobs ask for the same few plans, and make many objects but few cycles."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replan_pipeline, "plan", simulation.plan)
        yield
