"""What can be wrong with a snapshot's file."""

_DUMP = "torch.cuda.memory._dump_snapshot()"


class BadSnapshot(Exception):
    """A file that can't be read as a snapshot.

    The message follows the file's name, and gives the cause and the fix.
    """


def no_snapshot(what: str) -> BadSnapshot:
    return BadSnapshot(f"is {what}, not a memory snapshot. Name a file that {_DUMP} wrote")


def damaged(how: str) -> BadSnapshot:
    return BadSnapshot(f"is {how}. Copy it again, or write it again with {_DUMP}")


def too_large(beyond: str) -> BadSnapshot:
    return BadSnapshot(
        f"is too large: {beyond}. Record less, as with "
        "torch.cuda.memory._record_memory_history(max_entries=100_000)"
    )
