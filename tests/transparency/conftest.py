from contextlib import closing

import pytest

from transparency.trial import ForkServer


def parse_seeds(text):
    seeds = []
    for span in text.split(","):
        first, _, last = span.partition("-")
        seeds += range(int(first), int(last or first) + 1)
    return seeds


def pytest_addoption(parser):
    parser.addoption(
        "--seeds",
        type=parse_seeds,
        help="in place of the short run, the programs of these seeds, as in 17 or 0-99,250",
    )


@pytest.fixture(scope="session")
def server():
    with closing(ForkServer()) as server:
        yield server
