"""The Helm chart, rendered by helm and checked against Kubernetes' own schemas."""

import json
import shutil
import subprocess
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml

import outlast
from benchmarks.launch import launch
from tests.support import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("helm"), reason="needs helm on PATH")]

CHART = Path(__file__).parents[2] / "deploy/helm"
EVERYTHING = {
    "args": ["--max-model-len", 512],
    "models": ["a/b", {"model": "c/d", "kv-cache-memory-bytes": 2_000_000_000, "chat-template": "{{ 'é' }}\n"}],
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "apiKey": {"secret": "keys"},
    "gpu": {"enabled": True, "runtimeClassName": "nvidia"},
    "cache": {"persistent": True, "accessMode": "ReadWriteMany"},
    "autoscaling": {"enabled": True, "waitingRequests": 4},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
}


def helm(*words, values):
    return subprocess.run(
        ["helm", *words, CHART, "--values=-"], input=json.dumps(values), text=True, capture_output=True
    )


def rendered(**values):
    done = helm("template", "demo", values=values)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}


def pod_of(objects):
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


@pytest.mark.parametrize(
    "values",
    [{}, EVERYTHING, {"autoscaling": {"enabled": True}}, {"cache": {"persistent": True}}, {"state": {"enabled": True}}],
)
def test_it_lints_and_fits_the_schemas(values):
    assert (linted := helm("lint", "--strict", values=values)).returncode == 0, linted.stdout
    objects = rendered(**values)
    labels = objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert objects["Service"]["spec"]["selector"].items() <= labels.items()
    assert labels["app.kubernetes.io/version"] == outlast.__version__
    for kind in objects.keys() - {"ServiceMonitor"}:
        kubernetes_validate.validate(objects[kind], kubernetes_validate.utils.latest_version(), strict=True)


def test_every_option_arrives():
    objects = rendered(**EVERYTHING)
    pod, container = pod_of(objects)
    assert (container["image"], container["resources"]["limits"]["nvidia.com/gpu"]) == ("outlast:cuda", 1)
    assert container["args"][-3:] == ["--device=cuda", "--max-model-len", "512"]
    key = {"name": "VLLM_API_KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "api-key"}}}
    assert container["env"] == [key, *EVERYTHING["env"]]
    claim = objects["PersistentVolumeClaim"]["metadata"]["name"]
    assert {"name": "cache", "persistentVolumeClaim": {"claimName": claim}} in pod["volumes"]
    assert "replicas" not in objects["Deployment"]["spec"]
    assert objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == "demo-outlast"
    monitor = objects["ServiceMonitor"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= objects["Service"]["metadata"]["labels"].items()
    assert monitor["metadata"]["labels"]["release"] == "prometheus"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"replicas": 2, "cache": {"persistent": True}}, "ReadWriteMany"),
        ({"gpu": {"enabled": True}, "autoscaling": {"enabled": True}}, "waitingRequests"),
        ({"args": ["--port", 9000]}, "service.port"),
        ({"args": ["--ssl-certfile=/cache/cert.pem"]}, "plain HTTP"),
        ({"apiKey": {"secret": ""}}, "apiKey.secret is empty"),
        ({"replicas": 2, "state": {"existingClaim": "mine"}}, "share a state folder"),
        ({"gpu": {"enabled": True, "count": 2}, "args": ["-tp", 4]}, "gpu.count"),
        ({"model": ""}, "Set model"),
    ],
)
def test_values_that_cannot_work_are_refused(values, cause):
    assert cause in helm("template", "demo", values=values).stderr


def test_the_state_folder_is_on_a_claim_that_one_pod_has_at_a_time():
    objects = rendered(state={"enabled": True})
    pod, container = pod_of(objects)
    mount, claim = container["volumeMounts"][-1], objects["PersistentVolumeClaim"]["metadata"]["name"]
    assert f"--state-dir={mount['mountPath']}" in container["args"]
    assert {"name": mount["name"], "persistentVolumeClaim": {"claimName": claim}} in pod["volumes"]
    assert objects["Deployment"]["spec"]["strategy"] == {"type": "Recreate"}
    assert "PersistentVolumeClaim" not in rendered(state={"enabled": True, "existingClaim": "mine"})


def test_its_arguments_start_a_server_that_only_readiness_gives_up_on(tiny, faults, monkeypatch):
    _, container = pod_of(rendered(model=tiny))
    monkeypatch.setenv("VLLM_API_KEY", "key")
    with launch(*container["args"]) as server:

        def probes():
            paths = (container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness"))
            return [httpx.get(server.url + path).status_code for path in paths]

        assert probes() == [200, 200, 200]
        faults.add("no memory", at="start", times=1000)
        server.worker().kill()
        wait_until(lambda: probes() == [200, 200, 503])
    assert container["startupProbe"]["failureThreshold"] * container["startupProbe"]["periodSeconds"] > 365 * 86400


def test_the_pod_reads_its_models_from_a_file_and_restarts_when_they_change():
    objects, other = rendered(**EVERYTHING), rendered(models=["a/b"])
    (pod, container), [(name, text)] = pod_of(objects), objects["ConfigMap"]["data"].items()
    mount, volume = container["volumeMounts"][-1], pod["volumes"][-1]
    assert (mount["name"], volume["configMap"]["name"]) == (volume["name"], objects["ConfigMap"]["metadata"]["name"])
    assert container["args"][0] == f"--config={mount['mountPath']}/{name}"
    assert yaml.safe_load(text) == {"models": EVERYTHING["models"]}
    first, second = (each["Deployment"]["spec"]["template"]["metadata"]["annotations"] for each in (objects, other))
    assert first != second
    assert "args has --config" in helm("template", "demo", values={"models": ["a"], "args": ["--config=b"]}).stderr


def test_several_gpus_split_the_model():
    objects = rendered(gpu={"enabled": True, "count": 4})
    kubernetes_validate.validate(objects["Deployment"], kubernetes_validate.utils.latest_version(), strict=True)
    pod, container = pod_of(objects)
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 4
    assert "--tensor-parallel-size=4" in container["args"]
    assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod["volumes"]
