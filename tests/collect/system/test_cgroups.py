import pytest

from hangdoc.collect.system import cgroups, procfs

STAT = "usage_usec 5\nnr_periods 40\nnr_throttled 30\n"
V1 = {
    "cpu/cpu.cfs_quota_us": "-1\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/pod/cpu.cfs_quota_us": "150000\n",
    "cpu/pod/cpu.cfs_period_us": "100000\n",
    "cpu/pod/cpu.stat": STAT,
    "memory/pod/job/memory.oom_control": "oom_kill_disable 0\noom_kill 2\n",
}
V2 = {
    "pod/job/cpu.max": "400000 100000\n",
    "pod/cpu.max": "150000 100000\n",
    "pod/cpu.stat": STAT,
    "cpu.max": "max 100000\n",
    "pod/job/memory.events": "oom 3\noom_kill 2\n",
}


@pytest.mark.parametrize(
    ("listed", "files"), [("4:memory:/pod/job\n2:cpu,cpuacct:/pod/job\n0::/", V1), ("0::/pod/job", V2)]
)
def test_tightest_quota_and_counts(listed, files, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(procfs, "read", lambda *_: listed)
    assert (cgroups.cpu_quota(1), cgroups.oom_kills(1)) == (None, None)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    cores, folder = cgroups.cpu_quota(1)
    assert (cores, cgroups.periods(folder), cgroups.oom_kills(1)) == (1.5, (40, 30), 2)
