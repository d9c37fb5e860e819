"""Commands that hand the job to something else, so that its ranks are not beneath hangdoc."""

from __future__ import annotations

import os
from collections.abc import Iterable

_JOB = "hangdoc run -- torchrun ..."
_CONTAINER = f"run --cap-add SYS_PTRACE [options] IMAGE {_JOB}"
_FORMS = {
    "srun": f"srun [options] {_JOB}",
    "sbatch": f"srun [options] {_JOB}    # in the batch script",
    "docker": f"docker {_CONTAINER}",
    "docker-compose": f"docker compose run --cap-add SYS_PTRACE SERVICE {_JOB}",
    "podman": f"podman {_CONTAINER}",
    "nerdctl": f"nerdctl {_CONTAINER}",
    "kubectl": f"kubectl exec POD -- {_JOB}",
    "ssh": f"ssh HOST {_JOB}",
    "pdsh": f"pdsh -w HOSTS {_JOB}",
    "ray": "ray job submit [options] -- hangdoc run -- python ...",
    "mpirun": "mpirun [options] hangdoc run -- python ...",
    "mpiexec": "mpiexec [options] hangdoc run -- python ...",
}
# These may start ranks on this host too, once they are granted it.
MAY_RUN_HERE = ("srun", "mpirun", "mpiexec", "ray")


def carrier(programs: Iterable[str]) -> str | None:
    return next((name for name in map(os.path.basename, programs) if name in _FORMS), None)


def advice(program: str) -> list[str]:
    """Without the command's own arguments, which may hold a secret."""
    return [
        f"No rank is in sight: {program} runs the job elsewhere, so no hang can be seen and only --timeout ends it.",
        f"Put hangdoc where the ranks run: {_FORMS[program]}",
    ]
