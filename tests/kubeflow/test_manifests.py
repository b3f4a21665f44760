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

from prebake.kubeflow.job import literal, to_yaml
from tests.kubeflow import cluster
from tests.kubeflow.cluster import (
    IMAGES,
    ancestor_of,
    by_kind,
    expand,
    jobs_of,
    mounts_of,
    pod_of,
    shipped_files,
    variables_of,
)
from tests.support import GPT2, ROOT, run_here, status_of

EXAMPLES = sorted(ROOT.glob("examples/kubeflow/*.yaml"))
RUNTIME = ROOT / "examples/kubeflow/runtime.yaml"
JOBS = [path for path in EXAMPLES if path != RUNTIME]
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


def generate(*arguments, **options):
    return cluster.generate(*arguments, start=run_here, **options)


def test_the_examples_are_current(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "PYTHONPATH": str(ROOT / "src")}
    subprocess.run(["sh", "examples/kubeflow/generate.sh", tmp_path], cwd=ROOT, env=variables, check=True)
    written = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert written == {path.name: path.read_text() for path in EXAMPLES}, "run examples/kubeflow/generate.sh"


@pytest.mark.parametrize("text", [*map(Path.read_text, JOBS), None], ids=[*(p.stem for p in JOBS), "longest"])
def test_the_rules_that_the_schema_misses(text):
    text = text or generate(*SIMPLE, "--job", "a" * 33, "--parts", "100000", "--nodes", "100000")
    objects = by_kind(f"{RUNTIME.read_text()}---\n{text}")
    train_job, jobs = objects["TrainJob"], jobs_of(objects)
    assert list(objects)[-1] == "TrainJob"  # the webhook wants the runtime to exist
    assert train_job["spec"]["trainer"]["command"] != ["tune", "run"]  # which the controller would rewrite
    earlier = []
    for name, job in jobs.items():
        (container,) = pod_of(job)["containers"]
        assert job["replicas"] == 1
        assert container["name"] == name
        assert ancestor_of(job) == {"node": "trainer", "prepare": None, "finish": None}.get(name, name)
        waits = [{"name": other, "status": "Complete"} for other in earlier[-1:]]
        if name == "node" and train_job["metadata"]["name"] == "web-follow":
            waits = [{"name": "prepare", "status": "Ready"}]
        assert job.get("dependsOn", []) == waits
        assert len(f"{train_job['metadata']['name']}-{name}-0-{job['template']['spec']['completions'] - 1}-abcde") <= 63
        assert {mount["name"] for mount in container["volumeMounts"]} == {v["name"] for v in pod_of(job)["volumes"]}
        assert ("nvidia.com/gpu" in json.dumps(job)) == (name == "node")
        assert not any(variable["name"].startswith("PET_") for variable in container["env"])
        if name.endswith("initializer"):
            assert container["volumeMounts"][0]["name"] == "initializer"
        earlier.append(name)
    assert earlier == [
        n for n in ("dataset-initializer", "model-initializer", "prepare", "finish", "node") if n in jobs
    ]
    variables = variables_of(jobs["prepare"])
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


def printed(capsys, *arguments):
    """The objects by kind, and the warnings."""
    assert status_of("kubeflow", "--name", "demo", *arguments) == 0
    out, err = capsys.readouterr()
    return by_kind(out), err


@pytest.mark.parametrize("version", ["2.0", "v2.1.0", "2.2", "2.3"])
@pytest.mark.parametrize(
    "places",
    [
        [*SIMPLE, "--model-uri", "s3://b/model", "--region", "eu-west-1"],
        ["data/", "--tokenizer", GPT2, "--claim", "mine", "--script", "/app/train.py"],
        ["s3://b/raw", "--tokenizer", GPT2, "--tokens", "s3://b/tokens", "--script", "/app/train.py"],
    ],
    ids=["downloads", "claim", "buckets"],
)
def test_a_shared_runtime_gives_the_pods_that_a_jobs_own_would(capsys, version, places):
    job = [*places, "--secret", "keys", "--service-account", "robot", "--nodes", "2"]
    own = jobs_of(printed(capsys, *job, *IMAGES, "--parts", "3")[0])
    runtime, _ = printed(capsys, "--runtime-only", *IMAGES[:3], "other", "--parts", "3")
    objects, _ = printed(capsys, *job, *IMAGES[2:], "--runtime", "demo", "--kubeflow-version", version)
    field = {"2.0": "podSpecOverrides", "v2.1.0": "podTemplateOverrides"}.get(version, "runtimePatches")
    assert set(objects["TrainJob"]["spec"]) == {"runtimeRef", "initializer", "trainer", field}
    assert set(objects) <= {"ConfigMap", "PersistentVolumeClaim", "TrainJob"}

    def essentials(job):
        (container,) = pod_of(job)["containers"]
        variables = {name: value for name, value in variables_of(job).items() if not name.endswith("_FOLDER")}
        mounts = {path: mount for path, mount in mounts_of(job).items() if mount[1] != "unused"}
        rest = {key: value for key, value in container.items() if key not in ("env", "volumeMounts")}
        return variables, mounts, rest, pod_of(job)["serviceAccountName"], job["template"]["spec"]["completions"]

    for name, job in jobs_of(runtime | objects).items():
        if name in own:
            assert essentials(job) == essentials(own[name])
        else:
            assert "STORAGE_URI" not in variables_of(job)
            assert "persistentVolumeClaim" not in json.dumps(job)


