"""hangdoc tells you why your distributed training job hangs."""

__version__ = "0.1.0"
