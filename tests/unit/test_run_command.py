"""How `paceline run` starts a command, and which signals it passes on."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(sys.executable).with_name("paceline"), "run", "--"
# Pending signals are taken in the order of their numbers, so SIGTERM comes after any SIGHUP.
COUNT_SIGNALS = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGTERM})
if sys.argv[1:]:
    os.setpgrp()
print("ready", flush=True)
while signal.sigwait({signal.SIGHUP, signal.SIGTERM}) == signal.SIGHUP:
    print("hung up", flush=True)
print(len(signal.sigpending()), "more")
"""


def test_a_script_with_no_interpreter_line_runs_as_it_would_in_a_shell(tmp_path):
    (script := tmp_path / "train").write_text('echo "$0" "$@"; exit 3')
    script.chmod(0o755)
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    for name in script, "train":
        done = subprocess.run([*RUN, name, "a b"], env=variables, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (3, f"{script} a b\n")


@pytest.mark.parametrize("leaves_the_group", [(), ("yes",)], ids=["in the group", "outside it"])
def test_a_signal_for_the_whole_group_reaches_the_command_once(leaves_the_group):
    command = [*RUN, sys.executable, "-c", COUNT_SIGNALS, *leaves_the_group]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGSTOP)  # so that any copy comes after the first is taken
        os.killpg(process.pid, signal.SIGHUP)
        if not leaves_the_group:
            assert process.stdout.readline() == "hung up\n"
        process.send_signal(signal.SIGCONT)
        if leaves_the_group:
            assert process.stdout.readline() == "hung up\n"
        process.send_signal(signal.SIGTERM)

        assert process.stdout.read() == "0 more\n"
