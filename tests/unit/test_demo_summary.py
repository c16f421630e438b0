from paceline_lab.demo.run import JobState, Run, Step, StepLog
from paceline_lab.demo.summary import Summary, summarize
from simulation import PipelineJob


def test_steps_are_read_from_whole_lines_of_the_scripts_log(tmp_path):
    file = tmp_path / "log"
    log = StepLog(file)
    file.write_text("a warning\nstep 0  loss 1.0000  812.5 ms\nstep 1  loss 0.9")
    assert [(step.number, step.ms) for step in log.new_steps()] == [(0, 812.5)]

    file.write_text(file.read_text() + "000  750.0 ms\n")
    assert [(step.number, step.loss) for step in log.new_steps()] == [(1, 0.9)]


def test_figures_leave_out_warm_up_and_steps_in_which_anything_changed():
    job = PipelineJob().run(12)
    job.delay(2, 60)
    (remediation,) = job.run(12).remediations
    assert remediation.status.applied_at_step == 15
    times = [9000] * 3 + [700] * 9 + [950, 1200, 1200] + [9000, 800] + [1] + [700] * 9
    run = Run(
        hosts=[],
        steps=[Step(n, 1.0, ms, seen_at=100 + n) for n, ms in enumerate(times)],
        job=JobState(remediations=(remediation,), restarts=2),
        fault_started_at=111.5,
        fault_began_in=12,
        fault_ended_in=17,
    )

    assert summarize(run) == Summary(
        healthy_step_ms=700,
        degraded_step_ms=1200,
        repaired_step_ms=800,
        seconds_to_repair=3.5,
        pod_restarts=2,
    )
    assert summarize(run).share_won_back == 0.8
