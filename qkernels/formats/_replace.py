"""Replacing a file so that it is either whole and new, or unchanged."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

_ANYONE_MAY_WRITE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_USUAL_MODE = 0o666  # which the umask narrows
_PRIVATE_MODE = 0o600

# Windows cannot open a folder, nor can a user who may only write to it, and some file systems cannot sync one.
_CANNOT_SYNC_FOLDER = (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.EBADF)


def regular_file_status(path: str) -> os.stat_result:
    """As `os.stat`, but anything other than a regular file is an OSError. Even opening a pipe would block."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "the path is a folder; it must be a file", path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "the path is a pipe, socket or device; it must be a regular file", path)
    return status


def _replaceable_status(path: str) -> os.stat_result | None:
    """The status of the file at `path`, or None if there is none yet."""
    folder, name = os.path.split(path)
    if name in ("", os.curdir, os.pardir):
        raise IsADirectoryError(errno.EISDIR, "the path names a folder; it must end in a file's name", path)
    try:
        status = regular_file_status(path)
    except FileNotFoundError:
        if os.path.isdir(folder or os.curdir):
            return None
        raise
    # A rename ignores the file's permissions, and os.access lets root write to anything.
    is_marked_writable = status.st_mode & _ANYONE_MAY_WRITE
    if not is_marked_writable or not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise PermissionError(errno.EACCES, "the file is read-only", path)
    return status


def _inherit_access(draft: str, target: str, status: os.stat_result) -> None:
    unchanged = -1
    if hasattr(os, "chown"):
        # These are two calls because only root may give a file away, but any member of a group may choose it.
        with suppress(OSError):
            os.chown(draft, unchanged, status.st_gid)
        with suppress(OSError):
            os.chown(draft, status.st_uid, unchanged)
    # Beside the mode, this copies Linux's access control lists. Some file systems have neither.
    with suppress(PermissionError):
        shutil.copystat(target, draft)


def _sync_folder(folder: str) -> None:
    """Until the folder is synced, a power cut can undo a rename."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC_FOLDER:
            raise


def _create(draft: str, mode: int, path: str) -> BinaryIO:
    try:
        return open(draft, "xb", opener=partial(os.open, mode=mode))
    except OSError as error:
        raise OSError(error.errno, f"cannot make a temporary file in its folder ({error.strerror})", path) from None


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block ends without an exception. Links are followed."""
    status = _replaceable_status(path)
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    draft = os.path.join(folder, f".qkernels-{secrets.token_hex(8)}.tmp")
    # The draft of a private file must never be open to others, not even while it is empty.
    file = _create(draft, _USUAL_MODE if status is None else _PRIVATE_MODE, path)
    try:
        with file:
            if status is not None:
                _inherit_access(draft, target, status)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException:
        with suppress(OSError):
            os.remove(draft)
        raise
    _sync_folder(folder)
