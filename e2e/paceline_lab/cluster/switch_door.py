"""Stands in for each spine's SSH server. It admits one key, and runs nothing but the real vtysh."""

import asyncio
import shlex
import sys
from functools import partial
from pathlib import Path

import asyncssh

from paceline_lab.cluster.topology import CONTROL_IP, SPINES, Spine


def port_of(spine: Spine) -> int:
    return 2200 + spine.number


def write_keys(folder: Path, access: Path) -> None:
    host, client = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    host.write_private_key(folder / "switch-host-key")
    client.write_public_key(folder / "switch-authorized-keys")
    public = host.export_public_key().decode()
    access.mkdir()
    (access / "username").write_text("paceline")
    client.write_private_key(access / "ssh-privatekey")
    lines = (f"[{CONTROL_IP}]:{port_of(spine)} {public}" for spine in SPINES)
    (access / "known_hosts").write_text("".join(lines))


async def _serve(vtysh: str, folder: Path, session: asyncssh.SSHServerProcess[bytes]) -> None:
    words = shlex.split(session.command or "")
    if words[:1] != ["vtysh"]:
        session.exit(127)
        return
    process = await asyncio.create_subprocess_exec(
        vtysh,
        f"--vty_socket={folder}",
        f"--config_dir={folder}",
        "--histfile=/dev/null",
        *words[1:],
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    output, errors = await process.communicate()
    session.stdout.write(output)
    session.stderr.write(errors)
    session.exit(process.returncode or 0)


async def _main(folder: Path, vtysh: str) -> None:
    for spine in SPINES:
        await asyncssh.listen(
            CONTROL_IP,
            port_of(spine),
            server_host_keys=[folder / "switch-host-key"],
            authorized_client_keys=str(folder / "switch-authorized-keys"),
            process_factory=partial(_serve, vtysh, folder / spine.name),
            encoding=None,
        )
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(_main(Path(sys.argv[1]), sys.argv[2]))
