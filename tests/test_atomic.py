import errno
import os
import stat
import struct

import pytest

from hpctrain.base import atomic

ACL = "system.posix_acl_access"


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def target(tmp_path):
    before = os.umask(0o022)
    (tmp_path / "out").write_text("old")
    yield tmp_path / "out"
    os.umask(before)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400, 0o755])
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_no_more_open(target, mode):
    target.chmod(mode)
    with atomic.replacing(target) as draft:
        assert mode_of(draft) & 0o077 == mode & 0o077
        draft.write_text("new")
    assert (target.read_text(), mode_of(target)) == ("new", mode)


def test_a_new_file_follows_another_or_else_the_umask(target):
    target.chmod(0o600)
    for name, like in (("a", target), ("b", None), ("c", target.with_name("gone"))):
        atomic.write_text(target.with_name(name), "new", like)
    assert [mode_of(target.with_name(name)) for name in "abc"] == [0o600, 0o644, 0o644]


def test_a_replaced_file_keeps_its_group_or_closes_to_the_new_one(target, monkeypatch):
    others = set(os.getgroups() if os.getuid() else [4321]) - {target.stat().st_gid}
    if not others:
        pytest.skip("This user is in one group only.")
    os.chown(target, -1, group := others.pop())
    target.chmod(0o640)
    atomic.write_text(target, "new")
    assert (target.stat().st_gid, mode_of(target)) == (group, 0o640)

    def forbidden(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", forbidden)
    atomic.write_text(target, "newer")
    assert mode_of(target) == 0o600


def test_a_replaced_file_keeps_its_access_list(target):
    # user::rw- user:4321:r-- group::--- mask::r-- other::---, as in linux/posix_acl_xattr.h
    entries = [(1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *one) for one in entries)
    try:
        os.setxattr(target, ACL, listed)
    except (OSError, AttributeError):
        pytest.skip("This file system has no access lists.")
    atomic.write_text(target, "new")
    assert os.getxattr(target, ACL) == listed


def test_a_folder_that_cannot_be_synced_is_no_error_but_a_failing_disk_is(target, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", sync)
    code = errno.EINVAL
    atomic.write_text(target, "new")
    assert target.read_text() == "new"
    code = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        atomic.write_text(target, "newer")
