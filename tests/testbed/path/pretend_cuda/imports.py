"""Calls back when the job has imported a module."""

import importlib.util
import sys


def after(name, callback):
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder:
    def __init__(self, name, callback):
        self._name, self._callback, self._is_searching = name, callback, False

    def find_spec(self, name, path=None, target=None):
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._callback(module))
        return spec
