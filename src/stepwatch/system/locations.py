"""Local paths and fsspec URLs: which is which, how they are shown, and how to write there."""

import os
import re
from typing import Any, BinaryIO

from stepwatch.system.errors import InputError, reason_for

_URL = re.compile(r"[a-zA-Z][\w+.-]+(://|::)")
_SECRET = re.compile(r"(?<=://)[^/]*@|\?[^/]*=.*")


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def shown(location: str) -> str:
    """A location without a URL's password or signature, since reports get passed around."""
    return _SECRET.sub("", location) if is_url(location) else location


def file_system(url: str) -> tuple[Any, str]:
    """A URL's fsspec file system, and its path there."""
    from fsspec.core import url_to_fs  # slow to import, and only URLs need it

    system, path = url_to_fs(url)
    return system, path


def create(location: str) -> BinaryIO:
    """A new file, local or remote, with the folders that it needs."""
    if not is_url(location):
        os.makedirs(os.path.dirname(os.path.abspath(location)), exist_ok=True)
        return open(location, "wb")
    system, path = file_system(location)
    make_parent(system, path)
    file: BinaryIO = system.open(path, "wb")
    return file


def make_parent(system: Any, path: str) -> None:
    """Make a remote file's folder, except in an object store, which would create the bucket."""
    if path.startswith("/") or os.path.isabs(path):
        system.makedirs(path.rpartition("/")[0], exist_ok=True)


def append(location: str, text: str) -> None:
    if not is_url(location):
        os.makedirs(os.path.dirname(location) or ".", exist_ok=True)
        with open(location, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
        return
    system, path = file_system(location)
    make_parent(system, path)
    mode = "a" if system.exists(path) else "w"  # not every file system makes a file to append to
    with system.open(path, mode, encoding="utf-8", errors="backslashreplace") as remote:
        remote.write(text)


def remove(location: str) -> None:
    if is_url(location):
        system, path = file_system(location)
        system.rm_file(path)
    else:
        os.unlink(location)


def writable_folder(location: str) -> str:
    """Make a folder and try it out. Return it in a form that a later chdir() does not change."""
    folder = (
        location.rstrip("/") if is_url(location) else os.path.abspath(os.path.expanduser(location))
    )
    trial = f"{folder}/.stepwatch-{os.urandom(4).hex()}"
    try:
        create(trial).close()
        remove(trial)
    except Exception as error:  # each remote file system has errors of its own
        failure = f"can't write to {shown(location)}: {reason_for(error)}"
        raise InputError(f"{failure}. Choose another folder") from None
    return folder
