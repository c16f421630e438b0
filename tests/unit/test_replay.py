import gzip
import json

import pytest
import yaml
from typer.testing import CliRunner

from captures import CAPTURES, TRUTH
from paceline.analysis.replay.policy_file import read_policies
from paceline.api.job import PAUSED_ANNOTATION, PAUSED_BY_ANNOTATION, PAUSED_REASON_ANNOTATION
from paceline.api.policy import StragglerPolicySpec
from paceline.cli import app
from paceline.recording import recorder
from paceline.recording.archive import Archive
from paceline.recording.recorder import Chunk
from paceline_lab.paths import CHART, EXAMPLE
from simulation import DataParallelJob, PipelineJob, policy

HEAD = "apiVersion: paceline.dev/v1alpha1\nkind: StragglerPolicy\nmetadata: {name: mine}\n"


def replay(*arguments, fails=False):
    result = CliRunner().invoke(app, ["replay", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == fails, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def actions(result):
    return [(d["action"], d["reason"]) for d in result["decisions"] if d["remediation"]]


@pytest.fixture(scope="module")
def incident():
    """A blip, then a slow link whose repair waits for approval, across a restart."""
    job = PipelineJob()
    job.policy = policy("Approve")
    for change, steps in [
        (job.recover, 15),
        (lambda: job.delay(1, 60), 2),
        (job.recover, 6),
        (lambda: job.delay(2, 60), 6),
        (lambda: job.annotate(PAUSED_BY_ANNOTATION, "admin"), 0),
        (lambda: job.annotate(PAUSED_REASON_ANNOTATION, "a rollout"), 0),
        (lambda: job.annotate(PAUSED_ANNOTATION, "true"), 1),
        (lambda: job.answer(approved=True), 2),
        (job.restart_operator, 5),
        (lambda: job.annotate(PAUSED_ANNOTATION, "false"), 10),
        (job.recover, 8),
    ]:
        change()
        job.run(steps)
    return job


@pytest.fixture
def recording(incident, tmp_path):
    (tmp_path / "incident.gz").write_bytes(gzip.compress(incident.recording()))
    return tmp_path / "incident.gz"


@pytest.fixture
def policy_file(tmp_path):
    def write(spec):
        (tmp_path / "mine.yaml").write_text(HEAD + yaml.safe_dump({"spec": spec}))
        return tmp_path / "mine.yaml"

    return write


def test_a_job_that_was_slow_from_its_start_replays_exactly(tmp_path):
    job = DataParallelJob(slow_links={frozenset((1, 2)): 20}).run(20)
    (tmp_path / "start.gz").write_bytes(gzip.compress(job.recording()))

    told = replay(tmp_path / "start.gz")

    assert job.phases == ["Active"]
    assert "exactly the live ones" in told


def test_the_policy_that_ran_gives_the_live_findings_and_decisions(
    incident, recording, policy_file
):
    result = replay(recording, "--against", policy_file(incident.policy.to_manifest()), "--json")

    fields = "time", "action", "remedy", "remediation", "reason", "message"
    live = [decision.model_dump(mode="json") for decision in incident.status.decisions]
    for trial in result, result["against"]:
        assert trial["matches_live"]
        assert [{key: made[key] for key in fields} for made in trial["decisions"]] == live
        assert [f["evidence"] for f in trial["findings"]] == [
            finding.evidence for finding in incident.status.past_findings
        ]
    assert [reason for _, reason in actions(result)] == [
        *(
            "Planned",
            "AwaitingApproval",
            "Paused",
            "Authorized",
            "Observed",
            "Verified",
            "CauseGone",
        )
    ]


def test_an_outcome_that_is_not_the_live_one_is_noticed(incident, tmp_path):
    forged = incident.recording().replace(b'"reason":"Authorized"', b'"reason":"Forged"')
    (tmp_path / "forged").write_bytes(forged)

    result = replay(tmp_path / "forged", "--json")

    assert result["matches_live"] is False
    assert "differs from the live one" in result["notices"][0]


def test_a_keener_policy_finds_the_blip_and_finds_the_fault_sooner(recording, policy_file):
    result = replay(recording, "--against", policy_file({"persistence": {"steps": 1}}), "--json")

    (usual,), (blip, keen) = result["findings"], result["against"]["findings"]
    assert (blip["stages"], keen["stages"]) == ([1, 2], usual["stages"])
    assert keen["time_to_detect_s"] < usual["time_to_detect_s"]
    assert result["against"]["matches_live"] is None


def test_a_rehearsal_keeps_the_recorded_approvals_and_pauses(recording, policy_file):
    spec = policy("Approve", leastGain="6%").to_manifest()

    assert actions(replay(recording, "--policy", policy_file(spec), "--json")) == actions(
        replay(recording, "--json")
    )


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"remedies": {"replanPipeline": {"mode": "Observe"}}}, "Observing"),
        ({"remedies": {"replanPipeline": {"budget": {"actions": 0}}}}, "BudgetSpent"),
        ({"guards": [{"name": "new", "query": "up"}]}, "GuardUnknown"),
        ({"namespaces": ["other"]}, "Observing"),
    ],
)
def test_a_policy_that_would_have_held_it_starts_nothing(recording, policy_file, spec, reason):
    made = actions(replay(recording, "--policy", policy_file(spec), "--json"))

    assert ("Held", reason) in made
    assert "Applying" not in dict(made)


