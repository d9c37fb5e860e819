"""The lines that get into a job's container. They are printed, never run."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from contextlib import suppress

from hangdoc.collect.container.identity import Identity, identify, is_apart
from hangdoc.collect.system import procfs

_POD_LOGS = "/var/log/pods"
_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_DEBUG_IMAGE = "python:3.12-slim"
# A pod keeps such names for good. One for all ranks, so that their remedies are one.
_DEBUGGER = f"hangdoc-{os.urandom(2).hex()}"
_LABEL = "[a-z0-9][a-z0-9.-]{0,252}"
_PYTHON = re.compile(r"(/[\w.+/-]*/)?python(3[\d.]*)?", re.ASCII)


def ways_in(pid: int, under_yama: bool, own_command: str) -> list[str]:
    """Sentences, each with its commands below it. `pid` names the job."""
    found, outside = identify(pid), is_apart(pid)
    # Inside, the job's own user has just been refused, or is another.
    needs_capability = under_yama or (not outside and _ids(pid) == (os.geteuid(), os.getegid()))
    if found.runtime in ("docker", "podman"):
        where = "Or go into its container" if outside else "Or, with no restart, from the container's host"
        user = "--privileged -u 0" if needs_capability else "-u {}:{}".format(*_own_ids(pid))
        where += " (this gives the image's Python all capabilities, for ptrace)" * needs_capability
        # Each user has a Podman of their own.
        session = re.search(r"/user-(\d+)\.slice/", procfs.read(pid, "cgroup") or "")
        sudo = _as_user(int(session[1]) if session else 0) * (found.runtime == "podman" and outside)
        return [f"{where}:", _collecting(f"{sudo}{found.runtime} exec -i {user} {found.name}", pid)]
    if found.runtime == "kubernetes":
        return _into_a_pod(found, pid, outside, needs_capability)
    if found.runtime is None or not outside:
        return []
    as_owner = _as_user(_ids(pid)[0])
    if under_yama and _own_ids(pid)[0] != 0:
        told = [f"`{found.runtime} exec` would not help: Yama refuses inside too."]
        # The owner of a user namespace has every capability in it.
        if as_owner and _has_its_own_users(pid):
            told = [f"{told[0]} But the job's owner may read it from here:", f"  {as_owner}{own_command}"]
        return told
    if found.runtime == "enroot":
        return ["Or go into its container:", _collecting(f"{as_owner}enroot exec {pid}", pid)]
    if found.name:
        return ["Or go into its instance:", _collecting(f"{as_owner}{found.runtime} exec instance://{found.name}", pid)]
    return [f"`{found.runtime} exec` would start another container: it can join only an instance, and none was found."]


def _as_user(uid: int) -> str:
    return "" if uid == os.geteuid() else f"sudo -u '#{uid}' " if uid else "sudo "


def _collecting(entering: str, pid: int, python: str | None = None) -> str:
    """With -I and -S, Python runs nothing from the image's packages or its working folder."""
    inside = f"{python or _python(pid)} -I -S - {procfs.own_pid(pid)} --all-ranks"
    # From inside, the line is for another machine, whose paths we do not know.
    is_installed = os.path.isabs(__file__)  # the one file's modules have no path
    is_off_the_path = is_installed and is_apart(pid) and not shutil.which("hangdoc")
    hangdoc = shlex.join([sys.executable, "-m", "hangdoc"]) if is_off_the_path else "hangdoc"
    return f"  {hangdoc} portable - | {entering} {inside} | {hangdoc} analyze -"


def _python(pid: int) -> str:
    """The job's own, since an image often has it only in an environment that a login would activate."""
    program = procfs.arguments(pid)[0]
    return program if _PYTHON.fullmatch(program) else "python3"


def _into_a_pod(found: Identity, pid: int, outside: bool, needs_capability: bool) -> list[str]:
    """`kubectl debug -i` does not pass on the end of its input, so the file goes in by `exec`."""
    pod, container = _pod(found, outside), found.name or "CONTAINER"
    by_debug = [
        f"  kubectl debug {pod} --target={container} -c {_DEBUGGER} --profile=general --image={_DEBUG_IMAGE}"
        " -- sleep 3600",
        _collecting(f"kubectl exec -i {pod} -c {_DEBUGGER} --", pid, "python3"),
    ]
    beside = "start a container with SYS_PTRACE beside it, and once that runs, look from there:"
    if needs_capability:
        return [f"Or, with no restart, {beside}", *by_debug]
    by_exec = _collecting(f"kubectl exec -i {pod} -c {container} --", pid)
    return ["Or go into its pod:", by_exec, f"If that is refused, {beside}", *by_debug]


def _pod(found: Identity, outside: bool) -> str:
    """Its namespace and name, as kubectl's arguments."""
    with suppress(OSError):
        for folder in os.listdir(_POD_LOGS):
            if named := re.fullmatch(rf"({_LABEL})_({_LABEL})_{found.pod_uid}", folder):
                return f"-n {named[1]} {named[2]}"
    # Not by HOSTNAME: under hostNetwork, or in an indexed job, that is not the pod's name.
    by_uid = (
        f'{{range .items[?(@.metadata.uid=="{found.pod_uid}")]}}-n {{.metadata.namespace}} {{.metadata.name}}{{end}}'
    )
    namespace = None if outside else _own_namespace()
    return f"$(kubectl get pods {f'-n {namespace}' if namespace else '-A'} -o jsonpath={shlex.quote(by_uid)})"


def _own_namespace() -> str | None:
    with suppress(OSError, ValueError), open(_NAMESPACE_FILE) as file:
        return name if re.fullmatch(_LABEL, name := file.read(256).strip()) else None
    return None


def _ids(pid: int) -> tuple[int, int]:
    status = procfs.status(pid)
    return int(status.get("Uid", "0").split()[0]), int(status.get("Gid", "0").split()[0])


def _own_ids(pid: int) -> tuple[int, int]:
    """Its user and group, as its user namespace numbers them. ptrace compares both."""
    user, group = _ids(pid)
    return _mapped(pid, "uid_map", user), _mapped(pid, "gid_map", group)


def _has_its_own_users(pid: int) -> bool:
    return procfs.read(pid, "uid_map") != procfs.read(procfs.self_pid(), "uid_map")


def _mapped(pid: int, entry: str, ours: int) -> int:
    if _has_its_own_users(pid):  # in our own namespace, the file maps to the one above
        for inner, outer, count in (map(int, line.split()) for line in (procfs.read(pid, entry) or "").splitlines()):
            if outer <= ours < outer + count:
                return inner + ours - outer
    return ours
