"""An output takes the place of what was there as writing to it would, but whole or not at all."""

import os
import stat
import threading

import pytest

from gnnopt.disk import drafted


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o755])
@pytest.mark.parametrize("name", ["file", "link"])
def test_a_file_keeps_its_mode_and_a_link_its_target(mode, name, tmp_path):
    (file := tmp_path / "file").write_text("old")
    file.chmod(mode)
    os.utime(file, (0, 0))
    (tmp_path / "link").symlink_to("file")
    with drafted(tmp_path / name) as draft:
        draft.write_text("new")
        assert (file.read_text(), mode_of(draft), mode_of(draft.parent)) == ("old", 0o600, 0o700)
    assert (file.read_text(), mode_of(file), os.readlink(tmp_path / "link")) == ("new", mode, "file")
    assert file.stat().st_mtime > 0 and sorted(os.listdir(tmp_path)) == ["file", "link"]


def test_a_new_file_behind_a_link_has_the_usual_mode(tmp_path):
    (tmp_path / "link").symlink_to("file")
    (tmp_path / "usual").touch()
    with drafted(tmp_path / "link") as draft:
        draft.write_text("new")
    assert (tmp_path / "link").is_symlink() and mode_of(tmp_path / "file") == mode_of(tmp_path / "usual")


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    read = []
    (reader := threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)).start()
    with drafted(pipe) as draft:
        draft.write_text("new")
    reader.join(60)
    assert read == ["new"] and pipe.is_fifo()


def test_a_draft_that_is_being_written_is_not_cleared_away(tmp_path):
    with drafted(tmp_path / "file") as first:
        first.write_text("first")
        with drafted(tmp_path / "file") as second:
            second.write_text("second")
    assert [x.read_text() for x in tmp_path.iterdir()] == ["first"]


def test_a_folder_that_filled_meanwhile_keeps_what_it_has(tmp_path):
    with pytest.raises(FileExistsError), drafted(tmp_path) as draft:
        draft.mkdir()
        for path in (draft / "a", draft / "b", tmp_path / "b"):
            path.write_text(path.parent.name)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("b", tmp_path.name)]
