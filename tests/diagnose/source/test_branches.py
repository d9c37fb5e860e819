"""Ways to write the branch that parts the ranks (constructed snapshots). The line to blame ends in "#"."""

import textwrap

import pytest
from msgspec.structs import replace

from hangdoc.evidence.values import Value
from tests.support.constructed import divergence, recorded, report_of, tensor

NONE, IMAGE, HIDDEN = Value("none"), tensor(2, 3), tensor(2, 8)
PLAIN = ["embed", "eye", "head"]
LAYERS = ["embed", "parts", "parts.0", "parts.1", "head"]


def finding_for(body, paths=PLAIN, skipped=("eye",), skipping=None, running=None, helper="", lists=True):
    source = "def forward(self, text, image):\n    h = self.embed(text)\n"
    source += textwrap.indent(textwrap.dedent(body).strip("\n"), "    ") + "\n    return self.head(h)\n" + helper
    snapshot = divergence(source, paths, skipped, skipping or {"image": NONE}, running or {"image": IMAGE})
    if not lists:
        modules = snapshot.models["net"].modules
        modules[:] = [replace(each, type="Tower") if each.type == "ModuleList" else each for each in modules]
    report = report_of(snapshot)
    assert report["notes"] == []
    (finding,) = report["findings"]
    assert (finding["modules"], finding["suspect_ranks"]) == (list(skipped), [1])
    assert source.split("\n")[finding["location"]["line"] - 1].endswith("#")
    return finding


def values(finding):
    return [(value["expression"], value["value"]) for value in finding["values"]]


def code(finding):
    lines = (line.strip() for edit in finding["fixes"][0]["edits"] for line in edit["lines"])
    return [line.strip(" #") for line in lines if not line.startswith("#")]


@pytest.mark.parametrize(
    ("body", "call"),
    [
        ("if image is not None:  #\n    h = h + self.eye(image)", "self.eye(ZEROS)"),
        ("if image is None:  #\n    pass\nelse:\n    h += self.eye(x=image)", "self.eye(x=ZEROS)"),
        ("h = h + self.eye(image) if image is not None else h  #", "self.eye(ZEROS)"),
        ("if image is None:  #\n    return self.head(h)\nh = h * self.eye(image)", "self.eye(ZEROS)"),
        (
            "if image is not None:  #\n    h = h + self.eye(image / 255).float()[:, 0]",
            "self.eye(ZEROS / 255)",
        ),
        ("tower = self.eye\nif image is not None:  #\n    h = h + tower(image)", "tower(ZEROS)"),
        ("if image is not None:  #\n    h = h + self.get_eye()(image)", "self.get_eye()(ZEROS)"),
        ("if image is not None:  #\n    h = h + checkpoint(self.eye, image)", "checkpoint(self.eye, ZEROS)"),
        ("if self.has_eye:\n    if image is not None:  #\n        h = h + self.eye(image)", "self.eye(ZEROS)"),
        (
            "if text is None:\n    raise ValueError\nif image is not None:  #\n    h = h + self.eye(image)",
            "self.eye(ZEROS)",
        ),
    ],
)
def test_missing_input(body, call):
    finding = finding_for(body)
    assert values(finding) == [("image", "None"), ("image", "Tensor[2, 3]")]
    dummy = call.replace("ZEROS", "dummy_image")
    assert code(finding) == ["if image is None:", "dummy_image = h.new_zeros(2, 3)", f"h = h + 0 * {dummy}.mean()"]
    assert finding["summary"].endswith("Rank 1's batch has no image.")


def test_only_the_field_that_the_branch_takes_joins_the_loss():
    body = "if image is not None:  #\n    out = self.tower(image)\n    h = h + out.state[:, 0]"
    finding = finding_for(body, ["embed", "tower", "tower.0", "head"], ["tower"], lists=False)
    assert code(finding)[2:] == ["dummy_out = self.tower(dummy_image)", "h = h + 0 * dummy_out.state.mean()"]


def test_branch_in_a_helper_method_that_has_returned():
    helper = "def see(self, state, pixels):\n    if pixels is None:  #\n        return state\n"
    helper += "    return state + self.eye(pixels)"
    finding = finding_for("h = self.see(h, pixels=image)", helper=helper)
    assert finding["location"]["function"] == "see"
    assert values(finding) == [("pixels", "None"), ("pixels", "Tensor[2, 3]")]
    assert code(finding)[1:] == [
        "dummy_pixels = state.new_zeros(2, 3)",
        "state = state + 0 * self.eye(dummy_pixels).mean()",
    ]


def test_key_that_a_batch_lacks():
    def batch(**items):
        return {"image": Value("mapping", "dict", length=1, items=items)}

    body = 'if "pixels" in image:  #\n    h = h + self.eye(image["pixels"])'
    finding = finding_for(body, skipping=batch(), running=batch(pixels=tensor(5, dtype="int64")))
    assert values(finding) == [("image['pixels']", "absent"), ("image['pixels']", "Tensor[5]")]
    assert code(finding)[:2] == ['if "pixels" not in image:', "dummy_pixels = h.new_zeros(5).long()"]


