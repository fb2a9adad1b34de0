"""The package as a whole."""

import subprocess
import sys
import tomllib

import fedrobust as fr
from tests.support.files import ROOT


def test_importing_the_package_loads_neither_torch_nor_ray():
    code = "import sys, fedrobust.cli, fedrobust; fedrobust.FedAvg; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "flwr"} & set(loaded)


def test_the_version_is_the_same_in_both_places():
    assert (
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == fr.__version__
    )


def test_code_that_uses_the_package_can_be_sent_to_a_worker():
    from ray import cloudpickle

    assert cloudpickle.loads(cloudpickle.dumps(lambda: fr.report))() is fr.report
