"""The diff, against the real `patch` and `git apply`."""

import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest

from hangdoc.collect.source.library import SourceLibrary
from hangdoc.diagnose.model.result import Edit
from hangdoc.evidence.config import Config, Options
from hangdoc.evidence.snapshot import Frame, Rank, Snapshot, SourceFile
from hangdoc.readers import config
from hangdoc.supervise.output.originals import lookup
from hangdoc.supervise.output.patch import from_edits
from hangdoc.supervise.output.patch.from_edits import make_patch

CODE = b"def step(x):\n    a = x + 1\n    b = a * 2\n    return b\n"
NEW = "    sync()"
TOOLS = (["patch", "-p1", "--fuzz=0", "--force"], ["git", "apply"])


@pytest.fixture
def job(tmp_path, monkeypatch):
    (folder := tmp_path / "project" / "job").mkdir(parents=True)
    monkeypatch.chdir(folder)
    return folder


def seen(folder, files):
    """Writes them, and gives a snapshot with their `step` as hangdoc collects it."""
    library = SourceLibrary(lambda _: True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
        line = data[: data.index(b"def step")].count(b"\n") + 1
        library.add_frame(Frame("step", os.path.normpath(folder / name), line), os.getpid(), time.time())
    return Snapshot([Rank("0", config=Config(str(folder)))], sources=library.files)


def applied(patch, tools=TOOLS):
    """The files that each tool leaves in a copy of the folder, which is not the top of its repository."""
    assert patch.diff, patch.refusal
    results = []
    for tool in tools:
        top = os.path.abspath(patch.folder) + f"-{tool[0]}"
        subprocess.run(["git", "init", "-q", top], check=True)
        copy = shutil.copytree(patch.folder, f"{top}/copy", symlinks=True)
        done = subprocess.run(tool, input=patch.diff, cwd=copy, capture_output=True)
        assert done.returncode == 0 and b"offset" not in done.stdout, (done, patch.diff)
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(copy) for name in names)
        results.append({os.path.relpath(path, copy): Path(path).read_bytes() for path in paths})
        shutil.rmtree(top)
    assert results[0] == results[-1]
    return results[0]


def patch_of(job, data, *edits):
    snapshot = seen(job, {"a.py": data})
    return make_patch([Edit(f"{job}/a.py", *edit) for edit in edits], snapshot, is_live=False)


WITH_NEW = CODE.replace(b"    b =", b"    sync()\n    b =")
BOM, LATIN = b"\xef\xbb\xbf", b"# coding: latin-1\n"
BYTES = {
    "plain": (CODE, [(3, 0, [NEW])], WITH_NEW),
    "crlf": (CODE.replace(b"\n", b"\r\n"), [(3, 0, [NEW])], WITH_NEW.replace(b"\n", b"\r\n")),
    "tabs": (CODE.replace(b"    ", b"\t"), [(3, 0, ["\tsync()"])], WITH_NEW.replace(b"    ", b"\t")),
    "bom": (BOM + CODE, [(1, 0, ["import os"])], BOM + b"import os\n" + CODE),
    "bom-replaced": (BOM + CODE, [(1, 1, ["def step(x, y):"])], BOM + CODE.replace(b"(x)", b"(x, y)")),
    "latin-1": (
        LATIN + CODE.replace(b"* 2", b"* 2  # caf\xe9"),
        [(4, 1, ["    b = \xe9"])],
        LATIN + CODE.replace(b"a * 2", b"\xe9  # caf\xe9"),
    ),
    "no-end": (CODE[:-1], [(3, 0, [NEW])], WITH_NEW[:-1]),
    "no-end-appended": (CODE[:-1], [(5, 0, [NEW])], CODE + NEW.encode()),
    "no-end-replaced": (CODE[:-1], [(4, 1, ["    return a"])], CODE[:-2] + b"a"),
    "form-feed": (b"\x0c\n# a\x0cb\x1c\n" + CODE, [(5, 0, [NEW])], b"\x0c\n# a\x0cb\x1c\n" + WITH_NEW),
    "deleted": (CODE, [(2, 1, [])], CODE.replace(b"    a = x + 1\n", b"")),
    "several": (
        CODE + b"\n" * 9 + b"step(1)\n",
        [(14, 0, ["go()"]), (3, 0, [NEW]), (1, 0, ["import os"]), (3, 1, ["    b = a"])],
        b"import os\n" + WITH_NEW.replace(b" * 2", b"") + b"\n" * 9 + b"go()\nstep(1)\n",
    ),
    "comment": (
        b"def step(x):\n    if x['id']:  # it's #1\n        go()\n",
        [(2, 1, ["    flag = agree(x)", "    if flag and x['id']:"])],
        b"def step(x):\n    flag = agree(x)\n    if flag and x['id']:  # it's #1\n        go()\n",
    ),
    "moved": (
        b"def step(x):\n    if x:\n        # why\n        log('a # b')  # how\n    go()\n",
        [(2, 3, ["", '    log("…")'])],
        b"def step(x):\n    # why\n    log('a # b')  # how\n    go()\n",
    ),
}


