import stat
import subprocess
import sys

import pytest

from outlast.common.state_folder import open_state_folder


def opened_elsewhere(path):
    program = "import sys; from outlast.common.state_folder import open_state_folder; open_state_folder(sys.argv[1])"
    return subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True).stderr


@pytest.mark.slow
def test_one_process_has_the_folder_at_a_time(tmp_path):
    folder = open_state_folder(tmp_path / "state")
    assert open_state_folder(tmp_path / "other" / ".." / "state") is folder
    assert "Another Outlast is using" in opened_elsewhere(folder.path)
    del folder
    assert opened_elsewhere(tmp_path / "state") == ""


def test_rooms_are_private_even_in_a_shared_folder(tmp_path):
    (tmp_path / "old").mkdir(0o755)
    (tmp_path / "link").symlink_to(tmp_path / "old")
    folder = open_state_folder(tmp_path)
    assert [stat.S_IMODE(folder.room(name).stat().st_mode) for name in ("old", "new")] == [0o700, 0o700]
    with pytest.raises(ValueError, match="is a link"):
        folder.room("link")
    with pytest.raises(ValueError, match="cannot be used: Not a directory"):
        open_state_folder(tmp_path / "outlast.lock" / "state")
