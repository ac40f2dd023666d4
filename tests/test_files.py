import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cpfast.storage import files


@pytest.mark.parametrize("links", [True, False])
def test_of_two_saves_to_one_new_path_one_is_refused(links, tmp_path, monkeypatch):
    path, meeting = tmp_path / "band.h5", threading.Barrier(2, timeout=20)
    check = files.check_writable

    def check_together(*arguments, **options):
        check(*arguments, **options)
        meeting.wait()

    def unsupported(*_):
        raise PermissionError

    def save(text):
        with files.atomic_write(path, overwrite=False) as partial:
            partial.write_text(text)
        return text

    monkeypatch.setattr(files, "check_writable", check_together)
    if not links:
        monkeypatch.setattr(Path, "hardlink_to", unsupported)
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(save, text) for text in "ab"]
    won, lost = sorted(saves, key=lambda each: each.exception() is not None)
    assert isinstance(lost.exception(), FileExistsError)
    assert path.read_text() == won.result()
    assert list(tmp_path.iterdir()) == [path]
