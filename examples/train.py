"""Train a tiny model on CPU. Stop it at any moment, and run it again on any number of ranks: it goes on.

python examples/train.py
torchrun --nproc-per-node 2 examples/train.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # if first imported after the group is made, it keeps the group alive for good
from transformers import LlamaConfig, LlamaForCausalLM

import prebake

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--recipe", default=Path(__file__).with_name("recipe.yaml"))
parser.add_argument("--data", default=os.environ.get("PREBAKE_DATA"), help="a prepared dataset, instead of the recipe")
parser.add_argument("--out", type=Path, default=Path("out/train"))
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--global-batch-size", type=int, default=4)
args = parser.parse_args()

# Every rank makes this call. One of them tokenizes, and only the first time.
data = prebake.open(args.data) if args.data else prebake.prepare(args.recipe, args.out / "data")
args.out.mkdir(parents=True, exist_ok=True)
if "WORLD_SIZE" in os.environ:
    dist.init_process_group("gloo")
rows = data.rows(num_rows=args.steps * args.global_batch_size)

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=data.info()["vocab_size"], **sizes))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = prebake.torch.Loader(rows, args.global_batch_size, micro_batch_size=1, model=model)
parts = {"model": model, "optimizer": optimizer, "loader": loader}
checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)
forward = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

meter = prebake.torch.Meter(loader)
totals = torch.zeros(2, dtype=torch.float64)  # the step's loss, and a checksum of its tokens
for batch in meter:
    # Dividing by the whole step's count weighs all tokens alike, however the step is shared out.
    loss = forward(**batch, num_items_in_batch=max(1, batch.step_trained_tokens)).loss
    (loss * loader.world_size).backward()  # DistributedDataParallel averages over the ranks
    totals += torch.stack([loss.detach().double(), (batch["input_ids"] * batch["position_ids"]).sum()])
    if not batch.ends_step:
        continue
    optimizer.step()
    optimizer.zero_grad()
    if dist.is_initialized():
        dist.all_reduce(totals)
    if loader.rank == 0:
        speed = meter.read()
        print(
            f"step {batch.step}  loss {totals[0]:.5f}  checksum {totals[1]:.0f}  "
            f"{speed['tokens_per_second']:,.0f} tokens/s  {speed['data_wait']:.1%} waiting for data",
            flush=True,
        )
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".new"))
        checkpoint.with_suffix(".new").replace(checkpoint)
    totals.zero_()

if dist.is_initialized():
    del forward  # it holds the group, and gloo may abort a process that ends with a group alive
    dist.destroy_process_group()
