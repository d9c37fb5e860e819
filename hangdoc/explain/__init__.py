"""One page for each signature id. `hangdoc explain` and docs/signatures/ both come from pages/ID.md."""

from hangdoc.explain.catalogue import ids

__all__ = ["ids"]
