import pytest

from hangdoc.evidence import paths


@pytest.mark.parametrize(
    ("file", "installed", "standard"),
    [
        ("/opt/env/lib/python3.11/site-packages/torch/nn/parallel.py", "torch/nn/parallel.py", ""),
        ("/usr/lib/python3/dist-packages/yaml/parser.py", "yaml/parser.py", ""),
        ("site-packages/six.py", "six.py", ""),
        ("/env/site-packages/ray/env/site-packages/trl/trainer.py", "trl/trainer.py", ""),
        ("/usr/lib64/python3.13t/asyncio/events.py", "", "asyncio/events.py"),
        ("/srv/ml-packages/vision/train.py", "", ""),
        ("/srv/lib/python_tools/train.py", "", ""),
    ],
)
def test_whose_a_file_is(file, installed, standard):
    assert (paths.in_packages(file), paths.in_standard_library(file)) == (installed, standard)
    assert paths.is_installed(file) == bool(installed)
    assert paths.short_file(file) == (installed or file.split("/")[-1])
