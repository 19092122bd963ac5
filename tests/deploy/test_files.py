"""The deployment files, as far as they can be checked without Docker or a cluster."""

import os
import subprocess

import kubernetes_validate
import pytest
import yaml

from gateway import __version__
from tests.support.gateway import COMMAND
from tests.support.peers import ROOT, installed

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/eragate"
POD_ENVIRONMENT = {
    "ERAGATE_SECRET": "a secret that is long enough",
    "ERAGATE_STORE": "redis://127.0.0.1:1/0",
    "POD_IP": "127.0.0.1",
}


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)


def helm(action, *arguments):
    return run(installed("bin/helm"), action, CHART, *arguments)


def check_config(path, environment=POD_ENVIRONMENT):
    checked = run(*COMMAND, "check", path, env=os.environ | environment)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def check_manifests(text, tmp_path):
    """Against the Kubernetes schemas, and the gateway's config with the environment that its pod gets."""
    manifests = {}
    for manifest in filter(None, yaml.safe_load_all(text)):
        manifests[manifest["kind"]] = manifest
        if manifest["kind"] != "ServiceMonitor":  # a custom resource, which those schemas lack
            kubernetes_validate.validate(manifest, "1.33", strict=True)
    [container] = manifests["Deployment"]["spec"]["template"]["spec"]["containers"]
    environment = {
        each["name"]: each.get("value") or POD_ENVIRONMENT[each["name"]] for each in container["env"]
    }
    (tmp_path / "gateway.yaml").write_text(manifests["ConfigMap"]["data"]["gateway.yaml"])
    check_config(tmp_path / "gateway.yaml", POD_ENVIRONMENT if container.get("envFrom") else environment)
    return manifests


def test_compose():
    check_config(DEPLOY / "compose/gateway.yaml")
    for service in yaml.safe_load((DEPLOY / "compose/compose.yaml").read_text())["services"].values():
        for volume in service.get("volumes", ()):
            assert not volume.startswith(".") or (DEPLOY / "compose" / volume.partition(":")[0]).exists()


def test_sidecar(tmp_path):
    check_manifests((DEPLOY / "sidecar.yaml").read_text(), tmp_path)


def test_the_chart_names_this_release():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.interop
@pytest.mark.parametrize("example", ["single", "fleet"])
def test_chart(example, tmp_path):
    values = "--values", CHART / f"ci/{example}-values.yaml"
    linted, rendered = helm("lint", "--strict", *values), helm("template", *values)
    assert (linted.returncode, rendered.returncode) == (0, 0), linted.stdout + rendered.stderr
    manifests = check_manifests(rendered.stdout, tmp_path)
    peer_rules = manifests["NetworkPolicy"]["spec"]["ingress"][2:]
    assert [port["port"] for rule in peer_rules for port in rule["ports"]] == {
        "single": [],
        "fleet": [9470, 9471],
    }[example]


@pytest.mark.interop
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("replicas=2", "more than one replica needs store.enabled"),
        ("store.enabled=true", "store.url or secret.existing is required"),
        ("config.port=1", "config.port is set by the chart"),
    ],
)
def test_the_chart_refuses_what_cannot_work(change, complaint):
    assert complaint in helm("template", "--values", CHART / "ci/single-values.yaml", "--set", change).stderr
