import gzip
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from prebake.cli import main
from prebake.kubeflow.text import literal, to_yaml
from tests.kubeflow.cluster import IMAGES, ancestor_of, by_kind, expand, generate, jobs_of, pod_of, shipped_files
from tests.services.kube import api_server
from tests.support import GPT2, ROOT

EXAMPLES = sorted(ROOT.glob("examples/kubeflow/*.yaml"))
SIMPLE = ["data/", "--tokenizer", GPT2, "--dataset-uri", "hf://a/b", "--script", "/app/train.py"]
AWKWARD = [
    "$(HOME)",
    "$$",
    "a: b\n---\nkind: Pod",
    "`id`; 'x' \"y\"",
    "y",
    "no",
    "1e3",
    "0o7",
    "007",
    "",
    "港\u2028\x85",
]


def test_the_examples_are_current(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "examples/kubeflow/generate.sh", tmp_path], cwd=ROOT, env={"PATH": path}, check=True)
    written = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert written == {path.name: path.read_text() for path in EXAMPLES}, "run examples/kubeflow/generate.sh"


@pytest.mark.parametrize("text", [*map(Path.read_text, EXAMPLES), None], ids=[*(p.stem for p in EXAMPLES), "longest"])
def test_the_rules_that_the_schema_misses(text):
    objects = by_kind(text or generate(*SIMPLE, "--job", "a" * 33, "--parts", "100000", "--nodes", "100000"))
    train_job, jobs = objects["TrainJob"], jobs_of(objects)
    assert list(objects)[-2:] == ["TrainingRuntime", "TrainJob"]  # the webhook wants the runtime to exist
    assert train_job["spec"]["runtimeRef"]["kind"] == "TrainingRuntime"  # the default is the cluster-wide kind
    assert train_job["spec"]["runtimeRef"]["name"] == objects["TrainingRuntime"]["metadata"]["name"]
    assert train_job["spec"]["trainer"]["command"] != ["tune", "run"]  # which the controller would rewrite
    earlier = []
    for name, job in jobs.items():
        (container,) = pod_of(job)["containers"]
        assert job["replicas"] == 1
        assert container["name"] == name
        assert ancestor_of(job) == {"node": "trainer", "prepare": None, "finish": None}.get(name, name)
        assert all(other["name"] in earlier and other["status"] == "Complete" for other in job.get("dependsOn", []))
        assert len(f"{train_job['metadata']['name']}-{name}-0-{job['template']['spec']['completions'] - 1}-abcde") <= 63
        assert {mount["name"] for mount in container["volumeMounts"]} == {v["name"] for v in pod_of(job)["volumes"]}
        assert ("nvidia.com/gpu" in json.dumps(job)) == (name == "node")
        assert not any(variable["name"].startswith("PET_") for variable in container["env"])
        if name.endswith("initializer"):
            assert container["volumeMounts"][0]["name"] == "initializer"
        earlier.append(name)

    def waits_for(name):
        return [other["name"] for other in jobs[name].get("dependsOn", [])]

    assert waits_for("prepare") == [name for name in jobs if name.endswith("initializer")]
    assert waits_for("node") == [name for name in jobs if name in ("prepare", "finish")]
    variables = {v["name"]: v.get("value") for v in pod_of(jobs["prepare"])["containers"][0]["env"]}
    assert int(variables.get("JOB_COMPLETIONS", 1)) == jobs["prepare"]["template"]["spec"]["completions"]
    written = [m["mountPath"] for m in pod_of(jobs["node"])["containers"][0]["volumeMounts"] if not m.get("readOnly")]
    assert set(written) <= {"/workspace/output", "/dev/shm"}


def test_the_claim_outlives_the_job_and_keeps_downloads_apart():
    def folders(*arguments):
        objects = by_kind(generate(*SIMPLE, *arguments))
        pod = pod_of(jobs_of(objects)["prepare"])
        assert "volumeClaimPolicies" not in objects["TrainingRuntime"]["spec"]["template"]["spec"]
        claim = objects["PersistentVolumeClaim"]
        assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        mounts = {mount["mountPath"]: mount.get("subPath") for mount in pod["containers"][0]["volumeMounts"]}
        return claim["spec"]["accessModes"], mounts["/workspace/dataset"], mounts["/workspace/tokens"]

    first, second = folders(), folders("--job", "next", "--dataset-uri", "hf://a/c", "--nodes", "2")
    assert (first[0], second[0]) == (["ReadWriteOnce"], ["ReadWriteMany"])
    assert first[1] != second[1]
    assert first[2] == second[2]
    assert "PersistentVolumeClaim" not in by_kind(generate(*SIMPLE, "--claim", "mine"))


def test_the_prepare_pods_run_as_the_images_user():
    (user,) = re.findall(r"^USER (\d+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    pod = pod_of(jobs_of(by_kind(generate(*SIMPLE)))["prepare"])
    assert pod["containers"][0]["securityContext"]["runAsUser"] == pod["securityContext"]["fsGroup"] == int(user) > 0


def awkward_manifests(folder):
    source = {"name": AWKWARD[2], "paths": ["$(HOME) #1/*.jsonl"], "text": "{{ a }}".join(AWKWARD)}
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"tokenizer": GPT2, "sources": [source]}))
    (folder / "my $(script).py").write_bytes(b"# coding: latin-1\n# \xe9\n")
    arguments = ["--name", "y", "--script", "my $(script).py", f"--args={shlex.join(AWKWARD)}", "--secret", "1e3"]
    return source, generate("recipe.yaml", "--dataset-uri", "s3://b/$(ACCESS_KEY_ID)", *arguments, cwd=folder)


