"""etcd, the API server, the controllers, the scheduler and DNS, all in one network namespace."""

from collections.abc import Sequence

from paceline_lab.cluster.credentials import Credentials
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import API_PORT, CONTROL_IP, CONTROL_PLANE, SERVICE_NETWORK
from paceline_lab.host import succeeds

_ETCD = "http://127.0.0.1:2379"
_COREFILE = """\
cluster.local in-addr.arpa {{
  bind {address}
  errors
  kubernetes cluster.local in-addr.arpa {{
    kubeconfig "{kubeconfig}" paceline-lab
    pods insecure
    ttl 1
  }}
}}
"""


def start_control_plane(site: Site, credentials: Credentials, only: Sequence[str] = ()) -> None:
    """With `only`, just those controllers run, and neither the scheduler nor DNS."""
    door = site.open_door(CONTROL_IP, API_PORT)
    credentials.kubeconfig("admin", "system:masters", door).rename(site.kubectl.kubeconfig)
    controllers = credentials.kubeconfig("system:kube-controller-manager")
    scheduler = credentials.kubeconfig("system:kube-scheduler")
    corefile = site.folder / "Corefile"
    dns = credentials.kubeconfig("coredns", "system:masters")
    corefile.write_text(_COREFILE.format(address=CONTROL_IP, kubeconfig=dns))

    # Without TLS or fsync, which is fit only for a sealed namespace that nobody relies on.
    _start(
        site,
        "etcd",
        data_dir=site.folder / "etcd",
        listen_client_urls=_ETCD,
        advertise_client_urls=_ETCD,
        listen_peer_urls="http://127.0.0.1:2380",
        unsafe_no_fsync=True,
        logger="zap",
        log_level="warn",
    )
    _start_api_server(site, credentials)
    site.wait_until(
        "the API server is ready", lambda: succeeds(lambda: site.kubectl("get", "--raw=/readyz"))
    )
    _start(
        site,
        "kube-controller-manager",
        kubeconfig=controllers,
        leader_elect=False,
        secure_port=0,
        use_service_account_credentials=True,
        service_account_private_key_file=credentials.signing_key,
        root_ca_file=credentials.ca,
        flex_volume_plugin_dir=site.folder / "volume-plugins",
        kube_api_qps=200,
        kube_api_burst=400,
        controllers=",".join(only) or "*",
    )
    if not only:
        _start(site, "kube-scheduler", kubeconfig=scheduler, leader_elect=False, secure_port=0)
        _start(site, "coredns", conf=corefile)


def _start_api_server(site: Site, credentials: Credentials) -> None:
    _start(
        site,
        "kube-apiserver",
        etcd_servers=_ETCD,
        bind_address=CONTROL_IP,
        advertise_address=CONTROL_IP,
        secure_port=API_PORT,
        service_cluster_ip_range=SERVICE_NETWORK,
        tls_cert_file=credentials.api_certificate,
        tls_private_key_file=credentials.api_key,
        client_ca_file=credentials.ca,
        token_auth_file=credentials.tokens,
        authorization_mode="Node,RBAC",
        # As strict as a hardened cluster, so that the chart's RBAC is put to the test.
        enable_admission_plugins="NodeRestriction,OwnerReferencesPermissionEnforcement",
        allow_privileged=True,
        service_account_issuer="https://kubernetes.default.svc",
        service_account_key_file=credentials.signing_key,
        service_account_signing_key_file=credentials.signing_key,
        kubelet_client_certificate=credentials.api_certificate,
        kubelet_client_key=credentials.api_key,
        kubelet_preferred_address_types="InternalIP",
    )


def _start(site: Site, program: str, **options: object) -> None:
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    site.start(program, CONTROL_PLANE, site.tools.programs / program, *flags)
