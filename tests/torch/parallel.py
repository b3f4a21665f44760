"""Training under FSDP2, tensor parallelism and DeepSpeed, on CPU ranks. It needs no pytest.

torchrun --nproc-per-node RANKS -m tests.torch.parallel FOLDER SCENARIO...
"""

import copy
import math
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.nn
from accelerate import DistributedType, PartialState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from prebake.torch import Loader
from tests.hf.scenarios import (
    KINDS,
    ids_of,
    logged,
    loss_alone,
    make_trainer,
    prepared,
    recipe,
    refused,
    same_weights,
    tiny_model,
)
from tests.ranks import exit_together


def after_one_step(folder, count=60):
    """A model after one step of SGD on every document alone, and its loss before."""
    model = tiny_model()
    loss = loss_alone(model, recipe(folder, count)[1])
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    return model, loss.item()


def divided(model, tensor=None, data=None):
    plan = {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers if tensor else ():
        parallelize_module(layer, tensor, plan)
    for module in (*model.model.layers, model) if data else ():
        fully_shard(module, mesh=data)
    return model


def check_one_step(folder, model, replicas):
    """All the rows are one step. The optimizer is made after the probe has run."""
    loader = Loader(prepared(folder).rows(), 32, 2, model=model, drop_last=False)
    assert loader.world_size == replicas
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, foreach=False)
    for batch in loader:
        (model(**batch, num_items_in_batch=batch.step_trained_tokens).loss * replicas).backward()
    optimizer.step()
    assert loader.step == 1
    for own, expected in zip(model.parameters(), after_one_step(folder)[0].parameters(), strict=True):
        torch.testing.assert_close(
            own.full_tensor() if hasattr(own, "full_tensor") else own, expected, atol=1e-5, rtol=0
        )


def with_torch(folder):
    rows = prepared(folder).rows()
    with mock.patch.dict(os.environ, WORLD_SIZE=""):  # as under a launcher that sets no variables
        early = Loader(rows, 4)
    dist.init_process_group("gloo")
    with refused("after the process group"):
        next(iter(early))
    whole, rank = init_device_mesh("cpu", (4,)), dist.get_rank()
    check_one_step(folder, divided(tiny_model(), data=whole), 4)
    check_one_step(folder, divided(tiny_model(), tensor=whole), 1)

    model = tiny_model()
    undivided = Loader(rows, 4, model=model)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    check_one_step(folder, divided(model, mesh["tp"], mesh["dp"]), 2)
    with refused("after dividing the model"):
        next(iter(undivided))
    with refused("mesh="):
        Loader(rows, 4)
    context = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "cp"))
    sharded = divided(tiny_model(), data=context._flatten("dp_shard_cp"))
    for loader in (Loader(rows, 4, mesh=mesh), Loader(rows, 4, mesh=mesh["dp"]), Loader(rows, 4, model=sharded)):
        assert (loader.rank, loader.world_size) == (rank // 2, 2)
    with refused("unclear"):
        Loader(rows, 4, mesh=init_device_mesh("cpu", (2, 2)))


def start_deepspeed():
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile an extension for a minute
    deepspeed.init_distributed("gloo")
    return deepspeed


def with_deepspeed(folder):
    deepspeed, rows, (expected, _) = start_deepspeed(), prepared(folder).rows(), after_one_step(folder)
    for stage in (2, 3):
        model = tiny_model()
        config = {"train_micro_batch_size_per_gpu": 16, "zero_optimization": {"stage": stage}, "gradient_clipping": 0}
        config |= {"zero_allow_untested_optimizer": True}
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=torch.optim.SGD(model.parameters(), 1.0), config=config
        )
        [batch] = Loader(rows, 32, model=engine, drop_last=False)
        engine.backward(engine(**batch, num_items_in_batch=batch.step_trained_tokens).loss * 2)
        engine.step()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            assert same_weights(model, expected, 1e-5)
        model.config._attn_implementation_internal = "flash_attention_2"
        [batch] = Loader(rows, 32, model=engine, drop_last=False, probe=False)
        assert len(batch["input_ids"]) == 1


