"""A reliable stream of messages, sprayed in chunks over many TCP connections. After STrack.

Each connection, or subflow, has a source port of its own, and so takes its own ECMP path. A stream
goes one way, from a `Sender` to a `Receiver`. They do the I/O for a `Scheduler` and an `Inbox`,
which hold the logic and know no sockets.
"""
