"""A run that changes every time it is resumed, and still reads no document twice. Each call trains the next leg.

for ranks in 2 1 3 2 1 2; do torchrun --nproc-per-node $ranks examples/changing_run.py; done
"""

import argparse
import json
import os
from collections import Counter
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # if first imported after the group is made, it keeps the group alive for good

import prebake

LEGS = [  # what each leg changes
    {"weights": {"web": 3, "math": 1}, "web": ["web-0"], "global_batch_size": 6, "seq_len": 64, "steps": 4},
    {"weights": {"web": 1, "math": 1}},
    {"weights": {"web": 2, "code": 1}},
    {"global_batch_size": 12},
    {"web": ["web-0", "web-1"]},
    {"seq_len": 128, "steps": None},  # to the end of the first source that runs out
]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--out", type=Path, default=Path("out/changing"))
out = parser.parse_args().out
dist.init_process_group("gloo")

if dist.get_rank() == 0 and not (out / "inputs").exists():
    os.makedirs(out / "inputs")
    for name, count in {"web-0": 400, "web-1": 200, "math": 400, "code": 600}.items():
        texts = (f"Entry {number} of {name}:{' and so on' * (number % 7)}." for number in range(count))
        (out / f"inputs/{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
dist.barrier()

checkpoint = out / "checkpoint.pt"
saved = torch.load(checkpoint) if checkpoint.exists() else {"legs": 0, "read": []}
now = {key: value for leg in LEGS[: saved["legs"] + 1] for key, value in leg.items()}
sources = [
    {"name": name, "weight": weight, "paths": [out / f"inputs/{file}.jsonl" for file in now.get(name, [name])]}
    for name, weight in now["weights"].items()
]
data = prebake.prepare({"tokenizer": "openai-community/gpt2", "sources": sources}, out / "data", workers=1)
rows = data.rows(seq_len=now["seq_len"], epoch_end="first")
loader = prebake.torch.Loader(rows, now["global_batch_size"], drop_last=False)

vocab_size = data.info()["vocab_size"]
model = torch.nn.Sequential(torch.nn.Embedding(vocab_size, 4), torch.nn.Linear(4, vocab_size))
if saved["legs"]:
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"], allow_changes=True)  # prints what has changed
forward, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=1.0)

read = []
for batch in islice(loader, now["steps"]):
    labels, trained = batch["labels"][:, 1:], batch["labels"][:, 1:] != -100
    logits = forward(batch["input_ids"][:, :-1][trained][:64])  # a few tokens are enough for a demonstration
    (torch.nn.functional.cross_entropy(logits, labels[trained][:64], reduction="sum") / 64).backward()
    optimizer.step()
    optimizer.zero_grad()
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]
    pieces = zip(
        batch["input_ids"].flatten().tensor_split(starts), batch["labels"].flatten().tensor_split(starts), strict=True
    )
    read += [tuple(ids.tolist()) for ids, targets in pieces if targets[-1] != -100]  # the others are padding

gathered = [None] * dist.get_world_size()
dist.all_gather_object(gathered, read)
if dist.get_rank() == 0:
    read = saved["read"] + [document for some in gathered for document in some]
    twice = sum(count > 1 for count in Counter(read).values())
    print(f"At step {loader.step} on {loader.world_size} ranks: {len(read):,} documents read, {twice} of them twice")
    state = {"legs": saved["legs"] + 1, "read": read, "model": model.state_dict(), "loader": loader.state_dict()}
    torch.save(state, checkpoint)
del forward  # it holds the group, and gloo may abort a process that ends with a group alive
dist.destroy_process_group()
