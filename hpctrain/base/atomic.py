"""Outputs that appear whole or not at all, and keep the permissions of what they replace."""

import ctypes
import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ACL = "system.posix_acl_access"
_OWNER = stat.S_IRUSR | stat.S_IWUSR
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # of Linux


def partial_name(target: Path) -> Path:
    """Return a hidden name beside `target` that no other process picks."""
    return target.with_name(f".{target.name}.{os.urandom(6).hex()}.partial")


def new_draft(target: Path, like: Path | None = None) -> Path:
    """Make an empty hidden file beside `target`, with the permissions of `target`.

    If `target` does not exist, the draft follows the file `like`, and without one the umask.
    """
    draft = partial_name(target)
    model = next((path for path in (target, like) if path and path.is_file()), None)
    draft.touch(_OWNER if model else 0o666, exist_ok=False)
    if model:
        copy_permissions(model, draft, _OWNER)
    return draft


def publish(partial: Path, target: Path) -> None:
    """Put a finished file in place in one step, so that it outlives a crash of the node."""
    _sync(partial)
    if target.is_file():
        copy_permissions(target, partial)
    partial.replace(target)
    with suppress(PermissionError):  # A folder may be written to and yet not be readable.
        _sync(target.parent)


def new_draft_folder(target: Path) -> Path:
    """Make an empty hidden folder beside `target`, with the permissions of `target`."""
    draft, is_replacing = partial_name(target), target.is_dir()
    draft.mkdir(stat.S_IRWXU if is_replacing else 0o777)
    if is_replacing:
        copy_permissions(target, draft, stat.S_IRWXU)
    return draft


def publish_folder(partial: Path, target: Path) -> None:
    """Put a finished folder in place, and leave what it replaces at `partial`, to be removed.

    Where the file system cannot swap two names, `target` is missing for a moment, but never mixed.
    """
    for path in (*partial.rglob("*"), partial):
        _sync(path)
    if not target.exists():
        partial.rename(target)
    elif not _swap(partial, target):
        aside = target.rename(partial_name(target))
        try:
            partial.rename(target)
        except BaseException:
            aside.rename(target)
            raise
        aside.rename(partial)
    with suppress(PermissionError):
        _sync(target.parent)


def _swap(first: Path, second: Path) -> bool:
    """Swap two names in one step, and return whether the system could. NFS and Lustre cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


@contextmanager
def replacing(target: Path, like: Path | None = None) -> Iterator[Path]:
    """Yield a new draft to write to, which replaces `target` if the block raises no error."""
    partial = new_draft(target, like)
    try:
        yield partial
        publish(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(target: Path, text: str, like: Path | None = None) -> None:
    with replacing(target, like) as partial:
        partial.write_text(text, encoding="utf-8")


def copy_permissions(source: Path, path: Path, more: int = 0) -> None:
    """Give `path` the group, access list and mode of `source`, and the mode bits `more`."""
    with suppress(OSError):  # Some file systems have no permissions, and `source` may be gone.
        found = source.stat()
        mode = found.st_mode & 0o777 | more
        try:
            if path.stat().st_gid != found.st_gid:
                os.chown(path, -1, found.st_gid)
            _copy_access_list(source, path)
        except OSError:  # The group's bits would then apply to other people.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        path.chmod(mode)


def _copy_access_list(source: Path, path: Path) -> None:
    if _has_access_list(source):
        os.setxattr(path, _ACL, os.getxattr(source, _ACL))
    elif _has_access_list(path):  # inherited from the folder
        os.removexattr(path, _ACL)


def _has_access_list(path: Path) -> bool:
    try:
        return hasattr(os, "listxattr") and _ACL in os.listxattr(path)
    except OSError:
        return False


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Samba and VirtualBox mounts, among others, cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
