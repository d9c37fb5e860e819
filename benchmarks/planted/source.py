"""Puts Python source together: nested templates, imports, and the marks on the faulty lines."""

import ast
import re
import textwrap

_MARK = "#!"
_IMPORTS = """\
import json
import multiprocessing
import os
import pdb
import queue
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
import deepspeed
import lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from filelock import FileLock
from filelock import SoftFileLock
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils import cpp_extension
from torch.utils.data import DataLoader
from torch.utils.data import Dataset
""".splitlines()


def nest(template: str, **parts: str) -> str:
    """Replaces each line `<name>` with that part, at the line's indentation. An empty part leaves no line."""

    def indented(found: re.Match[str]) -> str:
        part = parts[found[2]].strip("\n")
        return textwrap.indent(part, found[1]) + "\n" if part else ""

    return re.sub(r"^( *)<(\w+)>\n", indented, textwrap.dedent(template).strip() + "\n", flags=re.M).rstrip()


def _used(source: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}


def with_imports(source: str, library_name: str = "", library: str = "") -> str:
    used = _used(source)
    lines = [line for line in _IMPORTS if line.split()[-1].split(".")[0] in used]
    definitions = [node for node in ast.parse(library).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    if borrowed := sorted(used & {node.name for node in definitions}):
        lines += ["", f"from {library_name} import {', '.join(borrowed)}"]
    return "\n".join([*lines, "", "", source, ""])


def unmarked(source: str) -> tuple[str, list[int]]:
    """The source without its marks, and the numbers of the lines that had one."""
    lines = source.split("\n")
    marked = [number for number, line in enumerate(lines, 1) if line.endswith(_MARK)]
    return "\n".join(line.removesuffix(_MARK).rstrip() for line in lines), marked
