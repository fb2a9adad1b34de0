"""The launch files against Ray's, KubeRay's and Kubernetes's schemas. Nothing is launched."""

import json
import shlex
import tomllib
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support.files import ROOT, local_copy

JOB, CLAIM, POLICY = yaml.safe_load_all((ROOT / "simulations/cluster/rayjob.yaml").read_text())
CLUSTER = JOB["spec"]["rayClusterSpec"]
PODS = [it["template"] for it in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"])]


def test_the_ray_up_file_passes_rays_schema_and_opens_and_grants_nothing():
    config = yaml.safe_load((ROOT / "simulations/cluster/aws.yaml").read_text())
    validate_config(prepared := prepare_config(config))
    assert "0.0.0.0" not in json.dumps(prepared)
    nodes = {name: it["node_config"] for name, it in prepared["available_node_types"].items()}
    assert all(it["SecurityGroupIds"] for it in nodes.values())
    assert [name for name, it in nodes.items() if "IamInstanceProfile" in it] == ["head"]
    with pytest.raises(Exception, match="max_wrkers"):
        validate_config(prepare_config(config | {"max_wrkers": 1}))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert any(it.startswith("boto3") for it in project["optional-dependencies"]["aws"])


def forbid_unknown_fields(schema):
    """Kubernetes drops them in silence, so a plain check would pass any misspelling."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    for part in (*schema.get("properties", {}).values(), schema.get("items")):
        if part:
            forbid_unknown_fields(part)


def test_the_rayjob_passes_kuberays_schema():
    # From ray-operator/config/crd/bases in KubeRay's repository.
    definition = yaml.load(local_copy("ray.io_rayjobs.yaml").read_text(), yaml.CSafeLoader)["spec"]
    versions = {f"{definition['group']}/{it['name']}": it for it in definition["versions"]}
    schema = versions[JOB["apiVersion"]]["schema"]["openAPIV3Schema"]
    forbid_unknown_fields(schema)
    validator = jsonschema.Draft4Validator(schema)
    validator.validate(JOB)
    assert JOB["kind"] == definition["names"]["kind"]
    for mistake in ({"authOption": {"mode": "token"}}, {"authOptions": {"mode": "tokens"}}):
        spec = JOB["spec"] | {"rayClusterSpec": CLUSTER | mistake}
        assert not validator.is_valid(JOB | {"spec": spec})


def test_the_rayjobs_kubernetes_parts_are_valid_and_open_nothing():
    for resource in (*({"apiVersion": "v1", "kind": "Pod", **it} for it in PODS), CLAIM, POLICY):
        kubernetes_validate.validate(resource, "1.32", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(CLAIM | {"spek": {}}, "1.32", strict=True)
    assert CLUSTER["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert CLUSTER["authOptions"]["mode"] == "token"
    for pod in PODS:
        assert pod["metadata"]["labels"] == POLICY["spec"]["podSelector"]["matchLabels"]
        assert {"name": "RAY_USAGE_STATS_ENABLED", "value": "0"} in pod["spec"]["containers"][0][
            "env"
        ]


def test_the_rayjob_names_its_data_and_keeps_its_results_downloads_and_logs():
    words = shlex.split(JOB["spec"]["entrypoint"])
    assert words[words.index("--data") + 1] == "femnist"
    (head,), (volume,) = PODS[0]["spec"]["containers"], PODS[0]["spec"]["volumes"]
    assert volume["persistentVolumeClaim"]["claimName"] == CLAIM["metadata"]["name"]
    mounts = {it["name"]: it["mountPath"] for it in head["volumeMounts"]}
    variables = {it["name"]: it["value"] for it in head["env"]}
    for path in (words[words.index("--out") + 1], variables["FEDROBUST_CACHE"]):
        assert Path(path).is_relative_to(mounts[volume["name"]])
    assert JOB["spec"]["ttlSecondsAfterFinished"] >= 600
