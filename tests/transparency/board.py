"""How the test and the ranks talk: through files, so that the job's own channels stay its own."""

import contextlib
import json
import pickle
import time

STOCK, WATCHED = "stock", "watched"
POLL_S = 0.01


class Board:
    """Values that are set once. Each is a symbolic link, which is made whole or not at all."""

    def __init__(self, folder):
        self._folder = folder / "board"
        self._folder.mkdir(exist_ok=True)

    def post(self, key, value=True):
        """The first value stands, and is returned."""
        with contextlib.suppress(FileExistsError):
            (self._folder / key).symlink_to(json.dumps(value))
        return self.read(key)

    def read(self, key):
        try:
            return json.loads(str((self._folder / key).readlink()))
        except FileNotFoundError:
            return None

    def wait_for(self, key, unless=None):
        """None if the other key is posted first. The test ends a rank that waits in vain."""
        while (value := self.read(key)) is None and not (unless and self.read(unless)):
            time.sleep(POLL_S)
        return value


class Journal:
    """All that one rank has seen, in order. It outlives a crash."""

    def __init__(self, folder, side, rank):
        self.path = folder / f"{side}-{rank}.journal"

    def write(self, action, subject, value):
        with self.path.open("ab") as file:
            file.write(pickle.dumps((action, subject, value)))

    def read(self):
        entries = []
        ended = contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError)
        with ended, self.path.open("rb") as file:
            while True:
                entries.append(pickle.load(file))
        return entries
