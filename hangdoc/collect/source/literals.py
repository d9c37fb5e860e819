"""Which literals of the job's source steer it, and are known to be no secret."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Container, Iterator

from hangdoc.evidence.redaction import is_secret_name

_PLAIN_WORD = re.compile(r"(?:[a-z][a-z_-]{0,23}|[A-Z][A-Z_]{0,23})\d?|")
_ANYWHERE = frozenset({"cpu", "cuda", "gloo", "nccl", "pt", "mean", "sum", "none", "__main__", "out of memory"})
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_AXES = re.compile(r"[a-zA-Z1 (),.]{1,40}->[a-zA-Z1 (),.]{1,40}")  # as einops and einsum take them
_SHORTEST_PIN = 1000
# A number beside one of these is a token's id or a dictionary's key.
_NUMBERED = re.compile(r"(?:^|_)(?:token|key)s?$", re.IGNORECASE)

# Names of what holds one of a few choices.
_CHOOSERS = """
accelerator act action activation algo algorithm arch architecture attn axis backend branch case category class dataset
device direction domain dtype engine event family feature flag flavor format framework granularity impl implementation
interval kind label lang language launcher layout level loss method metric modality mode model module name objective op
operation optimizer option order padding phase policy pooling precision reduction role route sampler schedule scheduler
scheme setting side source split stage state status strategy style subset task type unit variant version way
"""
# Names of what is asked for its keys.
_HOLDERS = "batch cfg config data dict environ example input item kwargs output record result row sample"
# Objects whose attributes are the job's options, and the options that are about getting in.
_OPTIONS = re.compile(r"(?i)(?:^|_)(?:self|args|arguments|opts?|options|cfg|conf|config|hparams|flags|settings)$")
_ACCESS = frozenset({"access", "account", "admin", "answer", "code", "login", "phrase", "user", "word"})
_COMPARED = re.compile(r"""\b(\w+) *[=!]= *["']([\w-]+)["']""")
# What training code compares with, whatever the variable is called.
_CHOICES = """
adam adamw adapter all attention audio auto backward best bf bias box caption chat checkpoint child classification
constant cosine cpu cuda ddp debug decode decoder deepspeed default dense disk done dp dpo eager embed embedding empty
encode encoder end ep epoch error eval evaluate expert failed false fast finetune first fit flash fork forward fp frame
frozen fsdp full generate gpu grid grpo head id image infer inference input last layer left linear linux load local long
lora main mask max min mixed moe mps multi n no none norm npu off ok on only pixel pp ppo predict prefill pretrain
random rank regression resume reward right rl save sdpa sft short single size skip slow sparse spawn speech start step
stop student success teacher test text thw tp tpu train training true val valid validate validation value video
vision visual warmup weight world xla xpu y yes zero
"""
_CHOOSING = frozenset(_CHOOSERS.split())
_HOLDING = frozenset(_HOLDERS.split())
_KNOWN = _CHOOSING | _HOLDING | frozenset(_CHOICES.split())


def switches(source: str) -> set[str]:
    """The names that a file compares with several words in turn."""
    counts = Counter(name for name, _ in set(_COMPARED.findall(source)))
    return {name for name, count in counts.items() if count > 1}


def to_hide(statement: ast.stmt, switches: Container[str]) -> list[ast.expr]:
    """Every string but the harmless ones, and a number that serves as a password."""
    nodes = list(ast.walk(statement))
    keys = [key for node in nodes for key in _keys(node) if _plain_word(key) is not None]
    # These are shown in any case, so a literal that repeats them gives nothing away.
    shown = _words(*filter(None, map(_identifier, nodes)), *filter(None, map(_plain_word, keys)))
    compared = [each for node in nodes if isinstance(node, ast.Compare) for each in _choices(node, shown, switches)]
    steering = set(map(id, keys + compared + [each for node in nodes for each in _axes(node)]))
    hidden = [number for node in nodes for number in _secret_numbers(node)]
    waiting: list[ast.AST] = [statement]
    while waiting:
        node = waiting.pop()
        if type(node).__name__ in ("JoinedStr", "TemplateStr") and isinstance(node, ast.expr):
            inside = set(map(id, ast.walk(node)))
            hidden = [*(each for each in hidden if id(each) not in inside), node]
        elif isinstance(node, ast.Constant) and isinstance(node.value, (str, bytes)):
            if node.value not in _ANYWHERE and id(node) not in steering:
                hidden.append(node)
        else:
            waiting.extend(ast.iter_child_nodes(node))
    return hidden


def _axes(node: ast.AST) -> list[ast.expr]:
    if not isinstance(node, ast.Call) or _identifier(node.func) not in ("rearrange", "repeat", "reduce", "einsum"):
        return []
    return [each for each in node.args if isinstance(each, ast.Constant) and _AXES.fullmatch(str(each.value))]


def _keys(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Subscript):
        return [node.slice]
    if isinstance(node, ast.Dict):
        return [key for key in node.keys if key]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in ("get", "pop"):
        return node.args[:1]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in ("getattr", "hasattr"):
        return node.args[1:2]
    return []


def _choices(comparison: ast.Compare, shown: set[str], switches: Container[str]) -> list[ast.expr]:
    """A password can be in a variable of any name. So the name, or else the word, has to be known as harmless."""
    operands = _operands(comparison)
    literals = {each: word for each in operands if (word := _plain_word(each)) is not None}
    others = [each for each in operands if each not in literals]
    if any(is_secret_name(name) for each in others for name in _names(each)):
        return []
    is_key = isinstance(comparison.ops[0], ast.In | ast.NotIn) and comparison.left in literals
    if any(_chooses(each, switches) or (is_key and _last_word(_subject(each)) & _HOLDING) for each in others):
        return list(literals)
    return [each for each, word in literals.items() if _words(word) - shown <= _KNOWN]


def _chooses(node: ast.expr, switches: Container[str]) -> bool:
    name = _subject(node)
    if _last_word(name) & _CHOOSING:
        return True
    is_an_option = isinstance(node, ast.Attribute) and len(name) > 2 and _OPTIONS.search(_subject(node.value))
    return bool(is_an_option or name in switches) and not _words(name) & _ACCESS


def _secret_numbers(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Compare):
        operands = _operands(node)
    elif isinstance(node, ast.Assign):
        operands = [*node.targets, node.value]
    else:
        return []
    if not any(is_secret_name(name) and not _NUMBERED.search(name) for name in map(_subject, operands)):
        return []
    numbers = (each for each in operands if isinstance(each, ast.Constant))
    return [each for each in numbers if isinstance(each.value, int) and each.value >= _SHORTEST_PIN]


def _operands(comparison: ast.Compare) -> list[ast.expr]:
    return [item for each in (comparison.left, *comparison.comparators) for item in getattr(each, "elts", [each])]


def _subject(node: ast.expr) -> str:
    """The name nearest to the value: `mode` in `args.mode.lower()`, `config["mode"]` and `getenv("MODE")`."""
    if isinstance(node, ast.Call | ast.Subscript):
        inner = node.func if isinstance(node, ast.Call) else node.value
        for key in (node.args if isinstance(node, ast.Call) else [node.slice])[:2]:
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                return key.value
        if isinstance(inner, ast.Attribute) and inner.attr in ("lower", "upper", "strip", "keys"):
            return _subject(inner.value)
        return _subject(inner)
    return _identifier(node) or ""


def _names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(name := _identifier(node) or getattr(node, "value", None), str):
            yield name


def _identifier(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _plain_word(node: ast.AST) -> str | None:
    is_string = isinstance(node, ast.Constant) and isinstance(node.value, str)
    found = _PLAIN_WORD.fullmatch(getattr(node, "value", "")) if is_string else None
    return found[0] if found else None


def _last_word(name: str) -> set[str]:
    return _words(*_WORD.findall(name)[-1:])


def _words(*names: str) -> set[str]:
    """In the singular, where that is a known word."""
    words = map(str.lower, _WORD.findall(" ".join(names)))
    return {word[:-1] if word.endswith("s") and word[:-1] in _KNOWN else word for word in words}
