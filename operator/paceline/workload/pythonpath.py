"""Puts a folder first on a container's PYTHONPATH, and changes nothing else about how it starts.

A variable in the pod replaces the image's own, which only the running container can see. So unless
the pod has replaced it already, a launcher edits it in the container, and then becomes the command.
The launcher is part of the command line, and so needs no file. A shell would drop and reset
variables, so it is the image's Python, unless the command starts that very shell anyway.
"""

import re

from paceline.api.base import Manifest

IMAGES_PYTHON = "python3"

_PYTHON = re.compile(r"python(3(\.\d+t?)?)?")
_IN_PYTHON = r"""# Paceline: puts a folder first on PYTHONPATH, and becomes the command.
import os, signal, sys
folder, *command = sys.argv[1:]
try:  # os.environ may have gained LC_CTYPE
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    variables = {name: value for name, _, value in entries if name}
except OSError:
    variables = dict(os.environb)
if os.path.isdir(folder):
    path = os.fsencode(folder), variables.get(b"PYTHONPATH")
    variables[b"PYTHONPATH"] = b":".join(filter(None, path))
for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(ignored_by_python, signal.SIG_DFL)
try:
    os.execvpe(command[0], command, variables)
except OSError as error:
    sys.exit(command[0] + ": " + error.strerror)
"""
_IN_SHELL = 'if [ -d "$0" ]; then export PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}"; fi; exec "$@"'


def can_prepend(container: Manifest) -> bool:
    """An image's entry point is unknown, so no launcher can come before it."""
    return bool(container.get("command") or _stated_variable(container))


def prepend(container: Manifest, folder: str) -> None:
    """The folder need not exist when the container starts."""
    if stated := _stated_variable(container):
        value = ":".join(filter(None, (folder, stated.get("value"))))
        container["env"] = [
            variable | {"value": value} if variable is stated else variable
            for variable in container["env"]
        ]
    else:
        command = container["command"]
        container["command"] = [*_launcher(str(command[0])), folder, *command]


def _stated_variable(container: Manifest) -> Manifest | None:
    """The pod's own PYTHONPATH, unless its value is known only when the container starts."""
    last_first: list[Manifest] = list(reversed(container.get("env") or ()))
    stated = next((each for each in last_first if each.get("name") == "PYTHONPATH"), None)
    if not stated or stated.get("valueFrom"):
        return None
    value = stated.get("value") or ""
    return stated if isinstance(value, str) and "$(" not in value else None


def _launcher(program: str) -> list[str]:
    name = program.rpartition("/")[2]
    if name in ("sh", "dash"):
        return [program, "-c", _IN_SHELL]
    if name == "bash":  # --posix keeps it from running the image's BASH_ENV a second time
        return [program, "--posix", "-c", f"set +o posix; {_IN_SHELL}"]
    python = program if _PYTHON.fullmatch(name) else IMAGES_PYTHON
    return [python, "-I", "-S", "-c", _IN_PYTHON]
