import pytest

from paceline.utils.resources import available_memory, usable_cores

LAYOUTS = {
    "v2": {
        "proc/self/cgroup": "0::/pod/box\n",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/box/memory.max": "max",
        "sys/fs/cgroup/pod/cpu.max": "150000 100000",
        "sys/fs/cgroup/pod/memory.max": "5000",
        "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3000\n",
    },
    "v1": {
        "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
        "sys/fs/cgroup/memory/memory.stat": "total_cache 3000\ntotal_rss 1000\n",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_container_limits_bind(tmp_path, monkeypatch, layout):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 2, 4}, raising=False)
    assert usable_cores(tmp_path) == 3
    for name, text in LAYOUTS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), available_memory(tmp_path)) == (1, 4000)
