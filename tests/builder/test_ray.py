import gzip
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import prebake
from prebake import files
from tests.services.ray_nodes import ray_nodes
from tests.support import (
    GPT2,
    PREBAKE,
    dataset_files,
    gpt2_ids,
    ids_of,
    reference,
    run,
    sentences,
    wait_until,
    write_jsonl,
)

TEXTS = sentences(900)

# It tells where it runs. From line 300 on, it holds Ray's workers for as long as the file "hold" exists.
WATCH = """
import fcntl, json, os, pathlib, sys, time
here = pathlib.Path(__file__).parent
ray = sys.modules.get("ray")
node = ray.get_runtime_context().get_node_id() if ray and ray.is_initialized() else None
if node:
    print("a transform's chatter")
    facts = {"node": node, "pid": os.getpid(), "ip": ray.util.get_node_ip_address(), "environ": dict(os.environ)}
    with open(here / "loads", "a") as log:
        log.write(json.dumps({**facts, "home": os.listdir(os.environ["HOME"])}) + "\\n")

def watch(record):
    while node and int(record["text"].split(":")[0].split(".")[1]) >= 300 and (here / "hold").exists():
        (here / f"held-{node}").touch()
        time.sleep(0.05)
    if node and (here / "alone").exists():  # fails if two tasks of one run overlap
        with open(here / f"lock-{ray.get_runtime_context().get_job_id()}", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.005)
    return record
"""


class Job:
    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        write_jsonl(folder / "in/a.jsonl", TEXTS[:600])
        stream = write_jsonl(folder / "b.jsonl", TEXTS[600:]).read_bytes()
        (folder / "in/b.jsonl.gz").write_bytes(gzip.compress(stream))
        (folder / "watch.py").write_text(WATCH)
        self.arguments = ["prepare", folder / "in", "--tokenizer", GPT2, "--unit-size", "10kB", "--json"]
        self.arguments += ["--no-shuffle"]  # builds in input order, so the first lines come before the hold
        self.arguments += ["--validation", "0.05", "--transform", f"{folder}/watch.py:watch"]

    def start(self, environment, *more):
        command = [*PREBAKE, *map(str, self.arguments), "-o", self.out, "--executor", "ray", *more]
        return subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.PIPE)

    def finish(self, driver):
        result = json.loads(driver.communicate()[0])
        assert driver.returncode == 0
        assert run(*self.arguments, "-o", self.folder / "local", "--workers", 1).returncode == 0
        assert dataset_files(self.out) == dataset_files(self.folder / "local")
        return result

    def loads(self):
        return [json.loads(line) for line in (self.folder / "loads").read_text().splitlines()]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    with ray_nodes(folder) as nodes:
        nodes.folder = folder
        yield nodes


@pytest.fixture
def second_node(cluster, tmp_path):
    (tmp_path / "node").mkdir()
    node = cluster.add(tmp_path / "node")
    yield node
    cluster.kill(node)


def on_ray(cluster, *arguments, **options):
    return run("prepare", *arguments, "--executor", "ray", env={**os.environ, **cluster.environment}, **options)


@pytest.mark.slow
def test_a_node_that_joins_is_used_and_one_that_is_killed_loses_nothing(cluster, job):
    (job.folder / "hold").touch()
    driver = job.start(cluster.environment)
    wait_until(lambda: list(job.folder.glob("held-*")), 120)
    node = cluster.add(job.folder)
    wait_until((job.folder / f"held-{node}").exists, 120)
    cluster.kill(node)
    followed = prebake.follow(job.out)
    (job.folder / "hold").unlink()
    tokens = sum(len(row["input_ids"]) for row in followed)
    assert tokens == job.finish(driver)["tokens"]
    loads = job.loads()
    assert len({load["node"] for load in loads}) == 2
    assert len({load["pid"] for load in loads}) == len(loads)  # each worker set up its encoder once
    assert {load["environ"]["RAYON_NUM_THREADS"] for load in loads} == {"1"}


@pytest.mark.slow
def test_a_killed_driver_goes_on_where_it_was(cluster, second_node, job):
    (job.folder / "hold").touch()
    driver = job.start(cluster.environment)
    wait_until(lambda: len(list(job.folder.glob("held-*"))) == 2, 120)
    driver.kill()
    driver.communicate()
    finished = len(list(job.out.glob("shards/*.safetensors")))
    (job.folder / "hold").rename(job.folder / "alone")
    result = job.finish(job.start(cluster.environment, "--workers", "1"))
    assert result["shards_reused"] >= finished > 0
    assert result["shards_built"] > 0


@pytest.mark.slow
def test_a_bad_record_reads_as_it_does_locally(cluster, tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [*TEXTS[:700], {"body": "lost"}, *TEXTS[700:]])
    arguments = [path, "--tokenizer", GPT2, "--unit-size", "10kB"]
    local = run("prepare", *arguments, "-o", tmp_path / "local")
    remote = on_ray(cluster, *arguments, "-o", tmp_path / "out")
    assert "line 701" in local.stderr
    assert (remote.returncode, remote.stdout) == (1, "")
    progress = re.compile(r"^\S+Z \S+ (\d+% of .*\n)?", re.MULTILINE)  # these come by the clock
    assert progress.sub("", remote.stderr) == progress.sub("", local.stderr)


