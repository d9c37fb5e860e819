"""What may be kept of an error's message: the usual words of such messages, the source's names, and small numbers."""

from __future__ import annotations

import re
from collections.abc import Container

from hangdoc.evidence.redaction import is_secret_name
from hangdoc.evidence.values import MASK

_MAX_WORDS = 30
_WORDS = """
a about access address after all allocate allocated allowed already an and any are argument arguments array assert
assertion at attribute available backward bad batch be because been before between bound bounds broken buffer but by
byte bytes call callable called can can't cannot capacity channel channels check checkpoint class closed code column
communicator connect connection contains convert corrupt corrupted could cpu cuda data dataset decode defined denied
detected device device-side devices dict did different dim dimension dimensions directory disk divide division do does
doesn't download dtype during ecc element elements empty encountered end epoch errno error exceeded exceeds exception
exist exists exited expected failed failure few file find finite float for format forward found free from function gib
gloo got gpu grad gradient gradients graph group has have host identify illegal image implemented in incompatible index
indices inf input inputs instead int integer interrupted into invalid is it item iterable key killed label labels large
layer least left length less limit line list literal load loading long loss many mat1 mat2 match maximum memory method
mib mismatch missing mode model module modulo more multiplied must name named nan nccl negative no non-finite
non-singleton none nonetype not number nvlink object of on one only open operand operation or out output overflow
parameter parameters path peer permission pid pipe positional process quota range rank ranks read reading received
record refused remote required requires reset row same sample samples sequence shape shapes shard should signal size
sizes small socket space state step str stream string subscriptable such supported target tensor tensors than that the
this time timed timeout to too total tried triggered truncated tuple two type types unable uncorrectable unexpected
unexpectedly unknown unpack unsupported valid value values variable waiting was weight weights were when while with
without worker write wrong zero
"""
_USUAL = frozenset(_WORDS.split())
_SMALL_NUMBER = re.compile(r"-?\d{1,5}(\.\d{1,4})?(x\d{1,5})*")
_PARTS = re.compile(r"""([(\['"`]*)(.*?)([)\]'"`.,:;!?]*)""")


def redacted(text: str, names: Container[str]) -> str:
    """The first line. Nothing is kept after a word that announces a secret."""
    kept: list[str] = []
    words = text.strip().partition("\n")[0][:1000].split()
    for position, word in enumerate(words):
        parts = _PARTS.fullmatch(word)
        core = parts[2] if parts else word
        announces = any(map(is_secret_name, re.findall(r"\w+", word)))
        allowed = core.lower() in _USUAL or core in names or _SMALL_NUMBER.fullmatch(core)
        kept.append(word if allowed and position < _MAX_WORDS else MASK)
        if announces or position == _MAX_WORDS:
            kept += [MASK] * (position + 1 < len(words))
            break
    return " ".join(
        word for position, word in enumerate(kept) if word != MASK or kept[position - 1 : position] != [MASK]
    )