def test_the_text_has_both_policies_and_calls_gains_estimates(recording):
    text = replay(recording, "--against", CHART / "policies/observe.yaml")

    for part in "as recorded", "observe.yaml", "time to detect", "Gains are estimates", "exactly":
        assert part in text


@pytest.mark.parametrize(
    "capture", ["st-230-link-verbose", "st-230-healthy-verbose", "st-228-link"]
)
def test_inspector_logs_give_the_findings_that_analyze_gives(capture):
    analyzed = json.loads(
        CliRunner().invoke(app, ["analyze", f"{CAPTURES / capture}", "--json"]).stdout
    )

    findings = replay(CAPTURES / capture, "--json")["findings"]

    assert [(f["kind"], f["hosts"]) for f in findings] == list(filter(None, TRUTH[capture][:1]))
    for ours, theirs in zip(findings, analyzed["findings"], strict=True):
        assert ours.keys() >= theirs.keys()
        assert [ours[key] for key in ("pids", "first_step", "last_step", "ended")] == [
            theirs[key] for key in ("pids", "first_step", "last_step", "ended")
        ]


def test_a_recording_may_have_been_unpacked_and_had_its_keys_reordered(tmp_path):
    lines = gzip.decompress((EXAMPLE.with_name("tuning") / "slow-node.jsonl.gz").read_bytes())
    reordered = (dict(reversed(json.loads(line).items())) for line in lines.splitlines())
    (tmp_path / "job.jsonl").write_text("\n".join(map(json.dumps, reordered)))

    assert replay(tmp_path / "job.jsonl", "--json")["matches_live"]


def test_a_recording_that_is_cut_short_gives_what_it_has(recording):
    recording.write_bytes(recording.read_bytes()[:-300])

    result = replay(recording, "--json")

    assert "cut short" in result["notices"][0]
    assert (result["matches_live"], len(result["findings"])) == (True, 1)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "found no recording, and no NCCL Inspector record"),
        (b'{"entry":"Start","version":2,"written_by":"9.0"}\n', "Use Paceline 9.0 or later"),
        (b'{"entry":"Start","version":1}\n', "ends before the operator's first look"),
        (b'{"entry":"Start","version":1}\n{"entry":"Turn"}\n', "line 2 is no entry"),
        (b'{"entry":"Start","version":1}\n{"entry":"State","job":{},"remediations":[]}', "damaged"),
    ],
)
def test_what_is_no_recording_is_refused_with_the_cause(tmp_path, content, complaint):
    (tmp_path / "file").write_bytes(content)

    assert complaint in replay(tmp_path / "file", fails=True)


