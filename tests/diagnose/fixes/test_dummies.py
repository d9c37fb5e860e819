"""Branches of many shapes. Each fix is applied, and torch runs it on every kind of batch in one process.

Under ZeRO-3 the ranks stay in step if they enter the same modules in the same order, forward and backward.
"""

import textwrap

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from hangdoc.evidence.values import Value
from tests.support.constructed import divergence, report_of, tensor

WIDTH = 8
PATHS = ["embed_tokens", "eye", "ear", "film", "proj", "head"]
SHAPES = {"image": (2, 3, WIDTH), "audio": (2, 5, WIDTH), "video": (2, 4, 3, WIDTH)}
START = "def forward(self, input_ids, image=None, audio=None, video=None):\n"
EMBED, END = "h = self.embed_tokens(input_ids)\n", "\nreturn self.head(h)"
TEXT, IMAGE, AUDIO, VIDEO, BOTH = (), ("image",), ("audio",), ("video",), ("image", "audio")


class Head(nn.Linear):
    """Takes the tokens or their embeddings, as transformers' language models do."""

    def forward(self, hidden=None, input_ids=None, inputs_embeds=None):
        return super().forward(
            self.table[0](input_ids) if input_ids is not None else inputs_embeds if hidden is None else hidden
        )


def source_of(body, helpers=""):
    return (
        START + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ") + "\n" + textwrap.dedent(helpers).strip("\n")
    )


def first_fix(source, skipped, odd, usual):
    def values(kinds):
        media = {name: tensor(*shape) if name in kinds else Value("none") for name, shape in SHAPES.items()}
        return {"input_ids": tensor(2, 6, dtype="int64"), **media}

    snapshot = divergence(source, PATHS, skipped, values(odd), values(usual))
    modules = snapshot.models["net"].modules
    modules[0] = replace(modules[0], parameters=("newline",))
    report = report_of(snapshot)
    assert report["notes"] == []
    return report["findings"][0]["fixes"][0]


def applied(source, fix):
    assert fix["edits"], fix["detail"]
    lines = source.split("\n")
    for edit in sorted(fix["edits"], key=lambda edit: -edit["line"]):
        lines[edit["line"] - 1 : edit["line"] - 1 + edit["replaces"]] = edit["lines"]
    return "\n".join(lines)


def run(source, kinds):
    """The loss, the gradients that are not zero, and the order of modules and gradients."""
    torch.manual_seed(0)
    methods = {}
    exec(source, {"torch": torch}, methods)
    net, order = type("Net", (nn.Module,), methods)(), []
    net.embed_tokens, net.head = nn.Embedding(9, WIDTH), Head(WIDTH, WIDTH)
    net.head.table, net.has_eye = [net.embed_tokens], True
    for name in PATHS[1:-1]:
        net.add_module(name, nn.Linear(WIDTH, WIDTH))
    net.newline = nn.Parameter(torch.ones(WIDTH))
    net.newline.register_post_accumulate_grad_hook(lambda _: order.append("gradient of newline"))
    for name, module in net.named_children():
        module.register_forward_pre_hook(lambda *_, name=name: order.append(name))
        module.weight.register_post_accumulate_grad_hook(lambda _, name=name: order.append(f"gradient of {name}"))
    batch = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    loss = net(torch.randint(9, (2, 6)), **{name: batch[name] for name in kinds}).square().mean()
    loss.backward()
    gradients = {name: each.grad.sum().item() for name, each in net.named_parameters() if each.grad is not None}
    return loss.item(), {name: total for name, total in gradients.items() if total}, order