@pytest.mark.parametrize("name", BYTES)
def test_only_the_edited_bytes_change(name, job):
    before, edits, after = BYTES[name]
    assert applied(patch_of(job, before, *edits)) == {"a.py": after}
    assert (job / "a.py").read_bytes() == before


def test_several_files_with_odd_names_and_a_new_one(job):
    names = ["my model/a b.py", 'qu"o\\te\t.py', "modèle.py", "-x.py"]
    snapshot = seen(job, dict.fromkeys(names, CODE))
    edits = [Edit(f"{job}/{name}", 3, 0, [NEW]) for name in names]
    patch = make_patch([*edits, Edit(f"{job}/new dir/n.py", 1, 0, ["x = 1"], creates=True)], snapshot, True)
    assert applied(patch) == {**dict.fromkeys(names, WITH_NEW), "new dir/n.py": b"x = 1\n"}
    assert "exists already" in make_patch([Edit(f"{job}/-x.py", 1, 0, [""], creates=True)], snapshot, True).refusal


def test_links_are_resolved_and_the_folder_widened_to_hold_every_file(job):
    (job.parent / "library").mkdir()
    (job / "linked").symlink_to(job.parent / "library")
    snapshot = seen(job, {"linked/a.py": CODE, "b.py": CODE})
    patch = make_patch([Edit(file, 3, 0, [NEW]) for file in snapshot.sources], snapshot, True)
    assert patch.folder == str(job.parent)
    assert applied(patch) == {"library/a.py": WITH_NEW, "job/b.py": WITH_NEW}


@pytest.mark.parametrize("is_live", [False, True], ids=["snapshot", "another-host"])
@pytest.mark.parametrize("here", ["job", "."])
def test_a_project_that_has_moved(here, is_live, job, tmp_path, monkeypatch):
    snapshot = seen(job, {"model/a.py": CODE})
    job.parent.rename(tmp_path / "checkout")
    monkeypatch.chdir(tmp_path / "checkout" / here)
    patch = make_patch([Edit(f"{job}/model/a.py", 3, 0, [NEW])], snapshot, is_live)
    assert os.path.samefile(patch.folder, tmp_path / "checkout" / "job")
    assert applied(patch) == {"model/a.py": WITH_NEW}


@pytest.mark.parametrize(
    "now",
    [b"\n" + CODE, CODE.replace(b"2", b"3"), CODE + b"    go()\n", CODE.replace(b"    ", b"  "), CODE[:-9], b"\0("],
    ids=["shifted", "edited", "longer", "indented", "shorter", "broken"],
)
def test_a_changed_file_is_refused(now, job):
    snapshot = seen(job, {"a.py": CODE})
    (job / "a.py").write_bytes(now)
    patch = make_patch([Edit(f"{job}/a.py", 3, 0, [NEW])], snapshot, False)
    assert (patch.diff, patch.refusal) == (b"", f"{job}/a.py is not as it was when hangdoc saw the job.")


def test_what_is_missing_no_regular_file_or_slow_is_refused(job, monkeypatch):
    snapshot, edits = seen(job, {"a.py": CODE}), [Edit(f"{job}/a.py", 3, 0, [NEW])]
    (job / "a.py").unlink()
    assert "a.py is not here" in make_patch(edits, snapshot, False).refusal
    os.mkfifo(job / "a.py")
    assert "not a regular file" in make_patch(edits, snapshot, False).refusal
    released = threading.Event()
    monkeypatch.setattr(from_edits, "_SECONDS", 0.05)
    monkeypatch.setattr(lookup, "find", lambda *_: released.wait(30))
    assert "did not finish" in make_patch(edits, snapshot, False).refusal
    released.set()


def test_what_cannot_be_written_as_a_patch_is_refused(job):
    assert "carriage return" in patch_of(job, CODE.replace(b"1\n", b"1\r"), (3, 0, [NEW])).refusal
    assert "lacks" in patch_of(job, LATIN + CODE, (4, 0, ["    \u03bb()"])).refusal
    assert "needs a string" in patch_of(job, CODE, (3, 0, ['    log("…")'])).refusal
    assert "does not fit" in patch_of(job, CODE, (2, 2, [NEW]), (3, 1, [NEW])).refusal


