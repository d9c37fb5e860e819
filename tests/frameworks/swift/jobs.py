"""The job for `swift sft`."""

import json
import shutil
import struct
from pathlib import Path

from tests.frameworks.from_a_config import faults
from tests.frameworks.from_a_config.faults import DIVERGENT, PATCH, REMOTE_CODE, Fault, samples

_LAYERS = ["embed", "glossary", *(f"council.members.{number}" for number in range(4)), "lm_head"]
_WIDTH = 16
EXPERT = Fault(
    "swift-expert",
    samples(faults.ONE_EXPERT_IDLE, faults.USUAL),
    DIVERGENT,
    ["council.members.3"],
    REMOTE_CODE,
    "if picked.numel() == 0:",
    PATCH,
)


def prepare(folder, fault):
    shutil.copy(Path(__file__).parent / "train.yaml", folder)
    faults.write_model(folder / "model")
    _write_weights(folder / "model" / "model.safetensors")
    chats = ([{"role": "user", "content": "w4"}, {"role": "assistant", "content": text}] for text in fault.samples)
    (folder / "samples.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def _write_weights(file):
    """swift cannot start from a config alone."""
    weights = struct.pack(f"<{_WIDTH**2}f", *(number % 7 / 100 for number in range(_WIDTH**2)))
    places = {name: [at * len(weights), (at + 1) * len(weights)] for at, name in enumerate(_LAYERS)}
    tensors = {
        f"{name}.weight": {"dtype": "F32", "shape": [_WIDTH] * 2, "data_offsets": places[name]} for name in places
    }
    header = json.dumps({"__metadata__": {"format": "pt"}, **tensors}).encode()
    file.write_bytes(struct.pack("<Q", len(header)) + header + weights * len(_LAYERS))
