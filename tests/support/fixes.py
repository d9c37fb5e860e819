"""Applies the first fix as a user would: `--report fix.patch`, and then `patch -p1`."""

import subprocess

PATCH = "fix.patch"


def apply_patch(folder):
    """`folder` is the job's, and holds the patch."""
    assert (folder / PATCH).exists(), "the first fix is no edit"
    data = (folder / PATCH).read_bytes()
    assert b"site-packages" not in b"".join(line for line in data.splitlines() if line.startswith(b"+++ "))
    done = subprocess.run(["patch", "-p1", "--fuzz=0", "--force"], input=data, cwd=folder, capture_output=True)
    assert done.returncode == 0 and b"offset" not in done.stdout, (done.stdout + done.stderr + data).decode()
