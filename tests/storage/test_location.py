import errno
import random
from pathlib import Path

import pytest
from pyarrow import fs

from sparkml import SparkMLError
from sparkml.storage import Local, causes, locate, location


@pytest.fixture(params=["local", "pyarrow"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "local":
        return locate(tmp_path / "root")
    monkeypatch.setattr(location, "_connect", lambda *_: fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()))
    monkeypatch.setattr(location.Remote, "key", property(lambda self: self.path.lstrip("/")))
    return locate("hdfs://namenode/root")


def test_files_round_trip(folder, tmp_path):
    assert folder.names() == [] and not folder.exists()
    (folder / "a/b.gz").write(b"one")
    (folder / "a/b.gz").write(b"two", durable=True)
    assert (folder / "a").names() == ["b.gz"]
    assert [(entry.name, entry.is_folder) for entry in folder.entries()] == [("a", True)]
    folder.copy_to(Local(str(tmp_path / "copy")))
    assert (tmp_path / "copy/a/b.gz").read_bytes() == b"two"
    folder.delete()
    folder.delete()
    with pytest.raises(FileNotFoundError):
        (folder / "a/b.gz").read()


@pytest.mark.parametrize("size", [0, 1, 2**16 - 1, 2**16, 2**16 + 1, 2**16 + 2, 3 * 2**16 + 5])
def test_a_file_of_any_size_is_read_whole(size):
    data = random.Random(size).randbytes(size)
    locate("file").write(data)
    assert locate("file").read() == Path("file").read_bytes() == data


def test_a_folder_that_is_read_as_a_file_is_named(tmp_path):
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        locate(tmp_path).read()


def test_a_failed_write_leaves_the_old_file(folder):
    (folder / "file").write(b"old")
    with pytest.raises(RuntimeError), (folder / "file").writer() as file:
        file.write(b"half")
        raise RuntimeError
    assert folder.names() == ["file"]
    assert (folder / "file").read() == b"old"


def test_paths_are_read_as_users_give_them(tmp_path):
    assert str(locate("a%20b#1/")) == str(tmp_path / "a%20b#1")
    assert locate(Path("x")) == locate(f"file://{tmp_path}/x") == locate(f"file:{tmp_path}/x")
    assert str(locate("s3a://key:secret@bucket/a/?region=x") / "b") == "s3://bucket/a/b"
    assert "secret" not in repr(locate("s3://key:secret@bucket/a"))
    with pytest.raises(SparkMLError, match="ftp:// is not supported"):
        locate("ftp://host/a")


def test_a_full_disk_is_named():
    with (
        pytest.raises(SparkMLError, match=r"disk is full.*Try again"),
        causes.stopping_plainly(locate("x"), "Try again"),
    ):
        raise OSError(errno.ENOSPC, "No space left on device")