CASES = {
    "plain": (EMBED + "if image is not None:\n    h = h + self.proj(self.eye(image)).mean(1, True)" + END, ""),
    "with-block": (
        EMBED + "if image is not None:\n    with torch.no_grad():\n        seen = self.eye(image)\n"
        "    h = torch.cat([self.proj(seen), h], 1)" + END,
        "",
    ),
    "in-place": (
        EMBED + "if image is not None:\n    seen = self.eye(image).reshape(-1, 8)\n    h = h.clone()\n"
        "    h[0] = self.proj(seen)" + END,
        "",
    ),
    "conditional-expression": (
        "seen = self.proj(self.eye(image)) if image is not None else None\n"
        + EMBED
        + "if seen is not None:\n    h = torch.cat([seen, h], 1)"
        + END,
        "",
    ),
    "output-feeds-a-later-branch": (
        "seen = None\nif image is not None:\n    seen = self.eye(image)\n"
        + EMBED
        + "if seen is not None:\n    h = h + self.proj(seen).mean(1, True)"
        + END,
        "",
    ),
    "helper-returns-none": (
        "seen = self.see(image)\n" + EMBED + "if seen is not None:\n    h = torch.cat([seen, h], 1)" + END,
        "def see(self, pixels):\n    if pixels is None:\n        return None\n    return self.proj(self.eye(pixels))",
    ),
    "several-arms-run-the-same-modules": (
        EMBED + "seen = self.see(image, audio)\nif seen is not None:\n    h = torch.cat([seen, h], 1)" + END,
        """
        def see(self, pixels, sound):
            source = pixels
            if sound is not None:
                frames = self.eye(sound)
            elif source is not None:
                frames = self.eye(source * 2)
            else:
                return None
            return self.proj(frames)
        """,
    ),
    "helper-returns-its-input": (
        EMBED + "h = self.see(h, image)" + END,
        "def see(self, state, pixels):\n    if not self.has_eye or pixels is None:\n        return state\n"
        "    return torch.cat([state, self.proj(self.eye(pixels))], 1)",
    ),
    "llava": (
        "input_ids, embeds = self.prepare(input_ids, image)\n"
        "return self.head(input_ids=input_ids, inputs_embeds=embeds)",
        """
        def prepare(self, input_ids, image):
            if image is None or input_ids.shape[1] == 1:
                return input_ids, None
            if image.ndim == 5:
                seen = self.proj(self.eye(image.flatten(0, 1))).split(2)
            else:
                seen = self.proj(self.eye(image))
            rows = []
            for number, row in enumerate(input_ids):
                rows.append(torch.cat([seen[number], self.embed_tokens(row)]))
            new_embeds = torch.stack(rows)
            return None, new_embeds
        """,
    ),
    "text-goes-straight-to-the-language-model": (
        "if image is None:\n    return self.head(input_ids=input_ids)\n"
        + EMBED
        + "h = torch.cat([self.proj(self.eye(image)), h], 1)\nreturn self.head(inputs_embeds=h)",
        "",
    ),
    "else-embeds-the-text": (
        "if image is not None:\n    h = self.merge(input_ids, image)\nelse:\n    h = self.embed_tokens(input_ids)"
        + END,
        """
        def merge(self, input_ids, pixels):
            text = self.embed_tokens(input_ids)
            seen = self.proj(self.eye(pixels))
            assert pixels.any(), "there are no placeholders"
            return torch.cat([seen, text], 1)
        """,
    ),
    "embeddings-or-tokens": (
        "inputs_embeds = None\nif image is not None:\n    seen = self.proj(self.eye(image))\n"
        "    inputs_embeds = torch.cat([seen, self.embed_tokens(input_ids)], 1)\n    input_ids = None\n"
        "return self.head(input_ids=input_ids, inputs_embeds=inputs_embeds)",
        "",
    ),
    "list-of-parts": (
        "parts = [self.embed_tokens(input_ids)]\nif image is not None:\n    parts.append(self.proj(self.eye(image)))\n"
        "return self.head(torch.cat(parts, 1))",
        "",
    ),
}


def assert_in_step(source, fix, kinds):
    mended = applied(source, fix)
    before, after = ([run(text, each) for each in kinds] for text in (source, mended))
    assert len({tuple(order) for *_, order in before}) > 1
    assert len({tuple(order) for *_, order in after}) == 1, mended
    for (loss, gradients, _), (new_loss, new_gradients, _) in zip(before, after, strict=True):
        assert new_loss == loss and new_gradients == pytest.approx(gradients, abs=1e-6), mended


@pytest.mark.parametrize("name", CASES)
def test_text_alone(name):
    source = source_of(*CASES[name])
    assert_in_step(source, first_fix(source, ["eye", "proj"], TEXT, IMAGE), [TEXT, IMAGE])


CHAIN = """
if image is not None:
    seen = self.proj(self.eye(image))
elif audio is not None:
    seen = self.proj(self.ear(audio))
"""


def test_one_tower_or_another_and_text_that_no_rank_has_now():
    helper = "def prepare(self, input_ids, image, audio):\n" + textwrap.indent(
        "if image is None and audio is None:\n    return input_ids, None"
        + CHAIN
        + "inputs_embeds = torch.cat([seen, self.embed_tokens(input_ids)], 1)\nreturn None, inputs_embeds",
        "    ",
    )
    source = source_of(CASES["llava"][0].replace("image)", "image, audio)"), helper)
    assert_in_step(source, first_fix(source, ["eye"], AUDIO, IMAGE), [TEXT, IMAGE, AUDIO])


