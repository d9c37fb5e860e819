import ast
import os
import time

import pytest

from hangdoc.collect.source.library import SourceLibrary
from hangdoc.evidence.redaction import is_secret_name, mask_line
from hangdoc.evidence.snapshot import Frame


def kept(tmp_path, data, function, line, is_users=True):
    path = tmp_path / "job.py"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    library = SourceLibrary(lambda _: is_users)
    library.add_frame(Frame(function, str(path), line), os.getpid(), time.time())
    source = library.files[str(path)]
    return source.blocks | source.lines


@pytest.mark.parametrize(
    "statement",
    [
        'x = "sesame"',
        "x = b'sesame'",
        'x = f"{y}sesame"',
        "x = f\"{call('sesame')}\"",
        'x = ("ses"\n"ame" "sesame")',
        'x = """\nsesame\n"""',
        "x = 1  # sesame",
        'x = "é€" + "sesame"',
        'login(token="sesame")',
        'x = {"key": "sesame"}',
        'x = os.environ.get("NAME", "sesame")',
        'x = password == "sesame"',
        'x = settings["api_key"] in ("sesame", "other")',
        'x = pw == "sesame"',
        'x = "sesame" != given',
        'x = typed.strip() in ["sesame", "sesame2"]',
        'x = os.environ["DB"] == "sesame"',
        'x = user_input == "sesame" or model_login == "sesame"',
        'x = config.login == "sesame"',
        'x = read(mode) == "sesame"',
        'x = dbPass.kind == "sesame"',
        'x = table["sesame-0123456789"]',
        'x = 1; y = "sesame"',
        'x = "#"; y = "sesame"',
        'def inner(default="sesame"): "sesame"',
    ],
)
@pytest.mark.parametrize("top_level", [True, False])
def test_strings_and_comments_are_masked(tmp_path, statement, top_level):
    source = f"wait()\n{statement}\n" if top_level else f"def f():\n wait()\n {statement}\n"
    blocks = kept(tmp_path, source, "<module>" if top_level else "f", 1 if top_level else 2)
    text = "\n".join(blocks.values())
    assert "wait()" in text and "sesame" not in text
    assert ast.parse(text).body[-1].end_lineno == (1 if top_level and "def" in statement else source.count("\n"))


def test_words_that_steer_are_kept(tmp_path):
    line = '    if "image" in batch and batch["kind"] == "video" and batch.get("mask") and hasattr(self, "tower"):'
    assert line in kept(tmp_path, f"def f():\n{line}\n        pass\n", "f", 2)[1]


@pytest.mark.parametrize(
    "test",
    [
        'mode == "eval"',
        'args.task_type.lower() in ("asr", "ocr")',
        'os.environ["TRAIN_STAGE"] != "anneal"',
        '"LOCAL_DEBUGGER" in os.environ',
        '"depth_map" in batch',
        'm == "eval"',
        'training_args.balancer == "sinkhorn"',
        'trouble == "nap" or trouble == "crunch"',
        '"pixel_values" in x',
        'which == "lidar" and self.lidar_tower',
        '"lidar" in x and x["lidar"].any()',
        'x == ""',
        "token == 50256",
    ],
)
def test_a_choice_is_known_by_its_variable_or_by_its_word(tmp_path, test):
    assert test in kept(tmp_path, f"def f():\n    return {test}\n", "f", 2)[1]


@pytest.mark.parametrize("code", ["pin == 271828", "self.passcode = 271828", 'f"{pin == 271828}" + x', 'pw == "test"'])
def test_a_password_is_masked_even_as_a_number_or_a_usual_word(tmp_path, code):
    block = kept(tmp_path, f"def f():\n    {code}\n", "f", 2)[1]
    assert "…" in block and "271828" not in block and "test" not in block


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbfimport os\ndef f():\n    wait()\n",
        b"import os\r\ndef f():\r\n    wait()\r\n",
        b"# coding: latin-1\ndef f():\n    wait()  # \xe9\n",
        b"\x0c\ndef f():\n    wait()\n",
    ],
    ids=["bom", "crlf", "latin-1", "form-feed"],
)
def test_encodings_keep_their_line_numbers(tmp_path, data):
    imports = {1: "import os"} if b"import" in data else {}
    assert kept(tmp_path, data, "f", 3) == {**imports, 2: "def f():\n    wait()"}


def test_a_function_comes_with_its_files_imports_and_nothing_else(tmp_path):
    code = "from accelerate.utils import gather\nimport os; limit = 3\nsize = 4\ndef f():\n    gather(x)\n"
    assert kept(tmp_path, code, "f", 5) == {1: "from accelerate.utils import gather", 4: "def f():\n    gather(x)"}


def test_library_code_and_unparsable_code_give_one_cut_line(tmp_path):
    assert kept(tmp_path, 'def f():\n    wait("sesame")\n', "f", 2, is_users=False) == {2: '    wait("…'}
    assert kept(tmp_path, 'def f():\n    wait("sesame") $\n', "f", 2) == {2: '    wait("…'}
    assert kept(tmp_path, '$ x = f"""\nsesame {wait()}\n"""', "<module>", 2) == {}
    assert mask_line("wait()  # it's sesame") == "wait()"


def test_file_that_no_longer_fits_the_frame_is_left_out(tmp_path):
    assert kept(tmp_path, "def renamed():\n    wait()\n", "f", 2) == {}
    assert kept(tmp_path, "pass\n", "f", 99) == {}


def test_secret_names():
    assert all(map(is_secret_name, ["api_key", "HF_TOKEN", "password", "db_pwd", "client_secret_id", "myToken", "pw"]))
    assert not any(map(is_secret_name, ["max_new_tokens", "next_tokens", "keyword", "step", "image"]))
