import os
import subprocess
import sys
from pathlib import Path

import pytest

from paceline_lab.host import LabError, require_programs, wait_until
from paceline_lab.janitor import Janitor
from paceline_lab.ledger import Ledger

OWNER = """
import os, sys
from pathlib import Path
from paceline_lab.janitor import Janitor
from paceline_lab.ledger import Ledger

ledger = Ledger.create(Path(sys.argv[1]))
with Janitor(ledger.folder):
    ledger.start("daemon", ["sh", "-c", "echo $$; exec sleep 60"], os.environ)
    sys.stdin.read()
"""


def runs(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def test_a_lab_is_removed_even_when_its_owner_is_killed(tmp_path):
    folder = tmp_path / "lab"
    log = Ledger(folder).log("daemon")
    with subprocess.Popen([sys.executable, "-c", OWNER, folder], stdin=subprocess.PIPE) as owner:
        daemon = int(wait_until("the daemon runs", lambda: log.exists() and log.read_text()))
        assert runs(daemon)
        owner.kill()

    wait_until("the lab is gone", lambda: not folder.exists())
    assert not runs(daemon)


def test_a_dismissed_janitor_leaves_the_lab_and_a_second_one_cannot_start_there(tmp_path):
    ledger = Ledger.create(tmp_path / "lab")
    with Janitor(ledger.folder) as janitor:
        janitor.dismiss()

    with pytest.raises(LabError, match="already up"):
        Ledger.create(ledger.folder)


def test_a_process_that_dies_is_reported_with_its_last_words(tmp_path):
    ledger = Ledger.create(tmp_path / "lab")
    ledger.start("etcd", ["sh", "-c", "echo disk full"], os.environ)

    with pytest.raises(LabError, match="etcd has stopped:\n  disk full"):
        wait_until("it is noticed", ledger.check_processes, timeout_s=10)


def test_a_folder_that_is_not_a_lab_is_never_used_or_removed(tmp_path):
    (tmp_path / "thesis.tex").touch()

    with pytest.raises(LabError, match="something other than a lab"):
        Ledger.create(tmp_path)
    Ledger(tmp_path).undo()
    assert (tmp_path / "thesis.tex").exists()


def test_a_missing_program_is_named_with_its_package():
    with pytest.raises(LabError, match=r"needs no-such-program\..*apt-get install its-package$"):
        require_programs({"sh": "dash", "no-such-program": "its-package"})