def test_the_users_text_stays_text(tmp_path):
    source, text = awkward_manifests(tmp_path)
    objects = by_kind(text)
    jobs, shipped = jobs_of(objects), shipped_files(objects)
    known = {"HOME": "!", "script": "!", "ACCESS_KEY_ID": "!"}
    node = pod_of(jobs["node"])["containers"][0]
    assert [expand(word, known) for word in node["args"]] == AWKWARD
    assert [expand(word, known) for word in node["command"]] == ["torchrun", "/etc/prebake/trainer/my $(script).py"]
    assert shipped["trainer/my $(script).py"] == (tmp_path / "my $(script).py").read_bytes()
    uri = pod_of(jobs["dataset-initializer"])["containers"][0]["env"][0]["value"]
    assert expand(uri, known) == "s3://b/$(ACCESS_KEY_ID)"
    moved = {**source, "paths": ["/workspace/dataset/$(HOME) #1/*.jsonl"]}
    assert yaml.safe_load(shipped["recipe.yaml"])["sources"] == [moved]


@given(st.text() | st.text("$()A \n:#-'\"\t"))
def test_any_word_survives_yaml_and_the_kubelet(word):
    assert expand(yaml.safe_load(to_yaml([literal(word)]))[0], {"A": "!", "": "!"}) == word


def test_credentials_come_from_the_secret_alone(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    text = generate(*SIMPLE, "--secret", "keys", "--tokens", "s3://bucket/tokens")
    assert "hunter2" not in text
    for job in jobs_of(by_kind(text)).values():
        secrets = [v for v in pod_of(job)["containers"][0]["env"] if re.search("TOKEN|KEY", v["name"])]
        assert {variable["valueFrom"]["secretKeyRef"]["name"] for variable in secrets} == {"keys"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["https://me:hunter2@example.com/d.jsonl"], "into the Secret"),
        (["https://example.com/d.jsonl?signature=hunter2"], "into the Secret"),
        (["s3://key:hunter2/x@bucket/d.jsonl"], "into the Secret"),
        (["--tokenizer", "https://hunter2@example.com/tokenizer.json"], "into the Secret"),
        (["--template-args", '{"a": ["https://me:hunter2@example.com"]}'], "into the Secret"),
        (["--dataset-uri", "s3://key:hunter2@bucket/d"], "into the Secret"),
        (["--args=--log https://me:hunter2@example.com"], "into the Secret"),
        (["--name", "My_Job"], "--name cannot be"),
        (["--name", "job\n"], "--name cannot be"),
        (["--job", "a" * 34], "at most 33"),
        (["--tokens", "../up"], "--tokens cannot be"),
        (["--dataset-uri", "gs://bucket/d"], "hf://OWNER/NAME or s3://"),
        (["--memory", "16GB"], "such as 20Gi"),
        (["/elsewhere/d.jsonl"], "The pods will not have /elsewhere/d.jsonl"),
        (["--tokenizer", "."], "is on this machine"),
        (["--tokenizer", "/workspace/model"], "Pass --model-uri"),
        (["--script", "absent.py"], "There is no file absent.py"),
        (["--script", "large.py"], "a ConfigMap is good for"),
        (["--torchtune", "a", "b"], "Name one trainer"),
        (["--script=", "--torchtune", "a_single_device", "b", "--claim", "c", "--nodes", "2"], "uses one device"),
        (["--args='open"], "no closing quotation"),
    ],
)
def test_mistakes_are_refused(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "large.py").write_text("#" * 300_000)
    assert main(["kubeflow", "--name", "demo", *IMAGES, *SIMPLE, *arguments]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert "hunter2" not in printed.err
    assert not printed.out


@pytest.mark.slow
def test_a_real_api_server_accepts_them(tmp_path, public_data):
    with api_server(tmp_path) as kubectl:
        for path in public_data.glob("kubeflow/*_train*.yaml.gz"):
            assert kubectl("create", "-f", "-", input=gzip.decompress(path.read_bytes()).decode()).returncode == 0
        assert kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=90s").returncode == 0

        def submit(text):
            return kubectl("create", "--dry-run=server", "--validate=strict", "-o", "json", "-f", "-", input=text)

        for text in [*map(Path.read_text, EXAMPLES), awkward_manifests(tmp_path)[1]]:
            result = submit(text)
            assert result.returncode == 0, result.stderr
            # The CRDs check only the shape of a job. As Jobs, they meet all of Kubernetes' own rules.
            jobs = [
                {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": job["template"]["spec"]}
                for name, job in jobs_of(by_kind(text)).items()
            ]
            as_jobs = submit("\n".join(map(json.dumps, jobs)))
            assert as_jobs.returncode == 0, as_jobs.stderr
        *_, train_job = (json.loads(part) for part in re.findall(r"^\{.*?^\}", result.stdout, re.DOTALL | re.MULTILINE))
        assert [expand(word, {}) for word in train_job["spec"]["trainer"]["args"]] == AWKWARD
        assert "dependsUpon" in submit(text.replace("dependsOn", "dependsUpon")).stderr
