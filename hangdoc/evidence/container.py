"""The container that a rank runs in."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Runtime = Literal["docker", "podman", "kubernetes", "enroot", "apptainer", "singularity"]


class Container(Struct, omit_defaults=True):
    runtime: Runtime | None = None  # None for namespaces that no known runtime made
    name: str | None = None  # Docker's or Podman's id, Apptainer's instance, or the name within a pod
    pid: int | None = None  # the rank's, as it knows it
    # Collected inside, for a reader outside: this rank's PIDs are the container's, and mean other processes there.
    hides_host_pids: bool = False
