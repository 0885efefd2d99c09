"""The shipped RayJob against KubeRay's own schema, which `make test-kuberay` fetches."""

import hashlib
import os
from pathlib import Path

import pytest
import yaml

from support.custom_resources import problems_of
from support.paths import ROOT

pytestmark = pytest.mark.kuberay
RAY_JOB = (ROOT / "examples" / "cluster" / "rayjob.yaml").read_text()
SHA256 = "01a5cf3b17c1769fda44af7e82debcd98722f0c27b9ab84d084681c6649121f5"
"""Of ray.io_rayjobs.yaml in KubeRay 1.7.0."""


@pytest.fixture(scope="module")
def definition():
    content = Path(os.environ["FREEWHEEL_RAYJOB_CRD"]).read_bytes()
    assert hashlib.sha256(content).hexdigest() == SHA256, "this is not the definition of KubeRay 1.7.0"
    return yaml.load(content, yaml.CSafeLoader)


def test_the_ray_job_fits_the_schema(definition):
    assert problems_of(yaml.safe_load(RAY_JOB), definition) == []


@pytest.mark.parametrize(
    ("right", "wrong", "problem"),
    [
        ("shutdownAfterJobFinishes", "shutdownAfterJobFinished", "$.spec: unknown field"),
        ("medium: Memory", "medium: Memory, size: 1Gi", "emptyDir: unknown field 'size'"),
        ("{limits:", "{limit:", "resources: unknown field 'limit'"),
        ("{name: freewheel}", "{name: freewheel, label: {}}", "$.metadata: unknown field 'label'"),
        ("{name: freewheel}", "{name: Free_Wheel}", "$.metadata.name"),
        ("replicas: 4", "replicas: four", "is not of type 'integer'"),
        ('num-cpus: "0"', "num-cpus: 0", "is not of type 'string'"),
        ("cpu: 64", "cpu: many", "limits.cpu"),
        ("- groupName: gpus\n        replicas", "- replicas", "'groupName' is a required property"),
        ("name: FREEWHEEL_CACHE", "name: HF_HOME", "duplicate entry"),
        ("ray.io/v1", "ray.io/v2", "$.apiVersion"),
        ("kind: RayJob", "kind: RayCluster", "$.kind"),
    ],
)
def test_a_mistake_is_found(definition, right, wrong, problem):
    assert RAY_JOB.count(right) == 1
    problems = problems_of(yaml.safe_load(RAY_JOB.replace(right, wrong)), definition)
    assert any(problem in found for found in problems), problems