def test_a_runtime_can_serve_one_namespace(capsys):
    runtime, _ = printed(capsys, "--runtime-only", *IMAGES, "--namespace", "team")
    assert runtime["TrainingRuntime"]["metadata"]["namespace"] == "team"
    assert "node" in jobs_of(runtime | printed(capsys, *SIMPLE, "--runtime", "trainingruntime/demo")[0])


def test_no_user_is_fixed_and_the_group_can_be_left_to_the_cluster(capsys):
    def ids(*arguments):
        objects, _ = printed(capsys, *IMAGES, *SIMPLE, *arguments)
        return set(re.findall(r'"(runAsUser|runAsGroup|fsGroup)": (\d+)', json.dumps(objects)))

    for name in ("Dockerfile", "Dockerfile.trainer"):  # runAsNonRoot needs a number there
        (user,) = re.findall(r"^USER (\d+)$", (ROOT / name).read_text(), re.MULTILINE)
        assert ids() == {("fsGroup", user)}
    assert ids("--group", "2000") == {("fsGroup", "2000")}
    assert ids("--group", "none") == set()


TUNE = ["--script=", "--model-uri", "hf://a/m", "--torchtune", "full_finetune_distributed"]
TUNE_FILE = [*TUNE, str(ROOT / "examples/torchtune.yaml")]


@pytest.mark.parametrize(
    ("arguments", "warnings"),
    [
        ([], []),
        (["--nodes", "2"], ["stay Pending", "fsGroup"]),
        (["--parts", "2", "--storage-class", "nfs"], ["fsGroup"]),
        (["--read-write-many", "--group", "none"], ["stay Pending"]),
        (["--nodes", "2", "--claim", "mine"], []),
        (["--model-uri", "s3://b/m"], ["The s3:// initializer asks for the region"]),
        (["--model-uri", "s3://b/m", "--secret", "keys"], ["Unless the Secret keys has REGION"]),
        (["--model-uri", "s3://b/m", "--region", "us-east-1"], []),
        (["--transform", "json:loads"], ["All of hf://a/b will be downloaded, since a transform"]),
        (["--transform", "json:loads", "--download", "."], []),
        ([*TUNE, "llama3_2/1B_full"], ["tokenizer.path is left at the config's default"]),
        ([*TUNE, "llama3_2/1B_full", "--args=tokenizer.path=/workspace/model/original/tokenizer.model"], []),
        ([*TUNE, "llama3_2/1B_full", "--args=tokenizer.path=/workspace/model/a.tiktoken"], ["no .tiktoken file"]),
        ([*TUNE, "qwen2/7B_full", "--args=tokenizer.path=/workspace/model/vocab.json"], ["tokenizer.merges_file"]),
        (TUNE_FILE, ["path is out/model/vocab.json", "merges_file is", "special_tokens_path is"]),
        ([*TUNE_FILE, "--args=model_dir=/workspace/model"], []),
        ([*TUNE, "/in/the/image.yaml"], []),
    ],
)
def test_what_would_fail_only_on_the_cluster_is_warned_of(capsys, arguments, warnings):
    lines = printed(capsys, *IMAGES, *SIMPLE, *arguments)[1].splitlines()
    assert len(lines) == len(warnings), lines
    assert all(part in line for part, line in zip(warnings, lines, strict=True)), lines


def test_the_data_files_of_a_transform_are_found_in_the_pods_dataset(capsys):
    objects = printed(capsys, *IMAGES, *SIMPLE, "--transform", "json:loads", "--transform-files", "lists/banned.txt")[0]
    (source,) = yaml.safe_load(shipped_files(objects)["recipe.yaml"])["sources"]
    assert source["transform_files"] == ["/workspace/dataset/lists/banned.txt"]


