"""What the ranks measure. The bounds only tell a pause's place, and say nothing of speed."""

from paceline.telemetry.sources.steps import typical_timings
from pauses import PAUSE_MS, shared_pauses
from ranks import CheckedTraining


def test_a_slow_stage_shows_in_its_own_operations_and_on_no_link(gang, monkeypatch):
    pause = shared_pauses(monkeypatch)

    def work(rank):
        training = CheckedTraining()
        if rank == 1:
            training.part.register_forward_hook(pause)
        training.run(4)

    gang.run(work)

    timings = typical_timings(gang.steps()[1:])
    assert [ms >= PAUSE_MS for ms in timings.forward_ms] == [False, True, False]
    assert max(timings.link_delay_ms) < PAUSE_MS / 4


def test_a_peer_that_comes_late_to_each_step_is_not_a_slow_link(gang, monkeypatch):
    pause = shared_pauses(monkeypatch)

    def work(rank):
        training = CheckedTraining(max_activations=6)
        for _ in range(4):
            for _ in range(3 if rank == 2 else 0):
                pause()
            training.run(1)

    gang.run(work)

    steps = gang.steps()[1:]
    assert min(step.pipeline.replicas[0].wait_ms[1] for step in steps) > 2 * PAUSE_MS
    assert max(typical_timings(steps).link_delay_ms) < PAUSE_MS / 4