def test_the_newest_segments_of_a_full_archive_replay_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_LEAST_SEGMENT_BYTES", 20_000)
    job, limit = PipelineJob(), 12_000
    job.run(40).delay(2, 60)
    job.run(40)
    Archive(tmp_path, 10**6, limit).keep("uid", job.engine.recorder.drain())

    result = replay(tmp_path, "--json")

    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= limit
    assert not list(tmp_path.glob("000000000000_*"))
    assert (result["matches_live"], len(result["findings"])) == (True, 1)


def test_an_archive_outlasts_the_operator_and_drops_the_oldest_job_first(tmp_path):
    size = len(gzip.compress(b"a", 1))
    for uid in "abc":
        Archive(tmp_path, 2 * size, 2 * size).keep(uid, [Chunk(opening=uid.encode)])

    archive = Archive(tmp_path, 2 * size, 2 * size)
    assert [gzip.decompress(b"".join(archive.read(uid))) for uid in "abc"] == [b"", b"b", b"c"]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("spec: {slowdownTreshold: 5%}", "spec.slowdownTreshold: no such field. Is it slowdownThr"),
        ("spec: {least_gain: 5%}", "spec.least_gain: no such field. Is it leastGain?"),
        ("spec: {restartCost: 5m}", "It belongs under spec.remedies.evacuate"),
        (
            "spec: {remedies: {Evacuate: {}}}",
            "spec.remedies.Evacuate: no such field. Is it evacuate",
        ),
        ("spec: {remedies: {evacuate: {mode: auto}}}", "not 'auto'. Write Auto"),
        ("spec: {remedies: {evacuate: Auto}}", "evacuate: must be a mapping with mode, cooldown"),
        ("spec: {hangTimeout: 10min}", "spec.hangTimeout: must be a duration with a unit of s, m"),
        ("spec: {leastGain: 0.05}", "spec.leastGain: must be a percentage from 1% to 999%, as 15%"),
        ("spec: {guards: [{name: a, expr: up}]}", "spec.guards[0].query: missing"),
        ("spec: {}\nspec: {}", "spec: given twice"),
        ("Spec: {}", "Spec: no such field. Is it spec?"),
        ("spec: {a: [}", "not YAML or JSON on line 4"),
    ],
)
def test_a_mistyped_policy_gets_the_field_and_the_fix(tmp_path, text, advice):
    (tmp_path / "mine.yaml").write_text(HEAD + text)

    assert advice in replay(CAPTURES, "--policy", tmp_path / "mine.yaml", fails=True)


def test_comments_crlf_other_kinds_and_a_bare_off_all_load(tmp_path):
    ours = f"# ours\n{HEAD}spec:\n  guards:\n  remedies:\n    evacuate: {{mode: Off}}  # never\n"
    text = f"---\n{(EXAMPLE / 'job.yaml').read_text()}---\n{ours}---\n"
    (tmp_path / "all.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))

    assert read_policies(tmp_path / "all.yaml") == {
        "mine": StragglerPolicySpec(remedies={"evacuate": {"mode": "Off"}})
    }


@pytest.mark.parametrize(
    ("recording", "other", "findings", "started"),
    [("blips", "patient", [3, 1], 1), ("slow-node", "quick-restart", [1, 1], 1)],
)
def test_the_tuning_guides_recordings_show_what_it_says(recording, other, findings, started):
    file = EXAMPLE.with_name("tuning") / f"{recording}.jsonl.gz"

    result = replay(file, "--against", file.with_name(f"{other}.yaml"), "--json")

    assert result["matches_live"]
    assert [len(trial["findings"]) for trial in (result, result["against"])] == findings
    assert actions(result["against"]).count(("Applying", "Authorized")) == started
    assert "Applying" not in dict(actions(result))
