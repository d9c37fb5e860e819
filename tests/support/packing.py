"""Logs as archives and platforms hold them."""

import io
import json
import tarfile
import zipfile

import msgspec

TIME = "2031-02-03T10:00:00.123456789Z"


def as_tar(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(f"./{name}")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def as_zip(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return data.getvalue()


def what_was_read(snapshot):
    """All but the files' names."""
    for transcript in snapshot.outside.files.logs:
        transcript.name = ""
    return msgspec.to_builtins(snapshot)


def _lines(text):
    return text.removesuffix("\n").split("\n")


def _pieces(line):
    """With whether each is the last."""
    return [(line[start : start + 50], start + 50 >= len(line)) for start in range(0, len(line) or 1, 50)]


def _each(form):
    return lambda text: "".join(form(line) + "\n" for line in _lines(text))


def _docker(line):
    records = ({"log": piece + "\n" * ends, "stream": "stderr", "time": TIME} for piece, ends in _pieces(line))
    return "\n".join(json.dumps(each).replace("<", "\\u003c") for each in records)


def _journal(line):
    message = line if line.isascii() and line.isprintable() else list(line.encode())
    return json.dumps({"__REALTIME_TIMESTAMP": "1927879200123456", "_PID": "7", "MESSAGE": message})


def _gitlab(line):
    pieces = enumerate(_pieces(line))
    return "\n".join(f"{TIME[:26]}Z 01E{'+' if at else ' '}{piece}" for at, (piece, _) in pieces)


def _notebook(text):
    cell = {"source": ["fit(world_size=64)"], "outputs": [{"output_type": "stream", "text": text.splitlines(True)}]}
    return json.dumps({"cells": [cell], "nbformat": 4}, indent=1)


def _gcloud(text):
    entries = [{"textPayload": line, "timestamp": f"{TIME[:20]}{at:06}Z"} for at, line in enumerate(_lines(text))]
    return json.dumps(entries[::-1], indent=2)


PLATFORMS = {
    "docker": _each(_docker),
    "cri": _each(lambda line: "\n".join(f"{TIME} stderr {'PF'[ends]} {piece}" for piece, ends in _pieces(line))),
    "kubectl --timestamps": _each(lambda line: f"{TIME} {line}"),
    "journalctl": _each(lambda line: f"Feb 03 10:00:00 gpu-7 torchrun[812]: {line}"),
    "journalctl -o short-iso": _each(lambda line: f"2031-02-03T10:00:00+0100 gpu-7 fit.sh[812]: {line}"),
    "journalctl -o json": _each(_journal),
    "github": _each(lambda line: f"{TIME[:27]}Z {line}"),
    "gh run view": _each(lambda line: f"train (8 gpus)\tRun ./fit.sh\t{TIME[:27]}Z {line}"),
    "gitlab": lambda text: _each(_gitlab)(f"section_start:1927879200:step_script\r\x1b[0K{text}"),
    "json logger": _each(lambda line: json.dumps({"levelname": "INFO", "message": line})),
    "json logger in cri": _each(lambda line: f"{TIME} stdout F {json.dumps({'msg': line})}"),
    "gcloud": _gcloud,
    "notebook": _notebook,
    "bare cr": lambda text: text.replace("\n", "\r"),
}
