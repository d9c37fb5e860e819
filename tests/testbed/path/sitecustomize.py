"""Python runs this at its start if the folder is on PYTHONPATH. The agent of `hangdoc run` hands on to it."""

import pretend_cuda

pretend_cuda.install()
