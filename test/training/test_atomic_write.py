"""The one way in which the package writes a file or a folder."""

import os

import pytest

from rlkit._disk import atomic_write, is_draft


def write_file(draft):
    draft.write_text("new")


def write_folder(draft):
    (draft / "inner").mkdir(parents=True)
    (draft / "inner" / "file").write_text("new")


def test_a_file_is_replaced_only_when_the_block_ends(tmp_path):
    (path := tmp_path / "a.txt").write_text("old")
    with atomic_write(path) as draft:
        write_file(draft)
        assert (path.read_text(), is_draft(draft.name, of="a.txt")) == ("old", True)
    assert (path.read_text(), os.listdir(tmp_path)) == ("new", ["a.txt"])


@pytest.mark.parametrize("write", [write_file, write_folder, lambda draft: None])
def test_an_interrupted_write_leaves_nothing(write, tmp_path):
    def interrupted():
        with atomic_write(tmp_path / "a") as draft:
            write(draft)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert not os.listdir(tmp_path)


def test_a_folder_replaces_an_empty_one_and_is_kept_beside_a_full_one(tmp_path):
    (path := tmp_path / "a").mkdir()
    with atomic_write(path) as draft:
        write_folder(draft)
    with pytest.raises(OSError, match="is complete in"), atomic_write(path) as draft:
        write_folder(draft)
    assert [(each / "inner" / "file").read_text() for each in (path, draft)] == ["new", "new"]


def test_every_part_is_flushed_before_the_rename_and_the_new_name_after(tmp_path, monkeypatch):
    path, flushed = tmp_path / "a", {}
    monkeypatch.setattr(
        os, "fsync", lambda fd: flushed.update({os.fstat(fd).st_ino: path.exists()})
    )
    with atomic_write(path) as draft:
        write_folder(draft)
    parts = {part.stat().st_ino: False for part in (path, *path.rglob("*"))}
    assert flushed == parts | {tmp_path.stat().st_ino: True}
