"""Fetches the cluster's programs into the cache. Nothing is installed system-wide."""

import asyncio
import fcntl
import hashlib
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from paceline_lab.host import LabError, require_modules, run
from paceline_lab.paths import cache_folder

_CONDA_FORGE = (
    "kubernetes-server 1.34.*",
    "kubernetes-node 1.34.*",
    "kubernetes-client 1.34.*",
    "kubernetes-helm 4.*",
    "cni-plugins",
    "coredns",
    "etcd",
    "prometheus",
    "runc",
)
# conda-forge has none of containerd, nftables and FRR.
_DEBIAN = (
    "containerd",
    "nftables",
    "libnftables1",
    "libnftnl11",
    "libmnl0",
    "libxtables12",
    "libjansson4",
    "libedit2",
    "libbsd0",
    "frr",
    "libc-ares2",
    "libcap2",
    "libjson-c5",
    "libyang2",
    "libreadline8",
    "libunwind8",
)


@dataclass(frozen=True)
class Tools:
    prefix: Path

    @property
    def programs(self) -> Path:
        return self.prefix / "bin"

    @property
    def clients(self) -> Path:
        """kubectl and Helm alone, fit for a user's PATH."""
        return self.prefix / "clients"

    @property
    def cni_plugins(self) -> Path:
        return self.prefix / "lib/cni"


def cached_tools() -> Tools:
    recipe = hashlib.sha256(repr((_CONDA_FORGE, _DEBIAN)).encode()).hexdigest()[:8]
    return Tools(cache_folder() / f"tools-{recipe}")


def fetch_tools(progress: Callable[[str], None]) -> Tools:
    """The programs, from the cache if they are there."""
    tools = cached_tools()
    complete = tools.prefix / "complete"
    tools.prefix.parent.mkdir(parents=True, exist_ok=True)
    with tools.prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if complete.exists():
            return tools
        require_modules("rattler")
        if not shutil.which("apt-get"):
            raise LabError(
                "the lab unpacks containerd, nftables and FRR from the system's Debian packages, "
                "and there is no apt-get here. `paceline-lab demo --local` needs none."
            )
        shutil.rmtree(tools.prefix, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=tools.prefix.parent) as downloads:
            progress(f"Fetching Kubernetes and Helm from conda-forge into {tools.prefix}")
            asyncio.run(_install_from_conda_forge(tools, Path(downloads)))
            progress("Unpacking containerd, nftables and FRR from Debian packages")
            _unpack_from_debian(tools, Path(downloads))
        tools.clients.mkdir()
        for name in "kubectl", "helm":
            (tools.clients / name).symlink_to(tools.programs / name)
        complete.touch()
    return tools


async def _install_from_conda_forge(tools: Tools, downloads: Path) -> None:
    import rattler

    try:
        records = await rattler.solve(
            ["conda-forge"],
            _CONDA_FORGE,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, tools.prefix, cache_dir=downloads / "conda", show_progress=sys.stderr.isatty()
        )
    except Exception as error:  # rattler's errors have no common base
        raise LabError(f"cannot fetch the cluster's programs from conda-forge: {error}") from error


def _unpack_from_debian(tools: Tools, downloads: Path) -> None:
    (downloads / "lists/partial").mkdir(parents=True)
    # An index of its own: the system's may be stale, and is not ours to refresh.
    apt = ["env", "-C", str(downloads), "apt-get", "-qq", "-oAPT::Sandbox::User=root"]
    apt += [f"-oDir::State::Lists={downloads}/lists", f"-oDir::Cache={downloads}"]
    run(*apt, "update")
    run(*apt, "download", *_DEBIAN)
    unpacked = tools.prefix / "debian"
    for package in downloads.glob("*.deb"):
        run("dpkg", "--extract", package, unpacked)

    for name in "containerd", "containerd-shim-runc-v2", "ctr":
        (tools.programs / name).symlink_to(unpacked / "usr/bin" / name)
    folders = (*unpacked.glob("usr/lib/*-linux-gnu"), *unpacked.glob("usr/lib/*-linux-gnu/frr"))
    libraries = shlex.quote(":".join(map(str, (*folders, *unpacked.glob("lib/*-linux-gnu")))))
    for path in "usr/sbin/nft", "usr/lib/frr/zebra", "usr/lib/frr/bgpd", "usr/bin/vtysh":
        program, wrapper = shlex.quote(str(unpacked / path)), tools.programs / Path(path).name
        wrapper.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {program} "$@"\n')
        wrapper.chmod(0o755)
