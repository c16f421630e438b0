"""Real frameworks, unmodified, under `paceline run`. The README's table rests on these."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rebalance
from paceline_lab.frameworks import framework_packages
from paceline_lab.paths import EXAMPLE

HERE = Path(__file__).parent
ON_CPU = HERE / "on_cpu"
STEPS = 5
NO_PIPELINE = "--parallelism.pipeline_parallel_degree=1"
FSDP2 = "--fsdp", '--fsdp_config={"version": 2, "transformer_layer_cls_to_wrap": ["GPT2Block"]}'
slow = pytest.mark.slow


def on_cpu(framework, *more):
    folders = *more, ON_CPU, framework_packages(framework)
    return {"ON_CPU": framework, "PYTHONPATH": ":".join(map(str, folders))}


def as_it_is(*requirements):
    """For a framework that runs on a CPU by itself."""
    folders = ON_CPU, *map(framework_packages, requirements)
    return {"ON_CPU": "torch", "PYTHONPATH": ":".join(map(str, folders))}


def titan(steps, *flags):
    return (
        *("-m", "torchtitan.train", f"--job.config_file={ON_CPU / 'torchtitan.toml'}"),
        *(f"--model.hf_assets_path={ON_CPU}", f"--training.steps={steps}", *flags),
    )


def trainer(folder, steps, *flags):
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 64, "n_positions": 16}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", **shape, **tokens}))
    return (
        EXAMPLE.with_name("trainer") / "train_language_model.py",
        *(f"--model={folder}", "--length=16", f"--max_steps={steps}", "--output_dir=out"),
        *("--use_cpu", "--ddp_backend=gloo", "--gradient_accumulation_steps=2"),
        *("--save_strategy=no", "--disable_tqdm=true", *flags),
    )


def unchanged_and_counted(torchrun, *arguments, ranks=4, **variables):
    plain = torchrun(*arguments, ranks=ranks, watched=False, **variables)
    watched = torchrun(*arguments, ranks=ranks, **variables)

    assert len(plain.weights) == ranks
    assert watched.weights == plain.weights
    assert watched.losses == plain.losses
    assert watched.steps_done == dict.fromkeys(range(ranks), STEPS)
    assert watched.replay["matches_live"]
    return watched


def test_trainer_with_ddp(torchrun, tmp_path):
    run = unchanged_and_counted(torchrun, *trainer(tmp_path, STEPS), ranks=2, **on_cpu("trainer"))

    first, second = (line.split()[-1] for line in run.weights)
    assert first == second
    assert run.pipeline_steps == []


@slow
def test_trainer_with_fsdp2(torchrun, tmp_path):
    arguments = trainer(tmp_path, STEPS, *FSDP2)

    run = unchanged_and_counted(torchrun, *arguments, ranks=2, **on_cpu("trainer"))

    first, second = (line.split()[-1] for line in run.weights)
    assert first != second, "each rank holds a shard"
    assert run.pipeline_steps == []


@slow
def test_a_rebalanced_trainer_has_the_stock_ones_gradients_and_logs_its_losses():
    stock, ours = (rebalance.measure("trainer", 2, stock) for stock in (True, False))

    assert ours.samples_run[-1].tolist() != stock.samples_run[-1].tolist()
    assert ours.samples_run.sum(1).tolist() == stock.samples_run.sum(1).tolist()
    assert (ours.gradients - stock.gradients).abs().max() < 1e-5 * stock.gradients.abs().max()
    assert (ours.losses - stock.losses).abs().max() < 1e-4


@slow
def test_megatron_core(torchrun):
    run = unchanged_and_counted(torchrun, HERE / "megatron_job.py", STEPS, **on_cpu("megatron"))

    assert run.pipeline_steps == []


@slow
@pytest.mark.parametrize(
    ("flags", "stage_ranks", "replicas"),
    [
        pytest.param([], (0, 1, 0, 1), 2, id="Interleaved1F1B"),
        pytest.param(["--parallelism.pipeline_parallel_schedule=1F1B"], (), 2, id="1F1B"),
        pytest.param([NO_PIPELINE], None, 0, id="FSDP alone"),
    ],
)
def test_torchtitan(torchrun, flags, stage_ranks, replicas):
    run = unchanged_and_counted(torchrun, *titan(STEPS, *flags), **on_cpu("torchtitan"))

    assert [step.number for step in run.pipeline_steps] == list(range(STEPS if replicas else 0))
    for step in run.pipeline_steps:
        assert (step.cannot_replan, step.directed_order) == ("", None)
        assert step.pipeline.measured.stage_ranks == stage_ranks
        assert len(step.pipeline.replicas) == replicas


@slow
@pytest.mark.timeout(1200)
def test_torchtitan_with_tensor_parallelism_and_inductor(torchrun):
    """Validation has its blocks compiled again, once Paceline is watching."""
    flags = [NO_PIPELINE, "--parallelism.tensor_parallel_degree=2", "--compile.enable"]
    flags += ["--parallelism.disable_loss_parallel"]  # with it, the stock compiled loss fails
    flags += ["--validation.enable", "--validation.dataset=c4_test", "--validation.seq_len=16"]
    flags += ["--validation.freq=2", "--validation.steps=1"]
    # Or the watched job would be handed the graphs that the stock one has compiled.
    uncached = {"TORCHINDUCTOR_FX_GRAPH_CACHE": 0, "TORCHINDUCTOR_AUTOGRAD_CACHE": 0}
    variables = on_cpu("torchtitan") | uncached | {"TORCHINDUCTOR_COMPILE_THREADS": 1}

    run = unchanged_and_counted(torchrun, *titan(STEPS, *flags), ranks=2, **variables)

    assert "Compiling each TransformerBlock" in run.output
    assert {loss.split()[0] for loss in run.losses} == {"step", "validation"}


@slow
@pytest.mark.parametrize(
    ("stack", "requirements"), [("Lightning", "lightning"), ("Accelerate", "trainer")]
)
def test_a_framework_over_ddp(torchrun, stack, requirements):
    arguments = HERE / "stacks_job.py", stack, STEPS

    run = unchanged_and_counted(torchrun, *arguments, ranks=2, **as_it_is(requirements))

    first, second = (line.split()[-1] for line in run.weights)
    assert first == second


@slow
@pytest.mark.parametrize("stack", ["FSDP1", "ZeRO-1", "ZeRO-2", "ZeRO-3"])
def test_a_framework_that_shards(torchrun, stack):
    arguments = HERE / "stacks_job.py", stack, STEPS
    variables = as_it_is() if stack == "FSDP1" else on_cpu("deepspeed")

    run = unchanged_and_counted(torchrun, *arguments, ranks=2, **variables)

    first, second = (line.split()[-1] for line in run.weights)
    assert first != second, "each rank holds a shard"


JOBS = {
    "Trainer with DDP": ("trainer", 3, trainer),
    "Trainer with FSDP2": ("trainer", 2, lambda folder, steps: trainer(folder, steps, *FSDP2)),
    "torchtitan with a pipeline": ("torchtitan", 4, lambda _, steps: titan(steps)),
    "torchtitan with FSDP alone": ("torchtitan", 2, lambda _, steps: titan(steps, NO_PIPELINE)),
    "megatron-core": ("megatron", 4, lambda _, steps: (HERE / "megatron_job.py", steps)),
}


@slow
@pytest.mark.parametrize("job", JOBS)
def test_each_rank_in_turn_is_named_when_it_is_slow_and_no_other_is(torchrun, tmp_path, job):
    framework, ranks, arguments = JOBS[job]
    pace = {"HEALTHY_STEPS": 18, "SLOW_STEPS": 8}

    run = torchrun(*arguments(tmp_path, 26 * ranks + 2), ranks=ranks, **on_cpu(framework), **pace)

    found = [(finding["kind"], *finding["ranks"]) for finding in run.replay["findings"]]
    assert found == [("Compute", rank) for rank in range(ranks)]


@slow
@pytest.mark.parametrize("stack", ["FSDP1", "ZeRO-1", "ZeRO-2", "ZeRO-3"])
def test_each_rank_of_a_framework_that_shards_is_named_in_turn(torchrun, stack):
    variables = as_it_is() if stack == "FSDP1" else on_cpu("deepspeed")
    updates_a_step = 1 if stack == "FSDP1" else 2  # ZeRO makes one for each parameter group
    pace = {"HEALTHY_STEPS": 18 * updates_a_step, "SLOW_STEPS": 8 * updates_a_step}

    run = torchrun(HERE / "stacks_job.py", stack, 26 * 2 + 2, ranks=2, **variables, **pace)

    found = [(finding["kind"], *finding["ranks"]) for finding in run.replay["findings"]]
    assert found == [("Compute", 0), ("Compute", 1)]


@pytest.fixture
def other_programs():
    """They want every core, and come and go."""
    script = "import time\nfor _ in range(600):\n    time.sleep(4)\n    sum(range(2 * 10**8))"
    programs = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(os.cpu_count() + 1)]
    yield
    for program in programs:
        program.kill()
        program.wait()


@slow
@pytest.mark.parametrize("job", ["Trainer with FSDP2", "torchtitan with a pipeline"])
def test_nobody_is_named_while_other_programs_load_the_machine(
    torchrun, tmp_path, other_programs, job
):
    framework, ranks, arguments = JOBS[job]
    pace = {"HEALTHY_STEPS": 100, "SLOW_STEPS": 0}

    run = torchrun(*arguments(tmp_path, 50), ranks=ranks, **on_cpu(framework), **pace)

    assert run.replay["findings"] == []
