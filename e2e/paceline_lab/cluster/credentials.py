"""The cluster's certificates, and a token and kubeconfig for each of its users."""

import json
import secrets
from pathlib import Path

from paceline_lab.cluster.topology import API_PORT, API_SERVICE_IP, CONTROL_IP


class Credentials:
    def __init__(self, folder: Path) -> None:
        import trustme

        folder.mkdir()
        self._folder = folder
        self.ca = folder / "ca.crt"
        self.api_certificate = folder / "api.crt"
        self.api_key = folder / "api.key"
        self.signing_key = folder / "service-accounts.key"
        self.tokens = folder / "tokens.csv"

        authority = trustme.CA()
        names = CONTROL_IP, API_SERVICE_IP, "127.0.0.1", "kubernetes.default.svc"
        api = authority.issue_cert(*names, common_name="kube-apiserver")
        self.ca.write_bytes(authority.cert_pem.bytes())
        self.api_certificate.write_bytes(api.cert_chain_pems[0].bytes())
        self.api_key.write_bytes(api.private_key_pem.bytes())
        self.signing_key.write_bytes(trustme.CA().private_key_pem.bytes())

    def kubeconfig(
        self, user: str, group: str = "", address: str = f"{CONTROL_IP}:{API_PORT}"
    ) -> Path:
        """Adds the user. The API server reads its users once, when it starts."""
        token = secrets.token_hex(16)
        with self.tokens.open("a") as tokens:
            tokens.write(",".join(filter(None, (token, user, user, group))) + "\n")
        name = "paceline-lab"
        cluster = {"server": f"https://{address}", "certificate-authority": str(self.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "current-context": name,
        }
        file = self._folder / f"{user.rpartition(':')[2]}.kubeconfig"
        file.touch(0o600)
        file.write_text(json.dumps(config, indent=2))
        return file
