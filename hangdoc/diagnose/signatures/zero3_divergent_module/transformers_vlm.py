"""transformers' vision-language models share names that let the user's script wrap one, and leave the package be."""

from __future__ import annotations

import ast

from hangdoc.diagnose import meaning
from hangdoc.diagnose.case import Case
from hangdoc.diagnose.code import edits
from hangdoc.diagnose.code.branch import Branch
from hangdoc.diagnose.code.evaluate import is_lacking
from hangdoc.diagnose.result import Edit
from hangdoc.diagnose.zero3.path import ROOT


def dummy_image_wrapper(case: Case, branch: Branch) -> list[Edit]:
    hop, modules = branch.hop, branch.model.tree.modules
    takes_text = {"input_ids", "inputs_embeds"} <= set(hop.scope.parameters)
    is_vlm = takes_text and getattr(hop.call.func, "attr", "") == "get_image_features"
    # Deepstack features join the text inside the language model, where this wrapper cannot add them.
    if not is_vlm or not meaning.is_installed(hop.scope.file) or any("deepstack" in module.path for module in modules):
        return []
    set_up, body = edits.find_set_up(case.readable, case.code), _dummy_call(_lacking_shapes(branch))
    if set_up is None or not body or hop.owner is None:
        return []
    lines = [
        "def with_dummy_image(vlm, forward):",
        "    def wrapped(input_ids=None, inputs_embeds=None, **kwargs):",
        '        if kwargs.get("pixel_values") is None and inputs_embeds is None:',
        "            text = vlm.get_input_embeddings()(input_ids)",
        *(f"            {line}" for line in body),
        '            inputs_embeds = text + 0 * getattr(dummy, "pooler_output", dummy)[0].sum()',
        "        return forward(input_ids=input_ids, inputs_embeds=inputs_embeds, **kwargs)",
        # The Trainer reads the signature of the model's own forward, to choose the data set's columns.
        *(["    wrapped.__wrapped__ = forward"] if hop.owner == ROOT else []),
        "    return wrapped",
        f'vlm = {set_up.model}.get_submodule("{modules[hop.owner].path}")',
        "vlm.forward = with_dummy_image(vlm, vlm.forward)",
    ]
    return [edits.insert_before(case.code, set_up.scope, set_up.statement, lines)]


def _lacking_shapes(branch: Branch) -> dict[str, list[int]]:
    """The arguments that only the running side has."""
    shapes = {}
    for did_not, ran in zip(branch.sides.did_not[:1], branch.sides.ran, strict=False):
        for name in branch.hop.scope.parameters:
            here, there = branch.value(ast.Name(name), did_not), branch.value(ast.Name(name), ran)
            if is_lacking(here) and there and there.shape and not name.endswith("token_type_ids"):
                shapes[name] = there.shape
    return shapes


def _dummy_call(shapes: dict[str, list[int]]) -> list[str]:
    if shapes.keys() == {"pixel_values"}:  # LLaVA and its like, which take the ids or the embeddings and not both
        one_image = ", ".join(map(str, [1, *shapes["pixel_values"][1:]]))
        return [f"dummy, input_ids = vlm.get_image_features(text.new_zeros({one_image})), None"]
    if shapes.keys() == {"pixel_values", "image_grid_thw"}:  # Qwen2-VL and its like: the smallest grid that merges
        return [
            "side = vlm.config.vision_config.spatial_merge_size",
            f"patches = text.new_zeros(side * side, {shapes['pixel_values'][-1]})",
            "dummy = vlm.get_image_features(patches, input_ids.new_tensor([[1, side, side]]))",
        ]
    return []
