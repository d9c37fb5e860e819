"""Which container a process is in. Its cgroup, mounts and command line are open even to those who may not read it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from hangdoc.collect.system import procfs
from hangdoc.evidence.container import Runtime

_ID = "([0-9a-f]{12})[0-9a-f]{52}"
_POD = "([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){4}[0-9a-f]{8})"
_NAME = r"([A-Za-z0-9][\w.-]{0,127})"
_KUBELET_FILE = re.compile(rf"/pods/{_POD}/(?:containers/{_NAME}/\w+|etc-hosts)$", re.ASCII)
_POD_CGROUP = re.compile(rf"kubepods.*[-/]pod{_POD}")
# By its cgroup, or else, where a cgroup namespace hides that, by the file that it mounts on /etc/hostname.
_BY_ID: tuple[tuple[Runtime, str, str], ...] = (
    ("podman", rf"/libpod-{_ID}", rf"/overlay-containers/{_ID}/userdata/hostname$"),
    ("docker", rf"/docker[-/]{_ID}", rf"/containers/{_ID}/hostname$"),
)
_INSTANCE_TITLE = re.compile(rf"(?:Apptainer|Singularity) instance: \S+ \[{_NAME}\]", re.ASCII)


@dataclass(frozen=True)
class Identity:
    runtime: Runtime | None = None
    name: str | None = None
    pod_uid: str | None = None


def identify(pid: int) -> Identity:
    """The innermost runtime first: enroot and Apptainer keep the cgroup of whatever they run in."""
    mounts, cgroup = _mounts(pid), procfs.read(pid, "cgroup") or ""
    given = procfs.environment(pid) or {}
    root = mounts.get("/", "")
    in_an_image = any(point.startswith("/.singularity.d/") for point in mounts)
    if in_an_image or {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"} & given.keys():
        is_apptainer = "APPTAINER_CONTAINER" in given or not ("SINGULARITY_CONTAINER" in given or "singularity" in root)
        return Identity("apptainer" if is_apptainer else "singularity", _instance(pid))
    if "/.lock" in mounts or re.search(r"/enroot[^/]*/|/pyxis_", root.partition(" ")[0]):
        return Identity("enroot")
    files = {point: source.partition(" ")[0] for point, source in mounts.items()}
    of_kubelet = list(filter(None, map(_KUBELET_FILE.search, files.values())))
    if pod := next(iter(of_kubelet), None) or _POD_CGROUP.search(cgroup):
        return Identity("kubernetes", next((each[2] for each in of_kubelet if each[2]), None), pod[1].replace("_", "-"))
    for runtime, in_cgroup, in_mounts in _BY_ID:
        if found := re.search(in_cgroup, cgroup) or re.search(in_mounts, files.get("/etc/hostname", "")):
            return Identity(runtime, found[1])
    return Identity()


def is_apart(pid: int) -> bool:
    """From us."""
    return procfs.has_other_pids(pid) or procfs.has_another_root(pid)


def _mounts(pid: int) -> dict[str, str]:
    """By mount point: the path within its file system, and then that file system."""
    rows = (line.split() for line in (procfs.read(pid, "mountinfo") or "").splitlines())
    return {row[4]: " ".join([row[3], row[2], *row[-2:]]) for row in rows if len(row) > 9}


def _instance(pid: int) -> str | None:
    given = procfs.environment(pid) or {}
    name = given.get("APPTAINER_INSTANCE") or given.get("SINGULARITY_INSTANCE") or ""
    if re.fullmatch(_NAME, name, re.ASCII):
        return name
    titles = (_INSTANCE_TITLE.match(procfs.arguments(above)[0]) for above, _ in procfs.lineage(pid))
    return next((title[1] for title in titles if title), None)
