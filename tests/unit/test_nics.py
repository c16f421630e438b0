import json

import pytest
from typer.testing import CliRunner

from captures import public_data, write_logs
from paceline.telemetry.counters import Port, anomalies, increase, trouble_of
from paceline_agent.cli import app
from paceline_agent.nics.watch import all_ports


def nics(*arguments):
    result = CliRunner().invoke(app, ["nics", "--json", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return {(port["device"], port["port"]): port for port in json.loads(result.stdout)}


def test_a_sysfs_tree_is_read_with_its_units_and_its_gaps(tmp_path):
    files = {
        "mlx5_0/hw_counters/out_of_buffer": "7",
        "mlx5_0/ports/1/rate": "2.5 Gb/sec (1X SDR)",
        "mlx5_0/ports/1/hw_counters/lifespan": "10",
        "mlx5_0/ports/1/counters/port_xmit_data": "100",
        "mlx5_0/ports/1/counters/port_rcv_data": "4294967295",
        "mlx5_0/ports/1/counters_ext/port_rcv_data_64": "5000000000",
        "mlx5_0/ports/1/counters/link_downed": "255",
        "mlx5_0/ports/1/counters/symbol_error": "N/A (no PMA)",
        "efa_0/ports/1/hw_counters/tx_bytes": "100",
    }
    ports = nics("--sysfs", write_logs(tmp_path, {n: f"{t}\n".encode() for n, t in files.items()}))

    mlx, efa = ports["mlx5_0", 1], ports["efa_0", 1]
    assert (mlx["rate_gbps"], mlx["tx_bytes"], mlx["rx_bytes"]) == (2.5, 400, 20_000_000_000)
    assert mlx["saturated"] == ["link_downed", "port_rcv_data"]
    assert (mlx["counters"]["symbol_error"], mlx["counters"]["out_of_buffer"]) == (None, 7)
    assert "lifespan" not in mlx["counters"]
    assert (efa["rate_gbps"], efa["tx_bytes"], efa["rx_bytes"]) == (None, 100, None)


def test_without_rdma_the_kernels_own_counters_stand_in(tmp_path):
    for port in all_ports(tmp_path) or pytest.skip("this machine has no interface"):
        assert port.tx_bytes >= 0
        assert {"tx_dropped", "qdisc_drops", "RetransSegs"} <= port.counters.keys()


@pytest.mark.parametrize(
    ("name", "before", "after", "rise"),
    [
        pytest.param("packet_seq_err", 5, 9, 4, id="plain"),
        pytest.param("packet_seq_err", 2**32 - 2, 3, 5, id="wrapped"),
        pytest.param("packet_seq_err", 5000, 3, None, id="reset"),
        pytest.param("port_xmit_wait", 2**32 - 2, 3, None, id="reset, since it cannot wrap"),
        pytest.param("link_downed", 255, 255, None, id="stuck"),
        pytest.param("symbol_error", None, 3, None, id="unreadable"),
    ],
)
def test_a_counters_rise(name, before, after, rise):
    assert increase(name, before, after) == rise


def signs(*ports):
    def idle(port):
        zeros = dict.fromkeys(port.counters, 0)
        return Port(device=port.device, port=port.port, tx_bytes=0, counters=zeros)

    return [(s.port, s.trouble) for s in anomalies(list(map(idle, ports)), ports, 10, {})]


def port(device="mlx5_0", sent=10**9, gbps=400, number=1, model="CX7", **counters):
    return Port(
        device=device, model=model, port=number, rate_gbps=gbps, tx_bytes=sent, counters=counters
    )


@pytest.mark.parametrize(
    ("counter", "rise", "trouble"),
    [
        ("rx_prio3_pause_duration", 3_000_000, "congestion"),
        ("rx_prio3_pause_duration", 30_000, None),
        ("bw_out_allowance_exceeded", 5000, "congestion"),
        ("pfc_pri3_tx_duration_us", 3_000_000, "slow host"),
        ("retrans_pkts", 500, "loss"),
        ("rx_crc_errors.nic", 1, "bad cable"),
        ("rx_write_requests", 10**9, None),
    ],
)
def test_what_a_moving_counter_is_a_sign_of(counter, rise, trouble):
    assert signs(port(**{counter: rise})) == [("mlx5_0:1", trouble)] * bool(trouble)


def test_a_link_is_down_trained_against_its_siblings_or_its_own_past():
    assert signs(port(gbps=25)) == []
    assert signs(port(), port("mlx5_1", gbps=100)) == [("mlx5_1:1", "down-trained link")]
    assert anomalies([port(sent=0)], [port(gbps=100)], 10, {"mlx5_0:1": 400})


def test_a_storage_nic_is_no_down_trained_link():
    assert signs(port(), port("mlx5_1", gbps=200, model="BF3")) == []
    assert signs(port(model=""), port("mlx5_1", gbps=200, model="")) == []
    assert signs(port(), port("mlx5_1", gbps=200), port("mlx5_2", gbps=200)) == []


@pytest.mark.parametrize(
    ("counters", "sent"),
    [
        ({"tx_rdma_ucast_bytes": 70, "tx_rdma_mcast_bytes": 2}, 72),
        ({"ip4OutOctets": 70, "ip6OutOctets": 2}, 72),
        ({"port_xmit_data": 0, "tx_bytes_phy": 72}, 72),
        ({"unheard_of_bytes": 72}, None),
    ],
    ids=["ionic", "irdma", "the physical function under SR-IOV", "unknown"],
)
def test_each_vendors_traffic_is_found(counters, sent):
    assert Port(device="nic", counters=counters).with_traffic().tx_bytes == sent


def test_a_port_whose_traffic_cannot_be_read_says_so(tmp_path):
    folder = write_logs(tmp_path, {"new_0/ports/1/hw_counters/unheard_of_bytes": b"1"})
    assert "cannot be read" in CliRunner().invoke(app, ["nics", "--sysfs", str(folder)]).stdout


def test_a_bonded_port_has_the_statistics_of_both_its_wires(tmp_path, monkeypatch):
    files = {
        "ib/mlx5_bond_0/ports/1/gid_attrs/ndevs/0": b"bond0",
        "net/bond0/bonding/slaves": b"eth0 eth1",
    }
    write_logs(tmp_path, files)
    wires = {name: {"tx_bytes_phy": 10, "rx_crc_errors_phy": 1} for name in ("eth0", "eth1")}
    plain = [Port(device=name) for name in ("bond0", *wires)]
    monkeypatch.setattr("paceline_agent.nics.sysfs.NET", tmp_path / "net")
    monkeypatch.setattr("paceline_agent.nics.watch.interfaces", lambda: plain)
    monkeypatch.setattr("paceline_agent.nics.watch.driver_statistics", lambda n: wires.get(n, {}))

    (bond,) = all_ports(tmp_path / "ib")

    assert (bond.tx_bytes, bond.counters["rx_crc_errors_phy"]) == (20, 2)


def test_a_port_that_the_job_does_not_use_shows_nothing():
    spare = port("mlx5_1", sent=1000, gbps=10, symbol_error=50)
    storage = port("eth0", number=None, tx_dropped=5000)

    assert signs(port(), spare, storage) == []


def test_the_public_sysfs_trees():
    h100 = nics("--sysfs", public_data("sysfs-gpud-h100"))["mlx5_0", 1]
    assert (h100["rate_gbps"], h100["tx_bytes"]) == (400, 4 * 230442669431839)
    assert h100["saturated"] == ["excessive_buffer_overrun_errors"]

    exporter = nics("--sysfs", public_data("sysfs-node-exporter"))
    assert set(exporter["i40iw0", 1]["counters"].values()) == {None}
    assert exporter["mlx4_0", 1]["saturated"] == ["port_xmit_wait"]

    rates = {
        name: port["rate_gbps"]
        for name, port in nics("--sysfs", public_data("sysfs-procfs")).items()
    }
    assert rates == {("hfi1_0", 1): 100, ("mlx4_0", 1): 40, ("mlx4_0", 2): 40, ("mlx5_0", 1): 25}


@pytest.mark.parametrize(
    ("driver", "sent", "troubles"),
    [
        ("mlx5_core", 2662454044895, 4),
        ("bnxt_en", 770394433789550, 4),
        ("ice", 74057390445, 4),
        ("ena", pytest.approx(1.6e9, rel=0.05), 0),
    ],
)
def test_the_public_ethtool_samples(driver, sent, troubles):
    (read,) = nics("--ethtool", public_data("ethtool") / f"{driver}.txt").values()

    assert read["tx_bytes"] == sent
    assert len(set(map(trouble_of, read["counters"])) - {None}) == troubles
