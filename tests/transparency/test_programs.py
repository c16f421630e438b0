"""Each program ends the same with Paceline as without it."""

import signal

import pytest

from transparency import programs
from transparency.programs import Action, Mesh, Program, draw
from transparency.selection import JOINED, MEETINGS, PICKLED, RECOMPILED, parts_of, short_run
from transparency.trial import Setup, run_trial
from transparency.verdict import judge, report

pytestmark = pytest.mark.timeout(1200)


def pytest_generate_tests(metafunc):
    for fixture, device in ("cpu_program", "cpu"), ("cuda_program", "cuda"):
        if fixture in metafunc.fixturenames:
            seeds = metafunc.config.getoption("seeds")
            chosen = [draw(seed, device) for seed in seeds] if seeds else short_run(device)
            names = [f"{program.seed}-{program.parallelism}" for program in chosen]
            metafunc.parametrize(fixture, chosen, ids=names)


def assert_transparent(server, setup):
    trial = run_trial(server, setup)
    if found := judge(trial):
        pytest.fail(report(trial, found), pytrace=False)


def test_a_job_cannot_tell(server, tmp_path, cpu_program):
    assert_transparent(server, Setup(program=cpu_program, folder=tmp_path))


@pytest.mark.gpu
@pytest.mark.usefixtures("gpus")
def test_a_job_on_cuda_cannot_tell(emulated, server, tmp_path, cuda_program):
    compiler = "aot_eager" if emulated else "inductor"  # the emulator cannot run Triton's kernels

    assert_transparent(server, Setup(program=cuda_program, folder=tmp_path, compiler=compiler))


@pytest.fixture
def with_fault(server, tmp_path, request):
    """Runs the short run's program that has this part. Gives what was found, and the trial."""
    if request.config.getoption("seeds"):
        pytest.skip("it belongs to the short run")

    def run(fault, part, **options):
        having = (program for program in short_run("cpu") if part in parts_of(program))
        program = min(having, key=lambda program: (program.compiles, program.ranks))
        trial = run_trial(server, Setup(program=program, folder=tmp_path, fault=fault, **options))
        return judge(trial), trial

    return run


def action_of(difference, trial):
    names = [action.name for action in trial.setup.program.actions]
    return [*names, "the end"][difference.action]


def test_it_catches_a_replaced_wait_tensor(with_fault):
    found, trial = with_fault("replace_wait_tensor", RECOMPILED)

    assert ("change_shape", "Inductor's code") in {(action_of(f, trial), f.subject) for f in found}


def test_it_catches_a_wrapped_reduce_ex(with_fault):
    found, trial = with_fault("wrap_reduce_ex", PICKLED)

    assert action_of(found[0], trial) == "copy"
    assert -signal.SIGABRT in trial.watched.statuses


def test_it_catches_routed_integers(with_fault):
    found, trial = with_fault("route_integers", JOINED, timeout_s=15)

    assert action_of(found[0], trial) == "join"
    assert trial.watched.has_failed


def test_it_catches_leaks(server, tmp_path):
    names = "train", "take_census", "train_long", "check_growth"
    program = Program(seed=0, device="cpu", parallelism="ddp", mesh=Mesh(replicas=2))
    program.actions = tuple(map(Action, names))
    setup = Setup(program=program, folder=tmp_path, fault="leak", letting_go_s=0)

    found = {each.subject: each.detail for each in judge(run_trial(server, setup))}

    assert "heap bytes" in found["growth"]
    assert "thread leaked" in found["left behind"]
    assert "socket" in found["left behind"]


def test_the_short_run_holds_every_part_and_remedy():
    from transparency.rank import Script  # here, since all else in this process does without torch

    actions = {name for name in vars(Script) if not name.startswith("_")} - {"run"}
    wanted = actions | MEETINGS | set(programs.REMEDIES)
    wanted |= {f"parallelism={name}" for name in programs.MESHES}
    wanted |= {f"layers={name}" for name in programs.STATEFUL_LAYERS}

    def missing(device):
        return wanted.difference(*map(parts_of, short_run(device)))

    assert missing("cpu") == {"replay_graph"}
    assert missing("cuda") == {"ReplanPipeline alone"}  # it gains nothing on NCCL
