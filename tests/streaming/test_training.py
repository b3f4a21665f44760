"""Two ranks train from a stream over S3, with a cache a tenth of the data's size."""

import json

import pytest

from prebake import files
from tests.forks import launch
from tests.support import GPT2, processes_marked, sentences, wait_until

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, pathlib, signal, sys, zlib
import torch, torch.distributed as dist, torch.distributed.nn
import prebake

inputs, cache, limit, killed_at = sys.argv[1:]
rows = prebake.stream(inputs, cache, tokenizer=%r, seq_len=512, unit_size="200kB", shuffle_window="400kB",
                      cache_limit=limit, num_rows=4800, workers=1)
dist.init_process_group("gloo")
loader = prebake.torch.Loader(rows, global_batch_size=32, micro_batch_size=8)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(50257, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
state = pathlib.Path(f"{cache}.state")
if state.exists():
    loader.load_state_dict(json.loads(state.read_text()))
with open(f"{cache}.log-{loader.rank}", "a") as log:
    for batch in loader:
        model(batch["input_ids"]).square().mean().backward()
        print(batch.step, zlib.crc32(batch["input_ids"].numpy()), file=log, flush=True)
        if batch.ends_step:
            optimizer.step()
            optimizer.zero_grad()
            if loader.step == int(killed_at):
                dist.barrier()
                if loader.rank == 0:
                    pathlib.Path("state.new").write_text(json.dumps(loader.state_dict()))
                    os.replace("state.new", state)
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
del model  # so that the group ends, as in examples/train.py
dist.destroy_process_group()
"""


def test_killed_ranks_resume_on_an_empty_cache_with_the_same_batches(tmp_path, s3):
    size = 0
    for number in range(10):
        text = "".join(json.dumps({"text": text}) + "\n" for text in sentences(16_000, number)).encode()
        files.write(f"{s3}/in/{number}.jsonl", [text])
        size += len(text)
    (tmp_path / "train.py").write_text(SCRIPT.replace("%r", repr(GPT2)))

    def train(cache, limit, killed_at=-1):
        arguments = ["train.py", f"{s3}/in", cache, limit, killed_at]
        ended = launch(*arguments, ranks=2, cwd=tmp_path, PREBAKE_TEST_MARK=str(tmp_path))
        print(ended.stderr)
        return ended.statuses

    assert train("unbroken", size) == [0, 0]
    assert train("small", size // 10, killed_at=120) == [-9, -9]
    wait_until(lambda: not processes_marked(tmp_path))
    assert sum(path.stat().st_size for path in (tmp_path / "small").rglob("*") if path.is_file()) <= size // 10
    (tmp_path / "small").rename(tmp_path / "lost")

    assert train("small", size // 10) == [0, 0]
    for rank in (0, 1):
        batches = (tmp_path / f"small.log-{rank}").read_text()
        assert batches == (tmp_path / f"unbroken.log-{rank}").read_text()
        assert len(batches.splitlines()) == 300
    first_shards = sorted(tmp_path.glob("unbroken/shards/*"), key=lambda path: path.stat().st_mtime_ns)[:4]
    assert not {path.name for path in first_shards} & {path.name for path in tmp_path.glob("small/shards/*")}
    wait_until(lambda: not processes_marked(tmp_path))
