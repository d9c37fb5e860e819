"""Jobs of two ranks in which one sample takes its own way through the model, and their right answers."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

DIVERGENT, PATCH = "zero3-divergent-module", "hang_fix/sitecustomize.py"
REMOTE_CODE = r"/transformers_modules/.*/modeling_tiny\.py"
STEPS, _ODD_SAMPLE = 6, 7  # rank 1's, in step 3
# A word's number chooses its expert, and one from 12 on is a term.
USUAL, ONE_EXPERT_IDLE, NO_TERM = "w4 w5 w6 w7 w12", "w4 w5 w6 w6 w12", "w4 w5 w6 w7 w8"
_WORDS = ["<pad>", "<end>", "<unknown>", *(f"w{number}" for number in range(3, 16))]


@dataclass
class Fault:
    name: str  # of its recording, if it has one
    samples: list
    finding: str
    modules: list
    file: str  # a pattern
    line: str  # as the report shows it
    first_fix_in: str
    overrides: tuple = ()
    confidence: str = "high"


def samples(odd, *usual):
    return [odd if number == _ODD_SAMPLE else usual[number % len(usual)] for number in range(2 * STEPS)]


def check_cause(fault, report):
    assert report["verdict"] == "hung" and report["notes"] == [], report["reason"]
    (finding,) = report["findings"]
    assert (finding["id"], finding["confidence"], finding["suspect_ranks"]) == (fault.finding, fault.confidence, [1])
    assert (finding["modules"], finding["step"]) == (fault.modules, 3)
    everywhere = [edit["file"] for fix in finding["fixes"] for edit in fix["edits"]]
    assert not any("-packages/" in file or "/transformers_modules/" in file for file in everywhere)


def check_line_and_fix(fault, printed):
    assert re.search(rf"{fault.file}:(\d+), in \w+\n +> \1 +{re.escape(fault.line)}", printed), printed
    first = printed.partition("\nFix\n")[2].partition("\n  2. ")[0]
    files = re.findall(r"^ +(?:Create|Insert before|Replace) ([^\s:]+)", first, re.MULTILINE)
    assert files and all(file.endswith(f"/{fault.first_fix_in}") for file in files), printed


def write_model(folder):
    shutil.copytree(Path(__file__).parent / "model", folder)
    write_tokenizer(folder)


def write_tokenizer(folder, special=()):
    numbers = {word: number for number, word in enumerate([*_WORDS, *special])}
    whole = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    tokenizer = {
        "added_tokens": [{"id": numbers[word], "content": word, **whole} for word in special],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": numbers, "unk_token": _WORDS[2]},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": _WORDS[0], "eos_token": _WORDS[1]}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
