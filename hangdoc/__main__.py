"""The `hangdoc` command."""

import gc
import os
import sys


def main() -> None:
    if sys.argv[1:] == ["collect"]:
        _collect()
    if sys.argv[1:2] == ["deputy"] and len(sys.argv) == 3 and sys.argv[2].isdecimal():
        from hangdoc.supervise import deputy

        deputy.serve(int(sys.argv[2]))
        os._exit(0)
    from hangdoc import cli

    cli.main()


def _collect() -> None:
    """`dump` and `watch` start this on each host. The parser, garbage collection and a tidy exit would double
    what it costs to start."""
    gc.disable()
    from hangdoc.supervise.cluster.remote_collector import serve

    gc.freeze()
    gc.enable()
    serve()
    os._exit(0)


if __name__ == "__main__":
    main()
