"""Graph records in a compile cache that nodes share."""

from pathlib import Path

import pytest
from torch import fx

from deepcompile._backend.records import GraphRecord


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    return tmp_path / "deepcompile"


def save():
    record = GraphRecord("key", notes={"peak": 2})
    record.add("backward", fx.symbolic_trace(lambda x: x), {"pass": "code"})


def restored_peak():
    record = GraphRecord("key")
    return record.notes["peak"] if record.restore() else None


def test_two_nodes_with_one_process_id_save_at_once(monkeypatch, folder):
    replace = Path.replace

    def after_the_other_node(temporary, target):
        monkeypatch.setattr(Path, "replace", replace)
        save()
        return replace(temporary, target)

    monkeypatch.setattr(Path, "replace", after_the_other_node)
    save()
    assert restored_peak() == 2
    assert [path.suffix for path in folder.iterdir()] == [".json"]


@pytest.mark.parametrize("content", [b'[{"forw', b"\xff\0", b"[]", b"[{}, 1]"])
def test_a_damaged_record_counts_as_lost_until_it_is_saved_again(folder, content):
    save()
    next(folder.iterdir()).write_bytes(content)
    assert restored_peak() is None
    save()
    assert restored_peak() == 2


def test_a_cache_that_cannot_be_written_keeps_no_record(monkeypatch, folder):
    folder.touch()  # permissions would not stop root
    save()
    assert restored_peak() is None
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder.with_name("another")))
    save()
    assert restored_peak() == 2
