"""Real frameworks, unmodified, under `paceline run`. The README's table rests on these."""

import json
from pathlib import Path

import pytest

from paceline_lab.frameworks import framework_packages
from paceline_lab.paths import EXAMPLE

HERE = Path(__file__).parent
ON_CPU = HERE / "on_cpu"
STEPS = 5
TITAN = (
    *("-m", "torchtitan.train", f"--job.config_file={ON_CPU / 'torchtitan.toml'}"),
    f"--model.hf_assets_path={ON_CPU}",
)
FSDP2 = "--fsdp", '--fsdp_config={"version": 2, "transformer_layer_cls_to_wrap": ["GPT2Block"]}'
slow = pytest.mark.slow


def on_cpu(framework, *more):
    folders = *more, ON_CPU, framework_packages(framework)
    return {"ON_CPU": framework, "PYTHONPATH": ":".join(map(str, folders))}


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
def test_trainer_with_ddp_has_its_slow_rank_named(torchrun, tmp_path):
    variables = on_cpu("trainer") | {"SLOW_RANK": 1}

    run = torchrun(*trainer(tmp_path, 50), ranks=3, **variables)

    assert [(f["kind"], f["ranks"]) for f in run.replay["findings"]] == [("Compute", [1])]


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
        pytest.param(["--parallelism.pipeline_parallel_degree=1"], None, 0, id="FSDP alone"),
    ],
)
def test_torchtitan(torchrun, flags, stage_ranks, replicas):
    arguments = *TITAN, f"--training.steps={STEPS}", *flags

    run = unchanged_and_counted(torchrun, *arguments, **on_cpu("torchtitan"))

    assert [step.number for step in run.pipeline_steps] == list(range(STEPS if replicas else 0))
    for step in run.pipeline_steps:
        assert (step.cannot_replan, step.directed_order) == ("", None)
        assert step.pipeline.measured.stage_ranks == stage_ranks
        assert len(step.pipeline.replicas) == replicas


@slow
def test_torchtitan_has_its_slow_rank_named_and_not_that_ranks_fsdp_peer(torchrun):
    variables = on_cpu("torchtitan") | {"SLOW_RANK": 2, "FORWARD_MS": 10}

    run = torchrun(*TITAN, "--training.steps=31", **variables)

    assert [(f["kind"], f["ranks"]) for f in run.replay["findings"]] == [("Compute", [2])]


def assert_noticed_and_unnamed(run):
    assert "Steps are slow" in run.output or run.replay["findings"]
    assert not any(finding["ranks"] or finding["hosts"] for finding in run.replay["findings"])


@slow
@pytest.mark.parametrize("framework", ["trainer", "torchtitan"])
def test_under_fsdp_a_slow_rank_is_noticed_and_nobody_is_named(torchrun, tmp_path, framework):
    titan = *TITAN, "--training.steps=60", "--parallelism.pipeline_parallel_degree=1"
    arguments = trainer(tmp_path, 60, *FSDP2) if framework == "trainer" else titan

    assert_noticed_and_unnamed(torchrun(*arguments, ranks=2, SLOW_RANK=1, **on_cpu(framework)))


@slow
def test_under_megatron_a_slow_rank_is_noticed_and_nobody_is_named(torchrun):
    run = torchrun(HERE / "megatron_job.py", 70, SLOW_RANK=2, **on_cpu("megatron"))

    assert_noticed_and_unnamed(run)
