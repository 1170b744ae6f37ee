"""What save does to the file system, and which paths save and load refuse."""

import errno
import os
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import qkernels as qk

OLD = {"w": qk.pack_weights([[1]])}
NEW = {"w": qk.pack_weights(np.ones((300, 300), np.int8))}
OTHER_USER, OTHER_GROUP = 12345, 23456

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's modes, links and pipes")
root_only = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root may act for other users")


@pytest.fixture
def path(tmp_path):
    qk.save(tmp_path / "w", OLD)
    return tmp_path / "w"


def assert_untouched(path):
    assert qk.load(path) == OLD
    assert os.listdir(path.parent) == [path.name]


def test_wrong_weights_leave_the_old_file(path):
    with pytest.raises(TypeError, match="PackedWeights"):
        qk.save(path, NEW | {"other": "text"})
    with pytest.raises(ValueError, match="surrogate"):
        qk.save(path, {"\ud800": NEW["w"]})
    assert_untouched(path)


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_leaves_the_old_file(path, monkeypatch, step, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(error):
        qk.save(path, NEW)
    assert_untouched(path)


@posix_only
def test_running_out_of_room_leaves_the_old_file(path):
    done = run_python(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        qk.save({str(path)!r}, {{"w": qk.pack_weights(np.ones((300, 300), np.int8))}})
    """)
    assert f"OSError: [Errno {errno.EFBIG}]" in done.stderr
    assert_untouched(path)


def test_a_read_only_file_is_refused(path):
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        qk.save(path, NEW)
    assert_untouched(path)


@pytest.mark.parametrize("ending", ["", "/", "/.", "/missing/", "/missing/.", "/missing/..", "/w/"])
def test_a_folder_is_refused(path, ending):
    with pytest.raises(IsADirectoryError, match="folder"):
        qk.save(f"{path.parent}{ending}", NEW)
    assert_untouched(path)


@pytest.mark.parametrize("ending", ["missing/w", "w/w"])
def test_a_missing_folder_is_refused(path, ending):
    with pytest.raises(OSError) as caught:
        qk.save(path.parent / ending, NEW)
    assert caught.value.filename == str(path.parent / ending)
    assert_untouched(path)


def test_loading_a_folder_or_nothing(tmp_path):
    with pytest.raises(IsADirectoryError, match="is a folder"):
        qk.load(tmp_path)
    with pytest.raises(FileNotFoundError):
        qk.load(tmp_path / "missing")


@posix_only
@pytest.mark.parametrize("name", ["pipe", "link"])
def test_a_pipe_is_refused(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with pytest.raises(OSError, match="regular file"):
        qk.save(tmp_path / name, NEW)
    with pytest.raises(OSError, match="regular file"):
        qk.load(tmp_path / name)
    assert (tmp_path / name).is_fifo()


def test_the_longest_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "w" * (255 if os.name == "posix" else 100)
    qk.save(name, NEW)
    assert qk.load(name) == NEW


@posix_only
def test_a_new_file_has_the_usual_mode(path):
    usual = path.with_name("usual")
    usual.touch()
    assert path.stat().st_mode == usual.stat().st_mode


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o777], ids=oct)
def test_modes_and_links_are_kept(path, mode):
    path.chmod(mode)
    os.utime(path, (0, 0))
    link = path.with_name("link")
    link.symlink_to(path.name)
    qk.save(link, NEW)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert path.stat().st_mtime > 0
    assert qk.load(path) == NEW


@root_only
def test_root_keeps_the_owner_and_group(path):
    os.chown(path, OTHER_USER, OTHER_GROUP)
    qk.save(path, NEW)
    assert (path.stat().st_uid, path.stat().st_gid) == (OTHER_USER, OTHER_GROUP)
    assert qk.load(path) == NEW


@root_only
def test_another_user_keeps_the_group_and_needs_permission():
    with tempfile.TemporaryDirectory() as folder:  # other users cannot reach tmp_path
        os.chmod(folder, 0o777)
        shared, guarded = Path(folder, "shared"), Path(folder, "guarded")
        for file, mode in ((shared, 0o664), (guarded, 0o644)):
            qk.save(file, OLD)
            os.chown(file, 0, OTHER_GROUP)
            file.chmod(mode)
        done = run_python(f"""
            import os
            os.chdir({folder!r})
            qk.save("first", {{}})  # it imports modules, which the other user may be unable to read
            os.setgroups([{OTHER_GROUP}])
            os.setgid({OTHER_USER})
            os.setuid({OTHER_USER})
            qk.save("shared", {{}})
            qk.save("guarded", {{}})
        """)
        assert "the file is read-only: 'guarded'" in done.stderr
        assert (qk.load(shared), qk.load(guarded)) == ({}, OLD)
        assert (shared.stat().st_gid, stat.S_IMODE(shared.stat().st_mode)) == (OTHER_GROUP, 0o664)


@posix_only
def test_the_file_is_synced_before_the_rename_and_the_folder_after(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor), qk.load(path))))
    qk.save(path, NEW)
    (first, contents_before), (second, contents_after) = synced
    assert os.path.samestat(first, path.stat())
    assert first.st_size == path.stat().st_size
    assert os.path.samestat(second, path.parent.stat())
    assert (contents_before, contents_after) == (OLD, NEW)
