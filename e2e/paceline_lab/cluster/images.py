"""Thin images, so that the lab needs neither a registry nor an image build.

The image is a few links. The host's /usr and its Python environment are mounted, read-only, into
every container. So a pod runs the code being worked on, and no missing dependency can show.
"""

import hashlib
import io
import json
import platform
import re
import shutil
import stat
import sys
import sysconfig
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from paceline import __version__
from paceline_lab.host import LabError, run
from paceline_lab.tools import Tools

PAUSE_IMAGE = "localhost/pause:lab"
_HOST_IMAGES = [f"paceline:{__version__}", f"paceline-trainer:{__version__}"]
_SYSTEM_FOLDERS = [Path(top) for top in ("/bin", "/sbin", "/lib", "/lib64")]
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

_Entry = tuple[tarfile.TarInfo, bytes]


def host_folders() -> list[Path]:
    """What every container sees of the host."""
    specs = map(find_spec, ("paceline", "paceline_agent", "paceline_torch", "torch"))
    sources = (Path(spec.origin).parents[1] for spec in specs if spec and spec.origin)
    system = (top for top in _SYSTEM_FOLDERS if top.is_dir() and not top.is_symlink())
    interpreter = Path(sys.executable).resolve().parents[1]
    folders = {Path("/usr"), Path(sys.prefix), Path(sys.base_prefix), interpreter}
    folders |= {*system, *sources}
    return sorted(folder for folder in folders if not folders & set(folder.parents))


def check_readable(folders: Iterable[Path]) -> None:
    for folder in folders:
        if not folder.stat().st_mode & stat.S_IXOTH:
            raise LabError(
                f"the lab's pods are not root, and cannot read {folder}. "
                f"Allow it with: chmod -R o+rX {folder}"
            )


def write_images(folder: Path) -> list[Path]:
    # A sandbox gets none of the mounts, so it carries its own `sleep`.
    sleep = str(shutil.which("sleep"))
    needed = [sleep, *re.findall(r"(/\S+) \(0x", run("ldd", sleep))]
    pause = _image(
        [PAUSE_IMAGE],
        [_file(path, Path(path).read_bytes()) for path in needed],
        {"Cmd": [sleep, "infinity"]},
    )
    (folder / "pause.tar").write_bytes(pause)
    return [folder / "pause.tar", write_thin_image(folder / "host.tar", _HOST_IMAGES)]


def write_thin_image(
    archive: Path,
    tags: list[str],
    *,
    files: Mapping[str, bytes] | None = None,
    variables: Sequence[str] = (),
    command: Sequence[str] = ("python",),
    shell: bool = True,
) -> Path:
    links = [
        _link(top) for top in _SYSTEM_FOLDERS if top.is_symlink() and (shell or top.name != "bin")
    ]
    entries = [*links, _temporary_folder(), *(_file(*each) for each in (files or {}).items())]
    path = f"PATH={sysconfig.get_path('scripts')}:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    archive.write_bytes(_image(tags, entries, {"Cmd": [*command], "Env": [path, *variables]}))
    return archive


def write_runtime_spec(folder: Path, tools: Tools) -> Path:
    spec = json.loads(run(tools.programs / "ctr", "oci", "spec"))
    spec["process"].pop("rlimits", None)  # it would allow a container only 1024 open files
    options = ["bind", "ro", "nosuid", "nodev"]
    for source in map(str, host_folders()):
        mount = {"type": "bind", "source": source, "destination": source, "options": options}
        spec["mounts"].append(mount)
    file = folder / "runtime-spec.json"
    file.write_text(json.dumps(spec))
    return file


def _image(tags: list[str], entries: list[_Entry], settings: dict[str, list[str]]) -> bytes:
    """One layer, in the format of `docker save`."""
    layer = _tar(entries)
    config = {
        "os": "linux",
        "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"RepoTags": tags, "Config": "config.json", "Layers": ["layer.tar"]}]
    return _tar(
        [
            _file("manifest.json", json.dumps(manifest).encode()),
            _file("config.json", json.dumps(config).encode()),
            _file("layer.tar", layer),
        ]
    )


def _tar(entries: list[_Entry]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for header, content in entries:
            tar.addfile(header, io.BytesIO(content))
    return archive.getvalue()


def _file(path: str, content: bytes) -> _Entry:
    header = tarfile.TarInfo(path.lstrip("/"))
    header.mode, header.size = 0o755, len(content)
    return header, content


def _link(original: Path) -> _Entry:
    header = tarfile.TarInfo(original.name)
    header.type, header.linkname = tarfile.SYMTYPE, str(original.readlink())
    return header, b""


def _temporary_folder() -> _Entry:
    header = tarfile.TarInfo("tmp")
    header.type, header.mode = tarfile.DIRTYPE, 0o1777
    return header, b""
