"""Python runs this at its start if the folder is on PYTHONPATH. Old Pythons find it too, so its syntax is plain."""

import os
import sys

_OURS = frozenset(["sitecustomize.py", "hangdoc_agent", "__pycache__"])


def _load_agent(folder):
    from importlib.machinery import ModuleSpec, SourceFileLoader

    written_out = os.path.join(folder, "hangdoc_agent")
    package = written_out if os.path.isdir(written_out) else os.path.dirname(folder)
    loader = SourceFileLoader("_hangdoc_agent", os.path.join(package, "__init__.py"))
    if loader.name not in sys.modules:  # from another folder, perhaps of another version
        agent = sys.modules[loader.name] = type(sys)(loader.name)
        agent.__spec__ = ModuleSpec(loader.name, loader, origin=loader.path, is_package=True)
        agent.__package__, agent.__path__ = loader.name, [package]
        loader.exec_module(agent)
    sys.modules[loader.name]._start(is_chosen=package == written_out)


def _give_back_the_empty_entry(folder, position):
    """`run` adds a slash where PYTHONPATH was unset. `$PYTHONPATH:/x` would then have been `:/x`, with this folder."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if len(entries) > 1 and folder + "/" in entries:
        here = os.getcwd()
        if here not in sys.path[:position]:
            sys.path[position:] = [here] + [entry for entry in sys.path[position:] if entry != here]


def _run_the_next(entries):
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec("sitecustomize", entries)
    if spec:
        from importlib.util import module_from_spec

        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)


def _boot():
    folder = os.path.dirname(__file__)
    # `hangdoc agent` may have written into a folder that has the job's own modules, even into site-packages.
    is_shared, later, position = True, [], 0
    try:
        position = [os.path.normpath(entry) for entry in sys.path].index(folder)
        later = sys.path[position + 1 :]
        is_shared = not _OURS.issuperset(name for name in os.listdir(folder) if not name.startswith("."))
        if not is_shared:
            sys.path[:] = [entry for entry in sys.path if os.path.normpath(entry) != folder]
    except (OSError, ValueError):
        pass
    try:
        _load_agent(folder)
    except Exception:
        pass
    try:
        _give_back_the_empty_entry(folder, position)
    except OSError:  # the current folder is gone
        pass
    # The one that this hides runs as it would have, errors included.
    if is_shared:
        _run_the_next(later)
        return
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if getattr(error, "name", None) != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = ours


_boot()
