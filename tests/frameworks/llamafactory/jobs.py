"""The jobs for `llamafactory-cli train`."""

import json
import shutil
from pathlib import Path

from tests.frameworks.from_a_config import faults
from tests.frameworks.from_a_config.faults import DIVERGENT, REMOTE_CODE, Fault, samples

_QWENS = [f"<|{word}|>" for word in ("image_pad", "video_pad", "vision_start", "vision_end", "im_start", "im_end")]
_PICTURE = "grey.ppm"


def _sample(response=faults.USUAL, images=0, videos=0):
    media = {"images": [_PICTURE] * images, "videos": [[_PICTURE] * 2] * videos}
    return {"prompt": f"{'<image>' * images}{'<video>' * videos} w4", "response": response, **media}


_NO_TERM = samples(_sample(faults.NO_TERM), _sample())
EXPERT = Fault(
    "llamafactory-expert",
    samples(_sample(faults.ONE_EXPERT_IDLE), _sample()),
    DIVERGENT,
    ["council.members.3"],
    REMOTE_CODE,
    "if picked.numel() == 0:",
    "ds_z3_config.json",
)
LORA = Fault(
    "llamafactory-lora",
    _NO_TERM,
    DIVERGENT,
    ["base_model.model.glossary"],
    REMOTE_CODE,
    "if has_terms:",
    "model/modeling_tiny.py",
    ("finetuning_type=lora",),
)
# The odd rank has cleared its gradients, and either of the model's two branches could have cost it one.
DDP = Fault(
    "llamafactory-ddp",
    _NO_TERM,
    "unused-parameters",
    [],
    r"/site-packages/llamafactory/train/sft/workflow\.py",
    "train_result = trainer.train(",
    "train.yaml",
    ("deepspeed=null", "use_cpu=true"),
    "medium",
)
# LLaMA-Factory gives a batch of text a dummy image, so what parts the ranks is one with an image and a video.
VIDEO = Fault(
    "llamafactory-video",
    samples(_sample(images=1, videos=1), _sample(images=1), _sample(), _sample(videos=1), _sample(images=1)),
    DIVERGENT,
    ["model.visual"],
    r"/site-packages/transformers/models/qwen2_vl/modeling_qwen2_vl\.py",
    "if pixel_values is not None:",
    "ds_z3_config.json",
    ("model_name_or_path=qwen", "template=qwen2_vl"),
)
FAULTS = [EXPERT, LORA, DDP, VIDEO]


def prepare(folder, fault):
    shutil.copytree(Path(__file__).parent / "job", folder, dirs_exist_ok=True)
    faults.write_model(folder / "model")
    faults.write_tokenizer(folder / "qwen", _QWENS)
    columns = {key: key for key in fault.samples[0] if any(sample[key] for sample in fault.samples)}
    (data := folder / "data").mkdir()
    (data / "dataset_info.json").write_text(json.dumps({"samples": {"file_name": "samples.json", "columns": columns}}))
    (data / "samples.json").write_text(json.dumps(fault.samples))
    (data / _PICTURE).write_bytes(b"P6 56 56 255\n" + b"\x80" * (56 * 56 * 3))
