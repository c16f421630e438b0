"""`paceline run`, from outside."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from paceline_lab.delays import DelayTable, both_ways
from paceline_lab.paths import EXAMPLE

PACELINE = str(Path(sys.executable).with_name("paceline"))
ECHO_SIGNALS = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
print("ready", flush=True)
while (number := signal.sigwait({signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})) != signal.SIGTERM:
    print(number.name, flush=True)
sys.exit(7)
"""
ONE_PROCESS = """
import sys, torch
print("paceline_torch" in sys.modules)
optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
for _ in range(3):
    optimizer.step()
"""


def run(*arguments, **options):
    return subprocess.run([PACELINE, "run", *arguments], capture_output=True, text=True, **options)


def test_input_output_flags_and_the_exit_status_pass_through(tmp_path):
    script = 'cat; echo "$@"; exit 3'

    done = run(
        "sh",
        "-c",
        script,
        "-",
        "--record",
        "-n",
        input="in\n",
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )

    assert (done.returncode, done.stdout) == (3, "in\n--record -n\n")
    assert done.stderr == "paceline: No step of a torch optimizer or pipeline schedule was seen.\n"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["TERM", "KILL", "PIPE"])
def test_it_dies_of_the_signal_that_the_command_died_of(name):
    assert run("--", "sh", "-c", f"kill -{name} $$").returncode == -signal.Signals[f"SIG{name}"]


def test_a_signal_reaches_the_command_once_whether_sent_or_typed():
    terminal, side = pty.openpty()
    command = ["setsid", "--ctty", PACELINE, "run", "--", sys.executable, "-c", ECHO_SIGNALS]
    with subprocess.Popen(command, stdin=side, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        os.write(terminal, b"\x03")
        assert process.stdout.readline() == "SIGINT\n"
        for sent in signal.SIGUSR1, signal.SIGINT:
            process.send_signal(sent)
            assert process.stdout.readline() == f"{sent.name}\n"
        process.terminate()

        assert (process.stdout.read(), process.wait()) == ("", 7)


@pytest.mark.parametrize(
    ("arguments", "code", "complaint"),
    [
        (["--", "no-such-program"], 127, "there is no command 'no-such-program'"),
        (["--", "./absent"], 127, "./absent: No such file"),
        (["--", "/etc/passwd"], 126, "/etc/passwd: Permission denied"),
        (["--record=/absent/file", "--", "echo"], 1, "/absent/file: No such file"),
        (["--policy=/absent.yaml", "--", "echo"], 1, "/absent.yaml"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(arguments, code, complaint):
    done = run(*arguments)

    assert (done.returncode, done.stdout) == (code, "")
    assert complaint in done.stderr


def test_a_lone_process_loads_the_library_at_its_first_step_and_is_recorded(tmp_path):
    done = run(f"--record={tmp_path / 'run.gz'}", "--", sys.executable, "-c", ONE_PROCESS)

    assert done.stdout == "False\n"
    assert "Optimizer steps seen: 3." in done.stderr
    replay = subprocess.check_output([PACELINE, "replay", "--json", tmp_path / "run.gz"])
    assert json.loads(replay)["matches_live"]


def test_a_slow_link_is_found_and_repaired_in_the_terminal_and_the_recording_replays(tmp_path):
    delays, recording = DelayTable(tmp_path / "delays.json"), tmp_path / "run.gz"
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    relayed = "--local-addr=127.0.0.1", "-m", "paceline_lab.demo.launcher", tmp_path / "delays.json"
    script = EXAMPLE / "train.py", "--steps=200", "--operation-ms=10"
    command = [PACELINE, "run", f"--record={recording}", "--", *torchrun, *relayed, *script]

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:

        def told(words):
            return any(words in line for line in process.stderr)

        try:
            assert told("paceline: A healthy step takes")
            delays.write(both_ways(0, 1, 60))
            assert told("Network fault on the link between stage 0 (rank-0) and stage 1 (rank-1)")
            assert told("All ranks switched")
        finally:
            process.terminate()
            process.stderr.read()

    replay = json.loads(subprocess.check_output([PACELINE, "replay", "--json", recording]))
    assert replay["matches_live"]
    assert "Verifying" in [decision["action"] for decision in replay["decisions"]]
