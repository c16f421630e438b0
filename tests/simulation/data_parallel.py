"""A DDP job that can move samples, answer probes, take other routes and sum in the network."""

from collections import Counter
from dataclasses import replace

from paceline.api import Fabric
from paceline.remedies.base import Placement
from paceline.wire.batch_plan import plan_batch
from paceline.wire.directive import TIMED_STEPS
from paceline.wire.links import Link
from paceline.wire.records import BatchRecord, CollectivesRecord, ReductionRecord, Wait
from paceline.wire.ring_order import ring_links, ring_order, tree_links
from simulation.job import RankStep, SimulatedJob

MIB = 2**20
MULTIPATH_MOST_MBPS = 8000
SHARE_OF_BYTES = {"ring": 1, "tree": 0.25}


class DataParallelJob(SimulatedJob):
    """Keyword arguments set any of the attributes below."""

    def __init__(self, ranks=4, ranks_a_node=1, **settings):
        super().__init__(ranks, ranks_a_node)
        self.backend = "gloo"
        self.spines = 1
        """How many times one connection's rate many connections get."""
        self.nodes = ranks // ranks_a_node
        self.compute_ms = 50
        """Of a healthy rank's own samples."""
        self.sizes, self.balanced = (8,) * 8, False
        """The samples in each microbatch, and whether the script lets them be moved."""
        self.bucket_bytes, self.ready_at = (4 * MIB,), (1,)
        """Each bucket, and the share of the compute after which it is ready."""
        self.link_mbps, self.latency_ms, self.aggregator_mbps = 200, 0, 100_000
        self.moving_ms = 0
        """What it costs every rank in each step that any samples are moved."""
        self.reduction_facts = {}
        """Fields of the `ReductionRecord` that are not the usual ones."""
        self.recover()

        self.slow_ranks, self.reduction, self.route = (), None, CollectivesRecord(is_reducible=True)
        self.aggregator_lost, self.link_probes = False, 0
        self._probed_links, self._timed_until, self._reduced_since = [()] * ranks, 0, 0
        self.set(**settings)

    def recover(self):
        self.slowness, self.loading_ms = {}, {}
        """By rank: a factor on its compute, and time that it loses before that."""
        self.slow_links, self.slow_path_mbps = {}, None
        """Rates by pairs of nodes; and on one path of four, which the job's connections take."""
        self.short_of_cpu, self.idle_direction = None, None
        """A rank, and a pair of ranks, whose rates a probe understates."""

    def set(self, **settings):
        assert settings.keys() <= vars(self).keys()
        vars(self).update(settings)
        return self

    def offer(self, aggregators, on=(), used_by=(), collnet=False):
        """Puts the job in a Fabric that has these aggregators, on these nodes."""
        spec = {"nodes": [{"name": f"node-{n}"} for n in range(8)], "collnet": collnet}
        states = [
            {"name": each["name"], "address": f"10.0.0.{n + 1}", "jobs": used_by}
            | ({"node": on[n]} if on else {})
            for n, each in enumerate(aggregators)
        ]
        fabric = {"spec": spec | {"aggregators": aggregators}, "status": {"aggregators": states}}
        fabric = Fabric.model_validate({"metadata": {"name": "lab"}, **fabric})
        nodes = tuple(f"node-{n}" for n in range(self.nodes))
        self.placement = Placement(fabric, "team/llama", nodes)
        return self

    @property
    def mode(self):
        return self.reduction.mode if self.reduction else "ring"

    @property
    def endings(self):
        return [(r.spec.remedy, r.phase, r.reason) for r in self.remediations]

    def _switch_to(self, directive):
        probe = directive.probe
        is_new_probe = probe and probe.time != self.route.probe
        if not (is_new_probe and directive.reduction == self.reduction):
            self.aggregator_lost, self._reduced_since = False, self.step
        self.slow_ranks, self.reduction = directive.slow_ranks, directive.reduction
        self.route = replace(
            self.route,
            was_aided=self.route.was_aided or bool(directive.remediation),
            multipath=directive.multipath,
            avoided_links=directive.avoided_links,
            probe=probe.time if probe else self.route.probe,
        )
        self._timed_until = self.step + TIMED_STEPS if is_new_probe and probe.buckets else 0
        if is_new_probe and probe.links:
            self.link_probes += 1
            self._probed_links = list(map(self._probe, range(self.world_size)))
        elif is_new_probe:
            self._probed_links = [()] * self.world_size

    def _run_step(self):
        pieces = self._pieces()
        compute_ms = [sum(ms for _, _, ms in own) for own in pieces]
        moving_ms = self.moving_ms if self.slow_ranks else 0
        ready_ms = [
            [self.loading_ms.get(rank, 0) + moving_ms + share * ms for share in self.ready_at]
            for rank, ms in enumerate(compute_ms)
        ]
        is_trial = bool(self.reduction) and self.reduction.tries_ring(
            self.step - self._reduced_since
        )
        done_ms = self._sum_buckets(list(map(max, zip(*ready_ms, strict=True))), is_trial)
        self.step_ms = done_ms[-1]
        return [
            RankStep(
                self._waits(rank, self.step_ms - ready_ms[rank][-1]),
                {
                    "batch": self._batch_record(pieces[rank]),
                    "collectives": replace(self.route, links=self._probed_links[rank]),
                    "reduction": self._reduction_record(ready_ms[rank], done_ms, is_trial),
                },
            )
            for rank in range(self.world_size)
        ]

    def _pieces(self):
        """By rank: each size of microbatch that it runs, how many, and their time."""
        sample_ms = self.compute_ms / sum(self.sizes)
        shares = plan_batch((self.sizes,) * self.world_size, self.slow_ranks, False)
        return [
            tuple(
                (size, count, count * size * sample_ms * self.slowness.get(rank, 1))
                for size, count in Counter(piece.size for piece in own).items()
            )
            for rank, own in enumerate(shares)
        ]

    def _sum_buckets(self, ready_ms, is_trial):
        """When each bucket is done, given when the last rank has it ready."""
        if self.reduction and not (is_trial or self.aggregator_lost):
            mbps = min(self.link_mbps, self.aggregator_mbps)
        else:
            order = ring_order(range(self.nodes), self._avoided_nodes(), self.backend == "nccl")
            rate = self._multipath_mbps if self.route.multipath else self._own_mbps
            rates = (rate(*pair) / SHARE_OF_BYTES[use] for pair, use in self._joined(order).items())
            mbps = min(rates, default=self.link_mbps) / self._ring_factor
        done_ms = [0]
        for at, size in zip(ready_ms, self.bucket_bytes, strict=True):
            done_ms.append(max(done_ms[-1], at) + self.latency_ms + size * 8e-3 / mbps)
        return done_ms[1:]

    @property
    def _ring_factor(self):
        """How many times a ring sends the gradients over each link."""
        return 2 * (self.world_size - 1) / self.world_size

    def _avoided_nodes(self):
        return [
            (a // self.ranks_a_node, b // self.ranks_a_node) for a, b in self.route.avoided_links
        ]

    def _own_mbps(self, a, b):
        link_mbps = self.slow_links.get(frozenset((a, b)), self.link_mbps)
        return min(link_mbps, self.slow_path_mbps or link_mbps)

    def _multipath_mbps(self, a, b):
        link_mbps = self.slow_links.get(frozenset((a, b)), self.link_mbps)
        return min(self.spines * link_mbps, MULTIPATH_MOST_MBPS)

    def _joined(self, order):
        """The pairs of nodes over which the gradients go, with what joins them."""
        trees = tree_links(self.nodes) if self.backend == "nccl" else []
        uses = dict.fromkeys(trees, "tree") | dict.fromkeys(ring_links(self.nodes), "ring")
        return {(order[a], order[b]): use for (a, b), use in uses.items()}

    def _probe(self, rank):
        """A node's first rank measures its links in the job's own order."""
        node, place = divmod(rank, self.ranks_a_node)
        joined = {} if place else self._joined(range(self.nodes))
        return tuple(
            self._link(rank, sum(pair) - node, use) for pair, use in joined.items() if node in pair
        )

    def _link(self, rank, other_node, use):
        peer = other_node * self.ranks_a_node
        is_starved = self.short_of_cpu in (rank, peer) or self.idle_direction == (rank, peer)
        mbps = self._multipath_mbps(rank // self.ranks_a_node, other_node)
        mbps = mbps / 10 if is_starved else mbps
        return Link(
            peer=peer,
            ring_nodes=self.nodes,
            step_bytes=round(sum(self.bucket_bytes) * self._ring_factor * SHARE_OF_BYTES[use]),
            mbps=mbps,
            multipath_mbps=mbps if use == "ring" else None,
            is_limited=not is_starved,
            is_troubled=bool(self.slow_path_mbps),
            group="world",
            use=use,
            backend=self.backend,
            has_trees=self.backend == "nccl",
        )

    def _waits(self, rank, ms):
        return (Wait("world", "gradient all_reduce", rank, self.world_size, ms, ms),)

    def _batch_record(self, pieces):
        if not self.balanced:
            return None
        slow_ranks = len(self.slow_ranks)
        return BatchRecord(sizes=self.sizes, lockstep=False, slow_ranks=slow_ranks, pieces=pieces)

    def _reduction_record(self, ready_ms, done_ms, is_trial):
        if not (self.reduction or self.step < self._timed_until):
            return None
        usual = {"nodes": self.nodes, "bits": 32, "values": sum(self.bucket_bytes) // 4}
        return ReductionRecord(
            mode=self.mode,
            trial=is_trial,
            lost=self.aggregator_lost,
            latency_ms=self.latency_ms,
            buckets=len(ready_ms),
            bucket_bytes=self.bucket_bytes,
            ready_ms=tuple(ready_ms),
            done_ms=tuple(done_ms),
            **usual | self.reduction_facts,
        )