def test_the_region_reaches_every_pod_that_reads_a_bucket(capsys):
    places = ["--dataset-uri", "s3://b/d", "--tokens", "s3://b/t", "--region", "eu-west-1", "--secret", "keys"]
    jobs = jobs_of(printed(capsys, *IMAGES, *SIMPLE, *places)[0])
    assert variables_of(jobs.pop("dataset-initializer"))["REGION"] == "eu-west-1"
    assert [variables_of(job)["AWS_DEFAULT_REGION"] for job in jobs.values()] == ["eu-west-1"] * 2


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
    assert expand(uri, known) == "s3://b/$(ACCESS_KEY_ID)/"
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
        (["s3://key:hunter2/x@bucket/d.jsonl"], "the store's own variables"),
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
        (["/elsewhere/d.jsonl"], "not have /elsewhere/d.jsonl"),
        (["--tokenizer", "."], "is on this machine"),
        (["--tokenizer", "/workspace/model"], "Pass --model-uri"),
        (["--script", "absent.py"], "There is no file absent.py"),
        (["--script", "large.py"], "a ConfigMap is good for"),
        (["--torchtune", "a", "b"], "Name one trainer"),
        (["--script=", "--torchtune", "a_single_device", "b", "--claim", "c", "--nodes", "2"], "uses one device"),
        (["--script=", "--torchtune", "a", "b", "--claim", "c", "--follow"], "Remove --follow"),
        (["--args='open"], "no closing quotation"),
        (["--runtime", "shared"], "--image is fixed"),
        (["--runtime-only"], "data/ belongs to a job"),
        (["--group", "staff"], "a group's number, or none"),
        (["--kubeflow-version", "1.9"], "such as 2.1"),
        (["--download", "../up"], "--download cannot be"),
        (["--claim", "mine", "--read-write-many"], "would do nothing"),
    ],
)
def test_mistakes_are_refused(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "large.py").write_text("#" * 300_000)
    assert status_of("kubeflow", "--name", "demo", *IMAGES, *SIMPLE, *arguments) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert "hunter2" not in printed.err
    assert not printed.out


@pytest.mark.parametrize(
    ("flags", "memory"),
    [([], "5Gi"), (["--unit-size", "256MiB"], "11Gi"), (["--unit-size", "256MiB", "--memory", "7Gi"], "7Gi")],
)
def test_larger_units_get_more_memory(flags, memory):
    (container,) = pod_of(jobs_of(by_kind(generate(*SIMPLE, *flags)))["prepare"])["containers"]
    assert container["resources"]["limits"] == {"cpu": "4", "memory": memory}


def test_the_pods_find_an_excluded_file_in_their_own_dataset(tmp_path):
    (tmp_path / "a.jsonl").touch()
    recipe = {"tokenizer": GPT2, "exclude": ["./a.jsonl:3", "./an-id"], "sources": [{"paths": ["a.jsonl"]}]}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    text = generate("recipe.yaml", "--dataset-uri", "hf://a/b", "--script", "/app/train.py", cwd=tmp_path)
    shipped = yaml.safe_load(shipped_files(by_kind(text))["recipe.yaml"])
    assert shipped["exclude"] == ["/workspace/dataset/a.jsonl:3", "./an-id"]


def test_the_pods_get_the_list_of_exclusions_and_find_the_images(tmp_path):
    (tmp_path / "bad.txt").write_text("doc-17\ndata/a.jsonl:3\n")
    recipe = {"tokenizer": GPT2, "exclude": "bad.txt", "sources": [{"paths": ["data"], "image_folder": "pictures"}]}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    text = generate("recipe.yaml", "--dataset-uri", "hf://a/b", "--script", "/app/train.py", cwd=tmp_path)
    shipped = yaml.safe_load(shipped_files(by_kind(text))["recipe.yaml"])
    assert shipped["exclude"] == ["data/a.jsonl:3", "doc-17"]
    assert shipped["sources"][0]["image_folder"] == "/workspace/dataset/pictures"


def job_of(tmp_path, recipe):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"tokenizer": GPT2, **recipe}))
    places = ["--dataset-uri", "hf://a/b", "--secret", "keys"]
    return run_here("kubeflow", tmp_path / "recipe.yaml", "--name", "demo", *IMAGES, *places, "--script", "/app/t.py")


READ_BY_THE_TRAINER = [
    lambda path: {"sources": [{"paths": ["data"]}], "exclude": path},
    lambda path: {"sources": [{"prepared": path}]},
]


@pytest.mark.parametrize("recipe", READ_BY_THE_TRAINER, ids=["exclude", "prepared"])
def test_what_the_trainer_reads_cannot_lie_among_the_raw_data(recipe, tmp_path):
    for path in ("theirs", "/workspace/dataset/theirs"):
        result = job_of(tmp_path, recipe(path))
        assert result.returncode == 2
        assert "its pods will not have it" in result.stderr


@pytest.mark.parametrize("recipe", READ_BY_THE_TRAINER, ids=["exclude", "prepared"])
@pytest.mark.parametrize("scheme", ["s3", "https"])
def test_the_trainer_gets_the_keys_only_for_a_bucket_that_it_reads(recipe, scheme, tmp_path):
    trainer = jobs_of(by_kind(job_of(tmp_path, recipe(f"{scheme}://example.com/theirs")).stdout))["node"]
    assert ("AWS_SECRET_ACCESS_KEY" in variables_of(trainer)) == (scheme == "s3")
