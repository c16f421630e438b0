"""Real aggregators on the loopback, and the tickets and directives that lead to them."""

import multiprocessing
import os
import signal
import socket
import threading
import time

from paceline.wire.directive import Directive, Endpoint, Reduction
from paceline.wire.frames import HEADER, FrameSocket, Kind
from paceline.wire.tickets import Ticket
from paceline_agent.aggregator.server import Aggregator
from paceline_agent.aggregator.sums import Pool

KEY = b"a key that is long enough"


def ticket(seats, job="job-uid", attempt=1, key=KEY, lasts_s=3600):
    return Ticket(job, attempt, seats, int(time.time()) + lasts_s).signed(key)


def to_aggregators(generation, endpoints, seats, **changes):
    fields = {"aggregators": tuple(endpoints), "ticket": ticket(seats), "trial_every": 0}
    return reduction_directive(generation, Reduction(mode="aggregator", **fields | changes))


def reduction_directive(generation, reduction=None):
    fields = {"job_uid": "job-uid", "attempt": 1, "remediation": f"r{generation}"}
    return Directive(generation=generation, reduction=reduction, **fields).encode()


def listening(folder, jobs=2, window=4, stall_s=10):
    """An aggregator that has yet to serve, and where it is."""
    (folder / "key").write_bytes(KEY)
    listener = socket.create_server(("127.0.0.1", 0))

    def serve(stopped):
        with listener:
            Aggregator(listener, folder / "key", Pool(jobs, window), stall_s).serve(stopped)

    return serve, listener, Endpoint(*listener.getsockname())


class Processes:
    """Aggregators in processes of their own, which a test may have killed or frozen."""

    def __init__(self, folder):
        self._folder, self._started, self._held = folder, [], socket.socket()

    def start(self, after_sums=None, part=0.0, blow=signal.SIGKILL):
        """It gets the blow once it has sent that many sums, and this part of the next."""
        serve, listener, endpoint = listening(self._folder)

        def run():
            if after_sums is not None:
                _doom(after_sums, part, blow)
            serve(threading.Event())

        with listener:
            self._started.append(multiprocessing.get_context("fork").Process(target=run))
            self._started[-1].start()
        return endpoint

    def unused_port(self):
        """Held, so that nothing else can come to listen there."""
        self._held.bind(("127.0.0.1", 0))
        return self._held.getsockname()[1]

    def close(self):
        self._held.close()
        for process in self._started:
            process.kill()
            process.join()


def _doom(sums, part, blow):
    queue, sent = FrameSocket.queue, iter(range(sums))

    def queue_or_die(self, kind, number, payload=b""):
        if kind is Kind.SUM and next(sent, None) is None:
            size = round(part * (HEADER.size + len(payload)))
            queue(self, kind, number, payload)
            self.socket.send(b"".join(self._unsent[0])[:size])
            os.kill(os.getpid(), blow)
        queue(self, kind, number, payload)

    FrameSocket.queue = queue_or_die