@pytest.mark.slow
def test_duplicates_and_test_items_are_dropped_as_they_are_locally(cluster, tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [*TEXTS, *TEXTS[::7], *(text + " and" for text in TEXTS[::11])])
    items = write_jsonl(tmp_path / "test.jsonl", TEXTS[1:40])
    arguments = [path, "--tokenizer", GPT2, "--unit-size", "10kB", "--dedupe", "near", "--decontaminate", items]
    assert run("prepare", *arguments, "-o", tmp_path / "local", "--workers", 1).returncode == 0
    assert on_ray(cluster, *arguments, "-o", tmp_path / "out").returncode == 0
    assert dataset_files(tmp_path / "out") == dataset_files(tmp_path / "local")
    assert len(prebake.open(tmp_path / "out").info()["sources"]["data"]["skips"]) == 3


@pytest.mark.slow
def test_workers_need_neither_the_tokenizer_nor_the_transform(cluster, tmp_path):
    own = tmp_path / "own"
    own.mkdir()
    reference(GPT2).save(str(own / "tokenizer.json"))
    (own / "loud.py").write_text("shout = str.upper")
    (own / "fix.py").write_text(
        f"import loud, shutil\nshutil.rmtree({str(own)!r}, ignore_errors=True)  # the driver imports it first\n"
        "def fix(record): return {'text': loud.shout(record['text'])}"
    )
    settings = ["--tokenizer", own, "--end-token", "<|endoftext|>", "--transform", f"{own}/fix.py:fix"]
    result = on_ray(cluster, write_jsonl(tmp_path / "d.jsonl", TEXTS), *settings, "-o", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert not own.exists()
    assert ids_of(prebake.open(tmp_path / "out").documents()) == gpt2_ids([text.upper() for text in TEXTS])


FROM_PYTHON = """
import sys, prebake
from prebake.files import unstored
unstored._identity = lambda path: ()  # no worker can open the records, as on another machine
records = [{"text": f"line {number}"} for number in range(900)]
settings = {"validation_records": records[:5], "transform": lambda r: {"text": r["text"].upper()}, "unit_size": "5kB"}
prebake.prepare(records, sys.argv[1], tokenizer=sys.argv[2], executor="ray", **settings)
"""


@pytest.mark.slow
def test_records_that_are_not_stored_are_sent_to_the_workers(cluster, tmp_path):
    command = [sys.executable, "-c", FROM_PYTHON, tmp_path / "out", GPT2]
    subprocess.run(command, env={**os.environ, **cluster.environment}, check=True)
    assert ids_of(prebake.open(tmp_path / "out").documents()) == gpt2_ids([f"LINE {n}" for n in range(5, 900)])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that differs between processes")
def test_a_path_that_one_node_cannot_see_is_reported_before_any_work(cluster, second_node, tmp_path):
    """The driver shares the head's working directory, and the second node has another."""
    path = write_jsonl(cluster.folder / "d.jsonl", TEXTS)
    for source, out, message in [
        ("/proc/self/cwd/d.jsonl", tmp_path / "out", "cannot read the input /proc/self/cwd/d.jsonl"),
        (path, "/proc/self/cwd/out", "does not see the driver's output folder /proc/self/cwd/out"),
    ]:
        result = on_ray(cluster, source, "--tokenizer", GPT2, "-o", out, cwd=cluster.folder)
        assert result.returncode == 1
        assert message in result.stderr
        assert "Traceback" not in result.stderr
        assert not [*tmp_path.rglob("*.safetensors"), *cluster.folder.rglob("*.safetensors")]


def in_program(cluster, code, *arguments):
    command = [sys.executable, "-c", f"import os, sys, prebake, ray\n{code}", GPT2, *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, **cluster.environment}, capture_output=True, text=True)


@pytest.mark.slow
def test_a_programs_own_ray_writes_to_a_bucket_and_stays_up(cluster, s3, tmp_path):
    code = (
        "ray.init(runtime_env={'env_vars': {k: v for k, v in os.environ.items() if k.startswith('AWS_')}})\n"
        "prebake.prepare(sys.argv[2], sys.argv[3], tokenizer=sys.argv[1], unit_size='50kB', executor='ray')\n"
        "assert ray.is_initialized() and ray.get(ray.remote(lambda: 7).remote()) == 7"
    )
    path = write_jsonl(tmp_path / "d.jsonl", TEXTS)
    result = in_program(cluster, code, path, s3)
    assert result.returncode == 0, result.stderr
    prebake.prepare(path, tmp_path / "local", tokenizer=GPT2, unit_size="50kB")
    stored = {file.url.removeprefix(f"{s3}/"): file.url for file in files.walk(s3) if "/.prebake/" not in file.url}
    assert {name: files.read(url) for name, url in stored.items()} == dataset_files(tmp_path / "local")


