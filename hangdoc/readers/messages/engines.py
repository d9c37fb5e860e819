"""What inference engines print of their work and their waits."""

from __future__ import annotations

from hangdoc.readers.messages.rows import NUMBER, RANK, Row, table

_NO_MESSAGE = "vLLM's processes waited for each other's messages"

TABLES = (
    table(
        "vLLM shm_broadcast.py",
        "vLLM's messages",
        Row("engine-wait", rf"no available (?:shared memory broadcast)? block found in {NUMBER} second", _NO_MESSAGE),
    ),
    table(
        "vLLM multiproc_executor.py, async_llm_engine.py, core_client.py, loggers.py",
        "vLLM's messages",
        Row("engine-timeout", r"rpc call to \w{1,60}? timed out", "vLLM gave up waiting for its workers"),
        Row("engine-timeout", r"engine iteration timed out", "vLLM gave up on a step of its engine"),
        Row(
            "engine-timeout",
            r"timed out waiting for engine(?:s to send|core processes)",
            "vLLM gave up waiting for its engine to start",
        ),
        Row("killed", rf"worker proc (?:vllmworker-{RANK}|[\w-]{{1,60}}?) died unexpectedly", "a vLLM worker died"),
        Row("requests", rf"running: {NUMBER} reqs"),
        Row(None, r"enginecore encountered an issue"),
    ),
    table(
        "SGLang scheduler.py, utils/watchdog.py, http_server.py, engine.py, model_runner.py",
        "SGLang's messages",
        Row(
            "engine-timeout", r"watchdog timeout \(self\.watchdog_timeout=", "SGLang's watchdog saw no step end in time"
        ),
        Row(
            "engine-wait",
            rf"couldn't get a response from detokenizer for last {NUMBER} seconds",
            "SGLang's health check got no answer",
        ),
        Row("requests", rf"decode batch (?:\[\d{{1,12}}\])? [.,] \#running-req: {NUMBER},"),
        # Those that it starts are not yet among the running.
        Row("requests", rf"\#new-seq: {NUMBER}, .{{0,300}}? \#running-req: {NUMBER},"),
        Row(
            "gave-up",
            r"could finish the model loading, but there are other",
            "SGLang gave up waiting for ranks to load",
        ),
        Row("failed", r"received sigquit from a child process"),
    ),
    table(
        "TensorRT-LLM pyexecutor/hang_detector.py, py_executor.py",
        "TensorRT-LLM's messages",
        Row(
            "engine-timeout",
            r"hang detected (?:after [\d.]{1,12} seconds\.|on rank \d{1,5} in pyexecutor)",
            "TensorRT-LLM's hang detector saw no step end in time",
        ),
    ),
)
