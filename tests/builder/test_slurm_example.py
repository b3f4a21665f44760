"""examples/slurm on a real Slurm, whose nodes have one GPU each."""

import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

import prebake
from tests.services.slurm import slurm_cluster
from tests.support import GPT2, ROOT, gpt2_ids, ids_of, reference, sentences, wait_until, write_jsonl

pytestmark = pytest.mark.slow

BREAK = """
import os, time
def check(record):
    task = os.environ.get("SLURM_ARRAY_TASK_ID", "")
    assert task not in os.environ.get("BROKEN", "").split()
    while task == "3" and "FOLLOW" in os.environ and not os.path.exists("training"):
        time.sleep(0.05)
    return record
"""

TRAIN = """
import os, sys, prebake
open("training", "w").close()
out = os.environ["PREBAKE_DATA"]
rows = prebake.follow(out) if "FOLLOW" in os.environ else prebake.open(out).rows()
tokens = sum(len(row["input_ids"]) for row in rows)
names = ("RANK", "WORLD_SIZE", "SLURM_CPUS_ON_NODE", "SLURM_MEM_PER_NODE")
print(" ".join(["trained", *map(os.environ.get, names), str(tokens), str(sys.argv[1:])]), flush=True)
"""


def test_failed_tasks_run_again_and_two_nodes_follow_them_or_wait(tmp_path):
    write_jsonl(tmp_path / "d.jsonl", texts := sentences(400))
    reference(GPT2).save(str(tmp_path / "tokenizer.json"))  # the cluster reaches no hub
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    (tmp_path / "broken.py").write_text(BREAK)
    (tmp_path / "train.py").write_text(TRAIN)
    source = "{paths: [d.jsonl], transform: 'broken:check'}"
    (tmp_path / "r.yaml").write_text(f"{{tokenizer: ./tokenizer.json, unit_size: 20kB, sources: [{source}]}}")
    scripts = shutil.copytree(ROOT / "examples/slurm", tmp_path / "slurm")
    training = (scripts / "train.sbatch").read_text()
    (scripts / "train.sbatch").write_text(training.replace("--gpus-per-node=8", "--gpus-per-node=1"))
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT / "src"),
        "HOME": str(tmp_path),
        "PARTS": "4",
    }

    with slurm_cluster() as run:

        def submit(**more):
            """What the jobs printed, once none is left."""
            command = [scripts / "submit.sh", "r.yaml", "my out", "train.py", "two words"]
            run(*command, cwd=tmp_path, env={**variables, **more})
            wait_until(lambda: time.sleep(0.3) or not run("squeue", "--noheader"), 240)
            logs = sorted(tmp_path.glob("slurm-*.out"))
            printed = "".join(map(Path.read_text, logs))
            for log in logs:
                log.unlink()
            return printed

        assert "trained" not in submit(BROKEN="0 1 3")
        with pytest.raises(prebake.StorageError, match=r"3 of 4 .*missing \(0, 1, 3\)"):
            prebake.open(tmp_path / "my out")
        followed = submit(TASKS="0,1,3", FOLLOW="1")
        waited = submit(PARTS="1")

    assert re.findall(r"runs again as part (\S+)", followed) == ["0/4", "1/4", "3/4"], followed
    assert "my out is up to date" in followed
    tokens = sum(map(len, gpt2_ids(texts)))
    for printed in (followed, waited):
        trained = sorted(re.findall(r"^trained (.*)", printed, re.MULTILINE))
        assert trained == [f"{rank} 2 32 262144 {tokens} ['two words']" for rank in range(2)], printed
    assert ids_of(prebake.open(tmp_path / "my out").documents()) == gpt2_ids(texts)
