"""Only the user's own terminal shows their strings and comments."""

import os
import pty

import pytest

from hangdoc.evidence.redaction import code_may_hold_a_secret
from hangdoc.supervise.output import streams
from hangdoc.supervise.output.delivery import Output
from tests.support.constructed import recorded
from tests.support.scenarios import copy_jobs

LINE = 'if sample.get("waveform") is not None:'


@pytest.fixture
def shown(tmp_path, monkeypatch):
    """What is printed of a recording, with this comment on the line that it blames."""
    copy_jobs(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "dumb")
    for name in streams._SET_IN_CI:
        monkeypatch.delenv(name, raising=False)

    def show(comment, channel=pty.openpty, above=""):
        script = tmp_path / "speech_fusion.py"
        script.write_text(above + script.read_text().replace(f"{LINE}  # parts", f"{LINE}  # {comment}"))
        ours, theirs = channel()
        with open(ours, "rb", buffering=0) as reader, open(theirs, "w") as file:
            reports = [tmp_path / f"report.{kind}" for kind in ("txt", "md", "html", "xml", "json")]
            Output(reports=reports, stream=streams.Stream(file), inputs=["hang.json"]).deliver(recorded("speech"))
            assert not any(comment[:8] in report.read_text() for report in reports)
            text = b""
            while b"More: " not in text:
                text += reader.read(1 << 16)
        assert LINE in text.decode()
        return text.decode()

    return show


def test_a_terminal_shows_the_comment_as_text(shown):
    assert "# only mine \\x1b[2J\\u202e[red]\r\n" in shown("only mine \x1b[2J\u202e[red]")


def test_a_pipe_does_not_even_with_colour(shown, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "only mine" not in shown("only mine", os.pipe)


def test_nor_does_the_terminal_of_a_ci_service(shown, monkeypatch):
    monkeypatch.setenv("CI", "true")
    assert "only mine" not in shown("only mine")


def test_nor_a_file_that_has_changed(shown):
    assert "only mine" not in shown("only mine", above="\n")


def test_a_secret_stays_masked(shown):
    assert "sesame" not in shown("sesame is the password")


@pytest.mark.parametrize(
    "code",
    [
        'log(f"step {step}: loss {loss:.3f}")  # after the forward pass',
        'model = load("meta-llama/Llama-3.1-8B-Instruct", dtype="bfloat16")',
        "for key in batch:  # LlavaForConditionalGeneration needs these lengths",
        'torch.save(state, "/data/checkpoints/last.pt")',
    ],
)
def test_ordinary_code_is_not_taken_for_a_secret(code):
    assert not code_may_hold_a_secret(code)


@pytest.mark.parametrize(
    "code",
    [
        'load(\n    "name",\n    token="abc",\n)',
        'get(url, headers={"X-Api-Key": "abc"})',
        'use("0a1b2c3d4e5f")',
        'use("hunter2")',
        "pin = 123456",
        "go()  # token: abc",
        'use("""first\npassword=abc""")',
        'run("curl -u me:abc host")',
        'run("tool --token abc")',
    ],
)
def test_what_may_be_a_secret(code):
    assert code_may_hold_a_secret(code)
