"""Inspector's newer formats and lost records, and the flight recorder's dumps."""

import json
import pickle
import random

import pytest

from analyzing import analyze, findings, verdict
from captures import public_data, write_logs

SIZES = 2**24, 2**22, 2**20


def dumps_of(rank, steps, slow):
    """One for each step. Rank 2 is 100 ms late in the slow ones."""
    now_us, dice = 1_790_000_000_000_000, random.Random(rank)
    for step in range(steps):
        late_us = 100_000 * (step in slow)
        now_us += 60_000 + late_us
        context = {
            "header": {"id": "0x1", "rank": rank, "n_ranks": 4, "nnodes": 4},
            "metadata": {"hostname": f"gpu-{rank}", "pid": 1, "dump_timestamp_us": now_us},
        }
        records = [
            {"coll": "AllReduce", "coll_sn": 3 * step + place, "coll_msg_size_bytes": size}
            | {"coll_exec_time_us": size // 4000 + dice.randrange(20)}
            for place, size in enumerate(SIZES)
        ]
        records[0]["coll_exec_time_us"] += late_us * (rank != 2)
        yield context, [{"coll_perf": record} for record in records]


def logs(lines_of, steps=60, slow=range(20, 40)):
    def log(rank):
        lines = (line for dump in dumps_of(rank, steps, slow) for line in lines_of(rank, *dump))
        return "".join(json.dumps(line) + "\n" for line in lines).encode()

    return {f"gpu-{rank}.log": log(rank) for rank in range(4)}


def batches(version, dropped=0):
    def lines_of(_rank, context, records):
        context["metadata"]["inspector_output_format_version"] = version
        return [context | {"dump_stats": {"coll_dropped_since_last_dump": dropped}}, *records]

    return lines_of


def test_records_may_follow_one_header_and_the_plugins_own_losses_are_told(tmp_path):
    write_logs(tmp_path, logs(batches("v4.3", dropped=2)))

    assert verdict(tmp_path) == [("Compute", ["gpu-2"])]
    assert "Inspector lost 480 records" in " ".join(analyze(tmp_path).stderr.split())


def test_an_unknown_version_is_named_and_read_as_far_as_it_can_be(tmp_path):
    write_logs(tmp_path, logs(batches("v7.0")))

    assert verdict(tmp_path) == [("Compute", ["gpu-2"])]
    assert "'v7.0'" in analyze(tmp_path).stderr


def test_a_ring_that_overflows_between_dumps_breaks_no_finding_apart(tmp_path):
    def lines_of(rank, context, records):
        kept = (r for r in records if (r["coll_perf"]["coll_sn"] + 20 * rank) % 400 >= 200)
        return [context | record for record in kept]

    (found,) = findings(write_logs(tmp_path, logs(lines_of, 900, range(300, 700))))

    assert (found["hosts"], found["cost_ms"]) == (["gpu-2"], pytest.approx(100, rel=0.1))


def flight_dump(*groups):
    """Each is a group's number, its members, how many collectives began, and how many ended."""
    entries = [
        {
            "process_group": (str(number), "mesh_shard" if number < 3 else "undefined"),
            "collective_seq_id": count,
            "profiling_name": "nccl:_all_gather_base",
            "state": "completed" if count <= ended else "started",
            "retired": count <= ended,
            "is_p2p": False,
        }
        for number, _, begun, ended in groups
        for count in range(1, begun + 1)
    ]
    config = {str(number): {"ranks": str(ranks)} for number, ranks, _, _ in groups}
    return {"version": "2.10", "pg_config": config, "entries": entries}


HUNG = [
    flight_dump((1, [0, 1], 8, 8), (3, [0, 2], 5, 4)),
    flight_dump((1, [0, 1], 8, 8), (4, [1, 3], 5, 4)),
    flight_dump((2, [2, 3], 6, 6), (3, [0, 2], 4, 4)),
    flight_dump((2, [2, 3], 7, 6), (4, [1, 3], 4, 4)),
]


@pytest.mark.parametrize("encode", [pickle.dumps, lambda dump: json.dumps(dump).encode()])
def test_the_flight_recorders_dumps_name_the_rank_the_group_and_the_collective(tmp_path, encode):
    write_logs(tmp_path, {f"nccl_trace_rank_{n}": encode(dump) for n, dump in enumerate(HUNG)})

    (found,) = findings(tmp_path)

    assert (found["kind"], found["ranks"]) == ("Hang", [2])
    assert "collective 7 (_all_gather_base) of process group mesh_shard (2)" in found["evidence"]
    assert "Hang: rank 2" in analyze(tmp_path).stdout


def test_a_rank_that_left_no_dump_is_pointed_out_and_its_waiters_are_not_blamed(tmp_path):
    write_logs(tmp_path, {f"rank_{n}": pickle.dumps(HUNG[n]) for n in (0, 1, 3)})

    (found,) = findings(tmp_path)

    assert (found["ranks"], found["evidence"].endswith("died first: 2")) == ([], True)


def hangs_in(folder, dumps):
    write_logs(folder, {f"rank_{rank}": pickle.dumps(dump) for rank, dump in enumerate(dumps)})
    return [found["ranks"] for found in findings(folder)]


def only_unfinished(begun, ended):
    dump = flight_dump((1, [0, 1, 2, 3], begun, ended))
    entries = [entry | {"pg_id": 5} for entry in dump["entries"] if not entry["retired"]]
    return dump | {"entries": entries, "pg_status": {"5": {"last_enqueued_collective": begun}}}


@pytest.mark.parametrize(
    ("begun", "ended", "named"),
    [(40, 40, [2]), (42, 37, [2]), (42, 39, []), (42, 42, [])],
    ids=["its host hangs", "its GPU has failed", "it ends one later", "it has ended all"],
)
def test_dumps_of_only_the_unfinished_operations_place_a_hang(tmp_path, begun, ended, named):
    dumps = [only_unfinished(42, 40)] * 4
    dumps[2] = only_unfinished(begun, ended)

    assert hangs_in(tmp_path, dumps) == [named]


@pytest.mark.parametrize(("begun", "hangs"), [(3, []), (4, [[0]])], ids=["healthy", "hung"])
def test_the_transfers_of_a_batch_end_with_it(tmp_path, begun, hangs):
    transfer = {"process_group": ("9", "mesh_pp"), "collective_seq_id": 0, "is_p2p": True}
    batch = [
        transfer | {"profiling_name": "nccl:send 0->1", "state": "scheduled"},
        transfer | {"profiling_name": "nccl:coalesced", "state": "completed"},
    ]
    dumps = [flight_dump((1, [0, 1], count, 3)) for count in (3, begun)]

    batched = [dump | {"entries": batch * 2 + dump["entries"]} for dump in dumps]

    assert hangs_in(tmp_path, batched) == hangs


@pytest.mark.parametrize(
    ("case", "culprits"),
    [
        ("gpu_error_1st", [12, 14]),
        ("gpu_error_2nd", [9, 14]),
        ("lock_gil_1st", [9, 14]),
        ("lock_gil_2nd", [10, 15]),
    ],
)
def test_megatrons_real_hangs_name_the_ranks_that_nvidia_broke(case, culprits):
    (found,) = findings(public_data("nvrx-dumps") / case)
    assert found["ranks"] == culprits


def test_a_profilers_trace_is_not_called_a_damaged_dump(tmp_path):
    trace = {"schemaVersion": 1, "distributedInfo": {"pg_config": []}, "traceEvents": []}
    write_logs(tmp_path, {"trace_rank0.json": json.dumps(trace, indent=2).encode()})

    assert "a trace of torch.profiler" in " ".join(analyze(tmp_path).stderr.split())


def test_a_small_pickle_that_unpacks_to_gigabytes_is_refused(tmp_path):
    dump = flight_dump((1, [0], 1, 1))
    dump["entries"] = [dump["entries"][0] | {"input_sizes": [[1] * 1000] * 1000}] * 1000
    write_logs(tmp_path, {"rank_0": pickle.dumps(dump)})

    assert "it unpacks to far more" in " ".join(analyze(tmp_path).stderr.split())


def test_dumps_with_timings_also_show_a_rank_that_was_late(tmp_path):
    def dump(rank):
        entries = [
            {
                "process_group": ("0", "default_pg"),
                "collective_seq_id": record["coll_perf"]["coll_sn"],
                "profiling_name": "nccl:all_reduce",
                "input_sizes": [[record["coll_perf"]["coll_msg_size_bytes"]]],
                "duration_ms": record["coll_perf"]["coll_exec_time_us"] / 1000,
                "time_discovered_completed_ns": 1000 * context["metadata"]["dump_timestamp_us"],
                "state": "completed",
            }
            for context, records in dumps_of(rank, 60, range(20, 40))
            for record in records
        ]
        return pickle.dumps({"pg_config": {"0": {"ranks": "[0, 1, 2, 3]"}}, "entries": entries})

    write_logs(tmp_path, {f"rank_{rank}": dump(rank) for rank in range(4)})

    assert [(f["kind"], f["ranks"]) for f in findings(tmp_path)] == [("Compute", [2])]


def test_a_dump_is_never_run_as_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    write_logs(tmp_path, {"rank_0": pickle.dumps({"pg_config": Planted()})})
    write_logs(tmp_path, {"rank_1": pickle.dumps(HUNG[1])})

    assert "it holds code" in " ".join(analyze(tmp_path).stderr.split())
    assert not (tmp_path / "touched").exists()
