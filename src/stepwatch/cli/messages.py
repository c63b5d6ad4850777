"""One-line messages on stderr."""

from stepwatch._stderr import write_stderr


def say(message: str) -> None:
    from stepwatch.render.text import plain

    write_stderr(f"stepwatch: {plain(message)}\n")
