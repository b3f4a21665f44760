"""Trains a tiny SmolVLM with the Loader and then with a Trainer. Each resumes from its checkpoint, if it has one.

Usage: torchrun train.py DATASET FOLDER [KILL]. With KILL, every rank is killed in the middle of that one of the two.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import prebake
from tests.images import families
from tests.ranks import exit_together

STEPS, SAVED_AT, KILLED_AT = 8, 3, 5
data, folder, kill = prebake.open(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]


def die(way, step):
    if kill == [way] and step == KILLED_AT:
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


def finish(way, model, **facts):
    torch.save({"weights": model.state_dict(), **facts}, folder / f"{way}-{dist.get_rank()}.pt")


def with_loader():
    model = torch.nn.parallel.DistributedDataParallel(families.model("smolvlm"))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    loader = prebake.torch.Loader(data.rows(num_rows=2 * STEPS), 2, model=model)
    parts, checkpoint, losses = {"model": model, "optimizer": optimizer, "loader": loader}, folder / "loader.pt", {}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    for batch in loader:
        die("loader", batch.step)
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[batch.step] = loss.item()
        if loader.step == SAVED_AT and dist.get_rank() == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    finish("loader", model, losses=losses)


class Killer(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        die("trainer", state.global_step)


def with_trainer():
    args = TrainingArguments(
        str(folder),
        per_device_train_batch_size=1,
        max_steps=STEPS,
        save_steps=SAVED_AT,
        logging_steps=1,
        learning_rate=1e-2,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        report_to="none",
    )
    trainer = Trainer(model=families.model("smolvlm"), **prebake.hf.trainer_kwargs(data, args))
    trainer.add_callback(Killer())
    trainer.train(resume_from_checkpoint=(last := get_last_checkpoint(folder)))
    finish("trainer", trainer.model, resumed=last)


dist.init_process_group("gloo")
if not (folder / "loader-1.pt").exists():
    with_loader()
with_trainer()
exit_together()
