"""A link's delay and bandwidth, whatever the order and wherever it posts its receives."""

import pytest

from builders import stage_record
from paceline.telemetry.links import link_timing
from paceline.wire.records import LinkEnd

CLOCK_OFFSET_MS = 5000


def crossing(latency_ms, carry_ms, late_ms):
    """Transfers a second apart. Each receive is posted that long after its send, or before it."""
    sent = [1000.0 * n for n in range(len(late_ms))]
    posted = [at + late for at, late in zip(sent, late_ms, strict=True)]
    started = (max(s, p + latency_ms) for s, p in zip(sent, posted, strict=True))
    return sent, posted, [at + latency_ms + carry_ms for at in started]


def timing(there, back, delegation="Off"):
    def end(outgoing, incoming, offset):
        times = outgoing[0], *incoming[1:]
        sent, posted, arrived = (tuple(ms + offset for ms in each) for each in times)
        return LinkEnd(sent_ms=sent, posted_ms=posted, arrived_ms=arrived)

    near, far = end(there, back, 0), end(back, there, CLOCK_OFFSET_MS)
    return link_timing(
        stage_record(0, downstream=near, delegation=delegation), stage_record(1, upstream=far)
    )


EARLY, LATE, EARLY_AT_FIRST = [-300] * 8, [400, 450] * 4, [-300] + [200] * 7


@pytest.mark.parametrize("back", [EARLY, EARLY_AT_FIRST])
@pytest.mark.parametrize("there", [EARLY, EARLY_AT_FIRST])
def test_latency_is_the_same_whether_receives_are_early_or_late(there, back):
    assert timing(crossing(60, 0, there), crossing(60, 0, back)) == (60, (0, 0))


@pytest.mark.parametrize(("there", "back"), [(EARLY, LATE), (LATE, EARLY), (LATE, LATE)])
def test_a_rank_that_is_always_late_makes_no_link_slow(there, back):
    delay_ms, gaps = timing(crossing(0.2, 0, there), crossing(0.2, 0, back))

    assert (delay_ms, gaps) == (pytest.approx(0.2), (0, 0))


def test_lost_bandwidth_shows_even_where_transfers_never_queue():
    delay_ms, gaps = timing(crossing(0, 80, EARLY_AT_FIRST), crossing(0, 0, EARLY_AT_FIRST))

    assert (delay_ms, gaps) == (40, (80, 0))


def test_hiccups_in_some_transfers_make_no_link_slow():
    sent, posted, arrived = crossing(1, 0, EARLY)
    held_up = [ms + hiccup for ms, hiccup in zip(arrived, [0, 48, 0, 258] * 2, strict=True)]

    assert timing((sent, posted, held_up), crossing(1, 0, EARLY)).delay_ms == 1


def test_one_hiccup_is_no_lost_bandwidth_if_other_transfers_arrive_close_together():
    sent = [0, 1, 2, 100, 101, 102, 200, 201]
    posted = [ms - 300 for ms in sent]
    arrived = [1, 2, 42, 101, 102, 103, 201, 202]

    delay_ms, gaps = timing((sent, posted, arrived), crossing(1, 0, EARLY))

    assert (delay_ms, max(gaps)) == (1, 1)


def test_a_transfer_that_waited_with_a_delegate_still_shows_the_links_delay():
    sent, _, arrived = crossing(60, 0, EARLY)
    asked_for_late = sent, [ms + 780 for ms in arrived], arrived

    assert timing(asked_for_late, asked_for_late, delegation="On") == (60, (0, 0))
