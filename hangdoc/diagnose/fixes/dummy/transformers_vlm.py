"""transformers' vision-language models share names that let the user's script wrap one, and leave the package be."""

from __future__ import annotations

import ast

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.model.result import Edit
from hangdoc.diagnose.model.tree import ROOT
from hangdoc.diagnose.source.branch import Branch
from hangdoc.diagnose.source.evaluate import is_lacking
from hangdoc.diagnose.source.index import Scope

_JOIN = 'inputs_embeds = text + 0 * getattr(dummy, "pooler_output", dummy)[0].sum()'
_GRIDS = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}


def dummy_image_wrapper(case: Case, branch: Branch) -> list[Edit]:
    if not _is_a_vlm(branch):
        return []
    hop, shapes = branch.hop, _lacking_shapes(branch)
    set_up, body = edits.find_set_up(case.readable, case.code), _dummy_call(shapes)
    if set_up is None or not body:
        return image_and_video(case, branch) or (_at_the_top(case, hop.scope, _one_image(body)) if body else [])
    assert hop.owner is not None
    lines = [
        "def with_dummy_image(vlm, forward):",
        "    def wrapped(input_ids=None, inputs_embeds=None, **kwargs):",
        '        if kwargs.get("pixel_values") is None and inputs_embeds is None:',
        "            text = vlm.get_input_embeddings()(input_ids)",
        *(f"            {line}" for line in body),
        f"            {_JOIN}",
        "        return forward(input_ids=input_ids, inputs_embeds=inputs_embeds, **kwargs)",
        # The Trainer reads the signature of the model's own forward, to choose the data set's columns.
        *(["    wrapped.__wrapped__ = forward"] if hop.owner == ROOT else []),
        "    return wrapped",
        f'vlm = {set_up.model}.get_submodule("{branch.model.tree.modules[hop.owner].path}")',
        "vlm.forward = with_dummy_image(vlm, vlm.forward)",
    ]
    return [edits.insert_before(case.code, set_up.scope, set_up.statement, lines)]


def image_and_video(case: Case, branch: Branch) -> list[Edit]:
    """Qwen2-VL and its like run one tower for the images and again for the videos. This has every rank do both."""
    scope = branch.hop.scope
    if not _is_a_vlm(branch) or not {*_GRIDS, *_GRIDS.values()} <= set(scope.parameters):
        return []
    shapes = _lacking_shapes(branch)
    width = next((shapes[pixels][-1] for pixels, grid in _GRIDS.items() if {pixels, grid} <= shapes.keys()), None)
    if width is None:
        return []
    lines = [
        "if inputs_embeds is None:",
        "    inputs_embeds = text = self.get_input_embeddings()(input_ids)",
        f"    for _ in range({' + '.join(f'({pixels} is None)' for pixels in _GRIDS)}):",
        *(f"        {line}" for line in (*_smallest_grid(width), _JOIN.replace("= text", "= inputs_embeds"))),
    ]
    return _at_the_top(case, scope, lines)


def _is_a_vlm(branch: Branch) -> bool:
    hop = branch.hop
    takes_text = hop.owner is not None and {"input_ids", "inputs_embeds"} <= set(hop.scope.parameters)
    encodes = getattr(hop.call.func, "attr", "") in ("get_image_features", "get_video_features")
    # Deepstack features join the text inside the language model, where these lines cannot add them.
    is_deep = any("deepstack" in module.path for module in branch.model.tree.modules)
    return takes_text and encodes and frameworks.is_installed(hop.scope.file) and not is_deep


def _one_image(body: list[str]) -> list[str]:
    return [
        "if pixel_values is None and inputs_embeds is None:",
        *(f"    {line}" for line in ("text = self.get_input_embeddings()(input_ids)", *body, _JOIN)),
    ]


def _at_the_top(case: Case, scope: Scope, lines: list[str]) -> list[Edit]:
    """With no script to hold a wrapper, the lines go into `forward` itself."""
    first = scope.node.body[ast.get_docstring(scope.node) is not None]
    return [edits.insert_before(case.code, scope, first, [line.replace("vlm.", "self.") for line in lines])]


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
    return _smallest_grid(shapes["pixel_values"][-1]) if shapes.keys() == {"pixel_values", "image_grid_thw"} else []


def _smallest_grid(width: int) -> list[str]:
    """That Qwen2-VL and its like can merge."""
    return [
        "side = vlm.config.vision_config.spatial_merge_size",
        f"patches = text.new_zeros(side * side, {width})",
        "dummy = vlm.get_image_features(patches, input_ids.new_tensor([[1, side, side]]))",
    ]
