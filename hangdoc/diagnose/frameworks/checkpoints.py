"""torch.distributed.checkpoint, as the user's code calls it."""

import ast
import re

_CALL = re.compile(r"(.*\.)?(dcp|DCP|dist_cp|distributed\.checkpoint)\.(async_)?(save|load)(_state_dict)?")
_ITS_KEYWORDS = {"checkpoint_id", "storage_writer", "storage_reader"}


def saves_or_loads_shards(call: ast.Call, whole_name: str) -> bool:
    """The ranks plan it together, whatever the model is, unless the call says that it is made alone."""
    given = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    is_alone = given.get("no_dist", "False") != "False" or given.get("use_collectives", "True") != "True"
    by_its_keywords = whole_name.endswith(("save", "load")) and not _ITS_KEYWORDS.isdisjoint(given)
    return not is_alone and (by_its_keywords or bool(_CALL.fullmatch(whole_name)))
