"""The same job with other numbers on its ranks, or other names in its code."""

import ast
import re
import textwrap
from pathlib import PurePath

from msgspec import Struct, structs

from hangdoc.evidence import fileformat
from hangdoc.evidence.host import HostThread
from hangdoc.evidence.snapshot import SourceFile, Thread
from hangdoc.evidence.values import Value
from hangdoc.evidence.zero3 import Model, Module

OWN = "/job/"
# Not the user's to choose: Python or a framework calls these by name, or the fixtures pass a framework's on as theirs.
_FIXED = re.compile(r"self|_|__\w+__|forward|backward|step|run|training_step|on_\w+|model")


def copy_of(snapshot):
    return fileformat.decode(fileformat.encode(snapshot))


def _threads(snapshot):
    return [(rank, thread) for rank in snapshot.ranks for sample in rank.samples for thread in sample.threads]


def _flattened(variables, path=()):
    for name, value in variables.items():
        yield (*path, name), value
        yield from _flattened(value.items or {}, (*path, name))


def renumbered(snapshot, numbers):
    """Rank n becomes numbers[n]: also where a variable holds it, and where the source compares with one."""
    snapshot = copy_of(snapshot)
    holders, peers = {}, []
    for rank, thread in _threads(snapshot):
        for index, variables in thread.locals.items():
            frame = snapshot.stacks[thread.stack][index]
            for path, value in _flattened(variables):
                value.members = value.members and sorted(numbers[member] for member in value.members)
                if frame.file.startswith(OWN):
                    holders.setdefault((frame.function, path), []).append((rank.rank, value))
                elif path in (("src",), ("dst",)) and value.kind == "int":
                    peers.append(value)
    own = {
        place: held
        for place, held in holders.items()
        if len({number for number, _ in held}) > 1
        and all(value.kind == "int" and value.scalar == n for n, value in held)
    }
    for value in [*peers, *(value for held in own.values() for _, value in held)]:
        value.scalar = numbers[value.scalar]
    compared = "|".join([r"get_rank\(\)", *(rf"\b{path[-1]}" for _, path in own)])
    for source in snapshot.sources.values():
        for line, block in source.blocks.items():
            source.blocks[line] = re.sub(
                rf"({compared}) == (\d)", lambda at: f"{at[1]} == {numbers[int(at[2])]}", block
            )
    for missing in snapshot.missing:
        missing.ranks = sorted(numbers[rank] for rank in missing.ranks)
    for each in (*snapshot.departures, *snapshot.ranks):
        each.rank = numbers[each.rank]
    for rank in snapshot.ranks:
        rank.id = str(rank.rank)
    snapshot.ranks.sort(key=lambda rank: rank.rank)
    return snapshot


def own_names(snapshot):
    """Of the user's files, functions, variables and modules, but for those that a library's call also uses."""
    blocks = (block for source in snapshot.sources.values() for block in source.blocks.values())
    nodes = [node for block in blocks for node in ast.walk(ast.parse(f"if 1:\n{textwrap.indent(block, ' ')}"))]
    parts = {part for model in snapshot.models.values() for module in model.modules for part in module.path.split(".")}
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    variables = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    variables |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    shared = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    shared |= {node.arg for node in nodes if isinstance(node, ast.keyword)}
    found = (variables - shared) | functions | parts | {PurePath(file).stem for file in snapshot.sources}
    return sorted(name for name in found if name.isidentifier() and not _FIXED.fullmatch(name))


def replacer(names):
    pattern = re.compile(rf"\b(?:{'|'.join(names)})\b")
    return lambda text: pattern.sub(lambda found: names[found[0]], text) if names else text


def renamed(snapshot, names):
    new = replacer(names)

    def own_keys(thread, by_frame):
        frames = snapshot.stacks.get(thread.stack, [])
        return {
            index: {new(name) if frames[index].file.startswith(OWN) else name: value for name, value in found.items()}
            for index, found in by_frame.items()
        }

    def changes(part):
        if str(getattr(part, "file", "")).startswith(OWN) and hasattr(part, "line"):
            return {
                name: new(getattr(part, name)) for name in ("function", "file", "short_file") if hasattr(part, name)
            }
        match part:
            case Value():
                texts = {name: new(text) for name in ("path", "scalar") if isinstance(text := getattr(part, name), str)}
                return texts | {"items": part.items and {new(key): value for key, value in part.items.items()}}
            case Module():
                return {"path": new(part.path)}
            case Model():
                methods = part.methods.items()
                return {"methods": {kind: {new(name): at for name, at in own.items()} for kind, own in methods}}
            case SourceFile():
                return {name: {n: new(text) for n, text in getattr(part, name).items()} for name in ("blocks", "lines")}
            case HostThread():
                return {"locals": own_keys(part, part.locals), "lock_names": own_keys(part, part.lock_names)}
            case Thread():
                return {"locals": own_keys(part, part.locals)}
        return {}

    def walk(part):
        if isinstance(part, list):
            return list(map(walk, part))
        if isinstance(part, dict):
            return {key: walk(value) for key, value in part.items()}
        if not isinstance(part, Struct):
            return part
        part = structs.replace(part, **{name: walk(value) for name, value in structs.asdict(part).items()})
        return structs.replace(part, **changes(part))

    result = walk(snapshot)
    result.sources = {new(file): source for file, source in result.sources.items()}
    return result
