"""The last check of every output. tests/end_to_end/test_secrets.py plants secrets in real processes."""

import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence import fileformat
from hangdoc.evidence.redaction import pytest_name
from hangdoc.report import as_json, github, junit, markdown, terminal
from hangdoc.report.printable import printable
from tests.support.constructed import recorded
from tests.support.pages import page_of

SECRET = "Zq7" * 12


@pytest.mark.parametrize(
    "text",
    [
        f"/cache/hf_{SECRET}/train.py",
        f"/cache/github_pat_11_{SECRET}",
        f"https://ci:{SECRET}@host.invalid/repo",
        f"https://ci:p@{SECRET}@host.invalid/repo",
        f'"quoted" \\\nhf_{SECRET}\\',
        f"/cache/https:/ci:{SECRET}@host.invalid/train.py",
        f"/cache/clip.wav?X-Amz-Signature={SECRET}",
        "test_a.py::test_login[ddp-password=Zq7Zq7Zq7]",
        f"/runs/api_key={SECRET}/train.py",
        f"test_a.py::test_upload[zero3-{SECRET}]",
    ],
)
def test_credentials_in_what_must_be_kept_are_masked(text):
    snapshot = recorded("speech")
    snapshot.test = snapshot.ranks[0].problem = text
    diagnosis = diagnose(snapshot)
    outputs = [each.render(diagnosis) for each in (as_json, junit, markdown, terminal)]
    outputs += [page_of(snapshot), github.annotation(diagnosis, None), fileformat.encode(snapshot).decode()]
    for output in outputs:
        assert SECRET[:9] not in output and text[:5] in output


@pytest.mark.parametrize(
    "text",
    [
        "for name in sorted(metrics, key=len): call(token=token)",
        "config = hf_deepspeed_config_weak_ref.isZero3",
        "/home/me/sk-learn-experiments-2024/train.py:7",
        "/cache/modules/0a1b2c3d4e5f0a1b2c3d4e5f0a1b2c3d4e5f0a1b/modeling.py",
        "test_a.py::test_train[zero3-bf16-4]",
        "ssh me@node01",
        "labels[token==pad] = -100",
        "test_a.py::TestB::test_load[meta-llama/Llama-2-7b-hf-LlamaForCausalLM-True-1e-05-tp2pp2-config0] (setup)",
        "test_a.py::test_steps[gradient_accumulation_steps=4-fsdp_auto_wrap]",
    ],
)
def test_code_paths_and_commands_are_left_alone(text):
    assert printable(text) == text


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("zero3-0f3a9c1e7b2d4856a0f3a9c1e7b2d4856a0f3a9c-bf16", "zero3-…-bf16"),
        ("ddp-123e4567-e89b-12d3-a456-426614174000-True", "ddp-…-True"),
        ("ddp-Xk9mP2qLw7", "ddp-…"),
        ("ddp-open$esame", "ddp-…"),
        ("Bearer sesame-ddp", "…-ddp"),
        ("postgres://ci:open-se/sa me@db.invalid/runs-ddp", "postgres://…@db.invalid/runs-ddp"),
        ("ci:open-sesame@db.invalid", "ci:…@db.invalid"),
        ("ddp-lr=1,pw=sesame", "ddp-…"),
    ],
)
def test_of_a_tests_parameters_only_words_are_kept(given, kept):
    name = pytest_name(f"test_a.py::test_b[{given}]")
    assert name == f"test_a.py::test_b[{kept}]" == printable(name)


def test_a_masked_snapshot_opens_and_gives_the_same_report():
    data = fileformat.encode(recorded("speech")).replace(b"/job/", f"/hf_{SECRET}/".encode())
    snapshot = fileformat.decode(data)
    again = fileformat.decode(fileformat.encode(snapshot))
    assert diagnose(again).findings[0].location.file == "/…/speech_fusion.py"
    assert as_json.render(diagnose(again)) == as_json.render(diagnose(snapshot))
