from jaxserve.files import disk_cache
from jaxserve.files.disk_cache import DiskCache


def test_a_damaged_or_unwritable_cache_costs_only_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(tmp_path))
    cache = DiskCache("things")
    cache.put("key", b"value")
    assert (cache.get("key"), cache.get("other")) == (b"value", None)
    [path] = (tmp_path / "things").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert cache.get("key") is None

    monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(path))
    DiskCache("things").put("key", b"value")
    assert DiskCache("things").get("key") is None


def test_the_cache_stays_within_its_size(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3500)
    for number in range(9):
        DiskCache("things").put(str(number), bytes(1000))
    assert len(list((tmp_path / "things").iterdir())) == 3
