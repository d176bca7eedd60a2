import pytest

from jaxserve.config.machine import available_memory, host_memory

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.current": "100",
    "sys/fs/cgroup/pod/memory.max": "9000",
    "sys/fs/cgroup/pod/memory.current": "5000",
    "sys/fs/cgroup/pod/memory.stat": "file 2300\nshmem 2000\nactive_file 100\ninactive_file 200",
}
# A container's mount shows its own group as the root, whatever /proc calls it.
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_active_file 100\ntotal_inactive_file 200",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_a_cgroups_limit_bounds_memory_and_its_cached_files_count_as_free(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (host_memory(tmp_path), available_memory(tmp_path)) == (9000, 4300)