SECRETS = [
    b'login("sesame")',
    b'api_key = "sesame"',
    b"go()  # the password is sesame",
    b'use("sesame0Xq83kd")',
    b'os.environ["HF_TOKEN"] = "sesame"',
    b'get("https://me:sesame@example.com")',
]


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_gets_in(secret, job):
    code = CODE.replace(b"b = a * 2", secret)
    for line in (2, 3, 4):
        patch = patch_of(job, code, (line, 0, [NEW]))
        rows = code.splitlines(keepends=True)
        rows.insert(line - 1, b"    sync()\n")
        assert b"sesame" not in patch.diff and ("--unidiff-zero" in patch.advice) == (line == 3)
        assert applied(patch, [TOOLS[0], TOOLS[1] + ["--unidiff-zero"] * (line == 3)]) == {"a.py": b"".join(rows)}
    assert "a.py:3, which may hold a secret" in patch_of(job, code, (3, 1, [NEW])).refusal


def test_git_apply_does_not_misplace_a_change_without_context(job):
    patch = patch_of(job, CODE.replace(b"b = a * 2", SECRETS[0]), (3, 0, [NEW]))
    assert subprocess.run(TOOLS[1], input=patch.diff, capture_output=True).returncode == 1


def test_strings_and_comments_are_context_only_where_a_line_is_needed(job):
    code = b'def step(x):\n    a("one")\n    b("two")  # forward pass\n    c("three")\n'
    patch = patch_of(job, code, (3, 0, [NEW]))
    assert patch.diff.endswith(b'@@ -3,1 +3,2 @@\n+    sync()\n     b("two")  # forward pass\n')
    assert applied(patch) == {"a.py": code.replace(b"    b(", b"    sync()\n    b(")}


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("notes.txt", SourceFile({1: "import os"})),
        ("a.py", None),
        ("a.py", SourceFile()),
        ("a.py", SourceFile({1: "\n\n"})),
        ("a.py", SourceFile({1: "import os"})),
        ("a.py", SourceFile({1: 'import os\n"…"'})),
        ("a.yaml", None),
    ],
)
def test_a_strangers_snapshot_gets_nothing_of_a_file_that_it_does_not_know(name, source, job):
    (job / name).write_text("import os\nprivate: 1\n")
    file = f"{job}/{name}"
    known = Config(str(job), trainer=Options(f"{job}/a.yaml", 2))
    snapshot = Snapshot([Rank("0", config=known)], sources={file: source} if source else {})
    patch = make_patch([Edit(file, 1, 2, ["x"])], snapshot, False)
    assert not patch.diff and name in patch.refusal and "private" not in patch.refusal


def test_configurations_are_recognised_by_their_settings(job):
    yaml = "max_steps: 5  # short\noutput_dir: out\nhub_token: sesame\n"
    json = '{\n "zero_optimization": {\n  "stage": 3\n }\n}\n'
    (job / "a.yaml").write_text(yaml)
    (job / "a.json").write_text(json)
    options = config.options({}, f"{job}/a.yaml", config.yaml_keys(yaml))
    known = Config(str(job), options, deepspeed=config.deepspeed_file(f"{job}/a.json", json))
    snapshot = Snapshot([Rank("0", config=known)])
    edits = [Edit(f"{job}/a.yaml", 1, 1, ["max_steps: 9"]), Edit(f"{job}/a.json", 3, 1, ['  "stage": 2'])]
    patch = make_patch(edits, snapshot, False)
    assert b"sesame" not in patch.diff
    assert applied(patch) == {"a.yaml": yaml.replace("5", "9").encode(), "a.json": json.replace("3", "2").encode()}
    (job / "a.json").write_text("\n" + json)
    assert "a.json is not as it was" in make_patch(edits, snapshot, False).refusal
    (job / "a.yaml").write_text(yaml.replace("5", "6"))
    assert "a.yaml is not as it was" in make_patch(edits, snapshot, False).refusal


def test_lines_that_stay_between_two_changes_are_context(job):
    patch = patch_of(job, CODE, (2, 3, ["    a = x", "    b = a * 2", "    return a"]))
    assert b"\n     b = a * 2\n" in patch.diff
    assert applied(patch) == {"a.py": b"def step(x):\n    a = x\n    b = a * 2\n    return a\n"}


def test_a_line_that_is_rewritten_around_its_strings_keeps_them(job):
    code = b"def step(x):\n    if x:\n        log(f'{x}/a', 'b, \"c\"', sync=True)  # why\n    return x\n"
    (mended,) = applied(patch_of(job, code, (2, 2, ['    log("…", "…", sync=False)']))).values()
    assert mended == b"def step(x):\n    log(f'{x}/a', 'b, \"c\"', sync=False)  # why\n    return x\n"
    assert "needs a string" in patch_of(job, code, (3, 1, ['        log("…")'])).refusal