def with_ulysses(folder):
    """Set up by the variables into which accelerate launch turns its YAML."""
    start_deepspeed()
    from deepspeed.runtime.sequence_parallel import parallel_state_sp as groups

    # Accelerate starts DeepSpeed only on accelerators.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    os.environ.update(ACCELERATE_USE_PARALLELISM_CONFIG="true", PARALLELISM_CONFIG_SP_SIZE="2")
    os.environ.update(PARALLELISM_CONFIG_SP_BACKEND="deepspeed", PARALLELISM_CONFIG_SP_ATTN_IMPLEMENTATION="sdpa")
    # gloo gathers only tensors of one size.
    os.environ.update(PARALLELISM_CONFIG_SP_SEQ_LENGTH="32", PARALLELISM_CONFIG_SP_SEQ_LENGTH_IS_VARIABLE="false")
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto", "gradient_clipping": 0}
    config |= {"zero_optimization": {"stage": 1}, "zero_allow_untested_optimizer": True}
    settings = {"deepspeed": config, "use_cpu": False, "optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.0}
    data = prepared(folder, 7)
    with refused('packing="none"'):
        make_trainer("Trainer", data, folder, **settings)
    settings |= {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}
    trainer = make_trainer("Trainer", data.rows(packing="none"), folder, **settings)
    trainer.train()
    by_ids = {tuple(ids[:-1]): (ids, labels) for ids, labels in recipe(folder, 7)[1]}
    documents = [by_ids[tuple(ids)] for ids in ids_of(data.rows(packing="none", epochs=2))]
    steps = [documents[start : min(start + 2, stop)] for stop in (7, 14) for start in range(stop - 7, stop, 2)]
    for loss, step in zip(logged(trainer, "loss"), steps, strict=True):
        assert math.isclose(loss, loss_alone(tiny_model(attention="eager"), step).item(), abs_tol=1e-3)
    assert logged(trainer, "tokens_seen")[-1] == sum(len(ids) for ids, _ in documents)
    for step in (1, 2, 4, 5):  # a step is half a round of the two ranks' batches
        for name in list(vars(groups)):  # DeepSpeed sets these up once in a process
            if name.startswith("_SEQUENCE"):
                setattr(groups, name, None)
        ALL_ATTENTION_FUNCTIONS._local_mapping.clear()
        resumed = make_trainer("Trainer", data.rows(packing="none"), folder / "resumed", **settings)
        resumed.train(str(folder / f"run/checkpoint-{step}"))
        for name in ("loss", "tokens_seen"):
            torch.testing.assert_close(logged(resumed, name), logged(trainer, name), atol=1e-4, rtol=0)


def attention_over_ranks(module, query, key, value, mask, position_ids, scaling, **_):
    """Stands in for torch's ring attention, which has no kernel for CPUs."""

    def of_all(part, axis):
        return torch.cat([each.view(part.shape) for each in torch.distributed.nn.all_gather(part.flatten())], axis)

    key, value, places = of_all(key, 2), of_all(value, 2), of_all(position_ids, 1)
    scores = (query @ key.mT * scaling).masked_fill(places[:, None, None] > position_ids[:, None, :, None], -math.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2), None


def with_trainers(folder):
    """Two steps on all the rows, with an evaluation before and after the first."""
    dist.init_process_group("gloo")
    # Accelerate divides models only on accelerators.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    PartialState._reset_state = lambda: None
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    data, (stepped, before) = prepared(folder, 7), after_one_step(folder, 7)
    expected = [before, loss_alone(stepped, recipe(folder, 7)[1]).item()]
    settings = {"use_cpu": False, "optim": "sgd", "max_grad_norm": 0, "learning_rate": 1.0, "num_train_epochs": 2}
    settings |= {"gradient_accumulation_steps": 4, "per_device_eval_batch_size": 2}
    settings |= {"eval_strategy": "epoch", "eval_on_start": True}
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2}}

    def check(kind, rows, model, **more):
        PartialState().distributed_type = DistributedType.MULTI_GPU
        trainer = make_trainer(kind, rows, folder, model, rows, **settings, **copy.deepcopy(more))
        trainer.train()
        for name in ("loss", "eval_loss"):
            torch.testing.assert_close(logged(trainer, name)[:2], expected, atol=1e-4, rtol=0)
        assert logged(trainer, "tokens_seen")[0] == data.info()["tokens"]

    tiny_model().save_pretrained(folder / "model")
    dist.barrier()
    for kind in KINDS:
        divided_by = {"distributed_config": DistributedConfig(tp_size=2)}
        check(kind, data.rows(), AutoModelForCausalLM.from_pretrained(folder / "model", **divided_by))
    for kind in KINDS:
        check(kind, data.rows(), tiny_model(), **fsdp)
    os.environ.update(ACCELERATE_USE_PARALLELISM_CONFIG="true", PARALLELISM_CONFIG_CP_SIZE="2")
    with refused('packing="none"'):
        check("Trainer", data.rows(), tiny_model(), **fsdp)
    with mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, sdpa=attention_over_ranks):
        for kind in KINDS:
            check(kind, data.rows(packing="none"), tiny_model(), **fsdp)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name](Path(sys.argv[1]))
    exit_together()