def test_flag_with_the_input_present_needs_no_dummy_input():
    def flag(value):
        return {"image": IMAGE, "text": Value("bool", scalar=value)}

    finding = finding_for("if text:  #\n    h = h + self.eye(image)", skipping=flag(False), running=flag(True))
    assert values(finding) == [("text", "False"), ("text", "True")]
    assert code(finding) == ["if not text:", "h = h + 0 * self.eye(image).mean()"]


def test_overwritten_variable_is_not_shown_with_its_new_value():
    body = "seen = load()\nif seen:  #\n    h = h + self.eye(image)\nseen = count()"
    stale = {"skipping": {"seen": Value("int", scalar=0)}, "running": {"seen": Value("int", scalar=7)}}
    assert values(finding_for(body, **stale)) == [("seen", "false"), ("seen", "true")]


def test_two_conditions_that_nothing_decides_between_are_both_offered():
    finding = finding_for("if a(text):\n    if b(text):\n        h = h + self.eye(text)  #")
    assert [place["line"] for place in finding["related_locations"]] == [4, 3]
    assert (finding["values"], code(finding)) == ([], [])


@pytest.mark.parametrize(
    "body",
    [
        "for part in self.parts:\n    if random() < 0.1:  #\n        continue\n    h = part(h)",
        "for n, part in enumerate(self.parts[:2]):\n    if keep(n):  #\n        h = h + part(h)",
        "for n in range(len(self.parts)):\n    p = torch.rand(1)\n    if p > 0.1:  #\n        h = self.parts[n](h)",
    ],
)
def test_dropped_layer_is_mended_by_agreeing(body):
    finding = finding_for(body, LAYERS, ["parts.1"])
    assert code(finding)[-2:] == ["broadcast_object_list(decision, src=0)", "if decision[0]:"]


@pytest.mark.parametrize(
    "body",
    [
        "for n in chosen(text):  #\n    part = self.parts[n]\n    h.index_add_(part(text))",
        "h = sum(part(text) for part, rows in zip(self.parts, text) if len(rows))  #",
    ],
)
def test_experts_of_the_model_itself_are_not_made_a_leaf(body):
    """That would gather the whole model."""
    titles = [fix["title"] for fix in finding_for(body, LAYERS, ["parts.0"])["fixes"]]
    assert titles[0].startswith("Run every module of parts") and not any("leaf" in title for title in titles)


def titles(name, **changed):
    """With those modules of the recording changed."""
    snapshot = recorded(name)
    (model,) = snapshot.models.values()
    for start, fields in changed.items():
        model.modules[:] = [replace(each, **fields) if start in each.path else each for each in model.modules]
    return " ".join(fix["title"] + fix["cost"] for fix in report_of(snapshot)["findings"][0]["fixes"])


def test_zero2_is_offered_only_where_all_ranks_make_the_same_gradients():
    frozen = {"frozen": True}
    assert "ZeRO-2" not in titles("speech") + titles("speech", ears=frozen) + titles("router") + titles("order")
    assert "ZeRO-2" in titles("speech", ears=frozen, bridge=frozen) and "ZeRO-2" in titles("count")


def test_block_that_is_most_of_the_model_is_not_made_a_leaf():
    assert "leaf" in titles("router") and "leaf" not in titles("router", specialists={"weights": 5000})


def test_size_has_its_units():
    snapshot = recorded("count")
    next(iter(snapshot.models.values())).bytes_per_weight = 2
    assert "(2,176 weights, 0.004 MB)" in report_of(snapshot)["findings"][0]["fixes"][-1]["cost"]


def test_no_decision_is_broadcast_where_a_rank_lacks_the_input():
    body = "for part in self.parts:\n    if image is not None:  #\n        h = part(h, image)"
    finding = finding_for(body, LAYERS, ["parts.1"])
    assert not any("decide" in fix["title"] for fix in finding["fixes"])
    assert code(finding)[:3] == [
        "if image is None:",
        "dummy_image = h.new_zeros(2, 3)",
        "dummy_h = part(h, dummy_image)",
    ]


@pytest.mark.parametrize(
    ("body", "lines"),
    [
        ("if len(rows) == 0:  #\n        continue\n    out.append(part(rows))", []),
        ("if rows.numel() > 0:  #\n        out.append(part(rows))", ["out.append(part(rows))"]),
    ],
)
def test_idle_expert_of_the_model_itself_runs_on_no_tokens(body, lines):
    (edit,) = finding_for(f"for part, rows in zip(self.parts, text):\n    {body}", LAYERS, ["parts.0"])["fixes"][0][
        "edits"
    ]
    assert (edit["line"], edit["replaces"], edit["lines"]) == (4, 2, [f"        {line}" for line in lines])


@pytest.mark.parametrize(
    ("body", "helper"),
    [
        ("tower = self.eye if image is not None else self.embed  #\nh = tower(h)", ""),
        ("if image is not None:  #\n    tower = self.eye\nelse:\n    tower = self.embed\nh = tower(h)", ""),
        (
            "tower, given = self.pick(image, h)\nh = tower(given)",
            "def pick(self, image, h):\n    if image is not None:  #\n        return self.eye, image\n"
            "    return self.embed, h\n",
        ),
    ],
    ids=["expression", "statement", "helper"],
)
def test_a_module_that_a_condition_picks_is_blamed_on_that_condition(body, helper):
    finding = finding_for(body, helper=helper)
    assert values(finding) == [("image", "None"), ("image", "Tensor[2, 3]")]
    assert code(finding) == []