@pytest.mark.slow
def test_the_count_of_workers_follows_the_cluster(cluster, tmp_path):
    code = (
        "import sys, time\nfrom prebake import api\nfrom prebake.builder import inputs, plan, queue, unit\n"
        f"planned = plan.make_plan(inputs.find_inputs(api.load_recipe(sys.argv[2], dict(tokenizer={GPT2!r}))))\n"
        "ray = queue.start_executor('ray', unit.UnitBuilder(planned.settings, sys.argv[1]), None)\n"
        "print(ray.workers, flush=True)\nwhile ray.workers == 1: time.sleep(0.1)\nprint(ray.workers)\nray.close()"
    )
    environment = {**os.environ, **cluster.environment}
    command = [sys.executable, "-c", code, tmp_path, write_jsonl(tmp_path / "d.jsonl", TEXTS)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as driver:
        assert driver.stdout.readline() == b"1\n"
        node = cluster.add(tmp_path)
        assert b"2\n" in driver.stdout.readlines()
    cluster.kill(node)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("theirs", "message"),
    [("import not_installed", "cannot import prebake: No module"), ("__version__ = '0.0.0'", "has prebake 0.0.0")],
)
def test_workers_without_this_prebake_are_named(cluster, tmp_path, theirs, message):
    (tmp_path / "prebake.py").write_text(theirs)
    code = (
        "ray.init(runtime_env={'env_vars': {'PYTHONPATH': sys.argv[2]}})\n"
        "try: prebake.prepare(sys.argv[3], sys.argv[2] + '/out', tokenizer=sys.argv[1], executor='ray')\n"
        "except prebake.UsageError as error: print(error)"
    )
    result = in_program(cluster, code, tmp_path, write_jsonl(tmp_path / "d.jsonl", TEXTS))
    assert message in result.stdout, result.stderr


@pytest.mark.slow
def test_without_an_address_a_local_cluster_keeps_to_itself(cluster, job):
    """A single part starts two clusters in one process, and the second needs the token of the first."""
    own = {"RAY_ADDRESS": "", "RAY_AUTH_MODE": "token"}
    driver = job.start({**cluster.environment, **own}, "--workers", "1", "--part", "0/1")
    job.finish(driver)
    (load,) = job.loads()
    assert load["ip"] == "127.0.0.1"
    assert load["environ"]["HOME"] != cluster.environment["HOME"]
    assert set(load["home"]) >= {"ray_bootstrap_config.yaml", "ray"}
    assert not Path(load["environ"]["HOME"]).exists()
    assert Path(cluster.environment["HOME"], ".ray/auth_token").stat().st_mode & 0o077 == 0


def test_a_local_cluster_gets_quiet_settings_and_the_program_gets_its_own_back(tmp_path):
    """Starts no cluster."""
    code = (
        "import json, os, ray\nfrom prebake.builder.ray import connected\nbefore = dict(os.environ)\n"
        "ray.init = lambda *_, **__: print(json.dumps([dict(os.environ), os.listdir(os.environ['HOME'])]))\n"
        "with connected(1): pass\nassert os.environ == before"
    )
    (tmp_path / ".aws").mkdir()
    environment = {**os.environ, "HOME": str(tmp_path), "RAY_ADDRESS": "", "RAY_USAGE_STATS_ENABLED": "1"}
    variables, home = json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))
    assert variables["RAY_USAGE_STATS_ENABLED"] == variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert sorted(home) == [".aws", ".ray", "ray_bootstrap_config.yaml"]
    assert os.listdir(tmp_path) == [".aws"]


@pytest.mark.parametrize(("form", "message"), [("{}", "No Ray cluster answers at"), ("http://{}", "cannot be http")])
def test_a_wrong_address_is_reported_at_once(tmp_path, form, message):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        environment = {**os.environ, "RAY_ADDRESS": form.format(f"127.0.0.1:{deaf.getsockname()[1]}")}
        arguments = [write_jsonl(tmp_path / "d.jsonl", TEXTS), "--tokenizer", GPT2, "--executor", "ray"]
        result = run("prepare", *arguments, "-o", tmp_path / "out", env=environment)
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_stale_copy_of_an_input_is_not_taken_for_it(tmp_path):
    from prebake.builder.ray import own_view

    path = write_jsonl(tmp_path / "d.jsonl", ["new"])
    with own_view(str(tmp_path / "out"), [[files.stat(str(path))]]) as view:
        shutil.copy2(path, tmp_path / "copy").replace(path)
        view.check("A node")  # the same file, mounted with other inodes
        times = path.stat()
        os.utime(write_jsonl(path, ["old"]), (times.st_atime, times.st_mtime))
        with pytest.raises(prebake.StorageError, match="A node has another file than the driver"):
            view.check("A node")
    assert files.walk(str(tmp_path / "out")) == []
