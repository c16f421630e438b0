"""What observe() needs of torch's private API. Without it, only a hang's culprit goes unnamed."""

from typing import Any

from torch.distributed import distributed_c10d


def collectives_begun() -> tuple[int, ...]:
    """A count for each of this process's groups; none if they cannot be read."""
    try:
        groups: list[Any] = list(distributed_c10d._world.pg_map)
        return tuple(group._get_sequence_number_for_group() for group in groups)
    except (AttributeError, RuntimeError):
        return ()