def test_three_arms():
    body = (
        EMBED
        + CHAIN
        + "elif video is not None:\n    seen = self.film(video).mean(1)\nh = torch.cat([seen, h], 1)"
        + END
    )
    source = source_of(body)
    assert_in_step(source, first_fix(source, ["eye"], AUDIO, ("image", "video")), [IMAGE, AUDIO, VIDEO])


def test_arm_whose_input_no_rank_has_is_named():
    source = source_of(
        EMBED + CHAIN + "elif video is not None:\n    seen = self.film(video).mean(1)\nh = h + seen[:, :1]" + END
    )
    fix = first_fix(source, ["eye"], AUDIO, IMAGE)
    assert_in_step(source, fix, [IMAGE, AUDIO])
    assert "No dummy could be written for train.py:8." in fix["detail"]


def test_branch_that_all_ranks_take_now_gets_its_dummy_too():
    each = "if {0} is not None:\n    h = torch.cat([self.{1}({0}), h], 1)\n"
    source = source_of(EMBED + each.format("audio", "ear") + each.format("image", "eye") + END)
    assert_in_step(source, first_fix(source, ["eye"], AUDIO, BOTH), [TEXT, IMAGE, AUDIO, BOTH])


@pytest.mark.parametrize(
    "body",
    [
        "if image is not None:\n    return self.head(self.eye(image))\nreturn self.head(self.ear(audio))",
        EMBED + "if image is not None:\n    h = h + self.eye(image, mode='…')" + END,
        EMBED + "if self.seen is not None:\n    h = h + self.eye(self.seen)" + END,
        EMBED + "if image is not None:\n    try:\n        h = h + self.eye(image)\n    finally:\n        pass" + END,
    ],
    ids=["both-arms-return", "masked-string", "input-kept-on-the-module", "try"],
)
def test_no_edit_where_it_might_be_wrong(body):
    fix = first_fix(source_of(body), ["eye"], AUDIO, IMAGE)
    assert fix["edits"] == [] and "<the smallest input that it accepts>" in fix["detail"]


@pytest.mark.parametrize("measure", ["max()", "abs().mean()", "norm()"])
def test_branch_on_a_tensors_values_can_be_asked_twice(measure):
    source = source_of(EMBED + f"if image is not None and image.{measure} > 0:\n    h = self.eye(h)" + END)
    assert_in_step(source, first_fix(source, ["eye"], TEXT, IMAGE), [TEXT, IMAGE])


def test_weight_that_a_helper_uses_without_a_module_gets_its_gradient():
    body = EMBED + "if image is not None:\n    h = torch.cat([self.ended(self.eye(image)), h], 1)" + END
    source = source_of(body, "def ended(self, rows):\n    return rows + self.newline")
    assert_in_step(source, first_fix(source, ["eye"], TEXT, IMAGE), [TEXT, IMAGE])


@pytest.mark.parametrize(
    ("name", "shape", "made"),
    [
        ("image_grid_thw", (2, 3), "input_ids.new_tensor([[1, 4, 6]])"),
        ("image_lengths", (24,), "input_ids.new_tensor([8] * 24)"),
        ("image_mask", (24,), "input_ids.new_ones(24)"),
    ],
)
def test_numbers_that_describe_an_input_fit_its_dummy(name, shape, made):
    source = f"def forward(self, input_ids, image, {name}):\n    if image is not None:\n"
    source += f"        seen = self.eye(image, {name})\n    h = self.embed_tokens(input_ids)\n    return self.head(h)"
    tokens, none = {"input_ids": tensor(2, 6, dtype="int64")}, Value("none")
    running = {**tokens, "image": tensor(24, 8, dtype="bfloat16"), name: tensor(*shape, dtype="int64")}
    snapshot = divergence(source, PATHS, ["eye"], {**tokens, "image": none, name: none}, running)
    fix = report_of(snapshot)["findings"][0]["fixes"][0]
    lines = [line.strip() for edit in fix["edits"] for line in edit["lines"]]
    assert {"dummy_image = input_ids.new_zeros(24, 8).bfloat16()", f"dummy_{name} = {made}"} <= set(lines)
    assert (f"Check the numbers in dummy_{name}" in fix["detail"]) == ("mask" not in name)
