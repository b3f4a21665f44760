"""Train a causal language model from the settings of transformers' run_clm.py, with prebake's rows as the data.

python examples/run_clm.py examples/run_clm.yaml
torchrun --nproc-per-node 8 examples/run_clm.py settings.json
python examples/run_clm.py --model_name_or_path MODEL --train_file notes.txt --do_train --output_dir run
"""

import math
import os
import re
import sys
from dataclasses import dataclass, fields, make_dataclass
from functools import partial
from pathlib import Path

import yaml
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

import prebake


@dataclass
class Options:
    """The script's own settings. All others are TrainingArguments."""

    model_name_or_path: str | None = None
    model_type: str | None = None
    config_name: str | None = None
    config_overrides: str | None = None
    tokenizer_name: str | None = None
    model_revision: str = "main"
    cache_dir: str | None = None
    token: str | None = None
    trust_remote_code: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None

    dataset_name: str | None = None
    dataset_config_name: str | None = None
    train_file: str | None = None
    validation_file: str | None = None
    validation_split_percentage: float = 5
    block_size: int | None = None
    streaming: bool = False
    max_train_samples: int | None = None
    max_eval_samples: int | None = None
    keep_linebreaks: bool = True
    preprocessing_num_workers: int | None = None
    prebake_dir: str | None = None  # where the tokens are kept: by default _prebake in output_dir

    # These have no effect. prebake notices changed input by itself, and models always load that way now.
    overwrite_cache: bool = False
    use_fast_tokenizer: bool = True
    low_cpu_mem_usage: bool = True


# transformers 5 has dropped these from its TrainingArguments, but the files that people have still hold them.
DROPPED = {
    "overwrite_output_dir": (bool, False),
    "warmup_ratio": (float, 0.0),
    "evaluation_strategy": (str | None, None),
    "include_tokens_per_second": (bool, False),  # prebake logs tokens_per_second in any case
    "logging_dir": (str | None, None),
    "save_safetensors": (bool, True),
}


def read_settings():
    """The options, the TrainingArguments, and whether to start anew where there is a checkpoint."""
    known = {field.name for field in fields(TrainingArguments)}
    dropped = make_dataclass("Dropped", [(name, *rest) for name, rest in DROPPED.items() if name not in known])
    parser = HfArgumentParser((Options, TrainingArguments, dropped), description=__doc__)
    flags = sys.argv[1:]
    if flags and flags[0].endswith((".json", ".yaml", ".yml")):
        if len(flags) > 1:
            parser.error("give one file of settings, or flags, not both")
        written = yaml.safe_load(Path(flags[0]).read_text(encoding="utf-8-sig").expandtabs())  # JSON is YAML too
        for key, value in written.items():
            if isinstance(value, str) and re.fullmatch(r"[\d.]+e[-+]?\d+", value, re.IGNORECASE):
                written[key] = float(value)  # to YAML, 5e-5 is a string
        written.setdefault("eval_strategy", written.get("evaluation_strategy") or "no")
        options, args, old = parser.parse_dict(written)
    else:
        flags = [flag.replace("--evaluation_strategy", "--eval_strategy") for flag in flags]
        options, args, old = parser.parse_args_into_dataclasses(flags)
    if not (options.dataset_name or options.train_file):
        parser.error("set dataset_name or train_file")
    args.warmup_steps = args.warmup_steps or getattr(old, "warmup_ratio", 0)  # below 1 it is a share
    return options, args, {**vars(args), **vars(old)}["overwrite_output_dir"]


def load_model(options):
    hub = {name: getattr(options, name) for name in ("cache_dir", "token", "trust_remote_code")}
    hub["revision"] = options.model_revision
    name = options.model_name_or_path
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer_name or name, **hub)
    if options.config_name or name:
        config = AutoConfig.from_pretrained(options.config_name or name, **hub)
    else:
        config = AutoConfig.for_model(options.model_type)
    if options.config_overrides:
        config.update_from_string(options.config_overrides)
    if name:
        dtype = options.dtype or options.torch_dtype or "float32"
        model = AutoModelForCausalLM.from_pretrained(name, config=config, torch_dtype=dtype, **hub)
    else:
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=options.trust_remote_code)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


def file_source(path, options):
    if not path.endswith(".txt"):
        return {"paths": [path]}
    return {"paths": [path], "document_per": "line", "text": "{{ text }}\n" if options.keep_linebreaks else "text"}


def at_most(count, read):
    """The rows that `read` gives, but no more than `count`. On its own, num_rows would repeat rows to reach it."""
    rows = read()
    return read(num_rows=count) if count and count < len(rows) else rows


def rows_of_run(epoch_rows, args):
    """max_train_samples counts the rows of an epoch, but num_rows those of the run, which is then one long epoch."""
    if not epoch_rows or args.max_steps > 0:
        return None
    steps = math.ceil(epoch_rows / (args.train_batch_size * args.gradient_accumulation_steps * args.world_size))
    for name in ("eval", "save", "logging"):
        if (strategy := getattr(args, f"{name}_strategy")) == "epoch":
            setattr(args, f"{name}_strategy", type(strategy)("steps"))
            setattr(args, f"{name}_steps", steps)
    epochs, args.num_train_epochs = args.num_train_epochs, 1
    return math.ceil(epoch_rows * epochs)


def load_rows(options, args, tokenizer, positions):
    """The train rows, and the validation rows if there is to be an evaluation."""
    folder = Path(options.prebake_dir or Path(args.output_dir, "_prebake"))
    longest = tokenizer.model_max_length
    block_size = options.block_size or (longest if longest <= positions else min(1024, positions))
    recipe = {"tokenizer": tokenizer, "kind": "text", "seq_len": min(block_size, longest), "seed": args.seed}
    recipe |= {"packing": "concat", "attend_across": True}
    workers = options.preprocessing_num_workers

    if options.dataset_name:
        source = {"dataset": options.dataset_name, "config": options.dataset_config_name}
        held_out = {**source, "split": "validation"}
    else:
        source = file_source(options.train_file, options)
        held_out = options.validation_file and file_source(options.validation_file, options)
    validation = None
    if held_out:
        try:
            own = prebake.prepare({**recipe, "sources": [held_out]}, folder / "validation", workers=workers)
            validation = partial(own.rows, shuffle=False)
        except prebake.UsageError as error:
            if 'no split "validation"' not in str(error):
                raise

    recipe |= {"sources": [source], "validation": 0 if validation else options.validation_split_percentage / 100}
    if options.streaming:
        read = partial(prebake.stream, recipe, folder / "train", workers=workers)
        train = read(num_rows=rows_of_run(options.max_train_samples, args))
    else:
        read = prebake.prepare(recipe, folder / "train", workers=workers).rows
        train, count = read(), options.max_train_samples
        if count and count < len(train):
            train = read(num_rows=rows_of_run(count, args))
    if not args.do_eval:
        return train, None
    return train, at_most(options.max_eval_samples, validation or partial(read, split="validation"))


def main():
    options, args, start_anew = read_settings()
    if options.token:
        os.environ["HF_TOKEN"] = options.token  # which is where prebake looks for it
    set_seed(args.seed)
    model, tokenizer = load_model(options)
    positions = getattr(model.config, "max_position_embeddings", None) or 1024
    train, validation = load_rows(options, args, tokenizer, positions)
    kwargs = prebake.hf.trainer_kwargs(train, args, validation=validation)
    trainer = Trainer(model=model, processing_class=tokenizer, **kwargs)

    if args.do_train:
        last = None if start_anew else get_last_checkpoint(args.output_dir)
        metrics = trainer.train(resume_from_checkpoint=args.resume_from_checkpoint or last).metrics
        trainer.save_model()
        trainer.save_state()
        trainer.save_metrics("train", metrics)
    if args.do_eval:
        metrics = trainer.evaluate()
        metrics["perplexity"] = math.exp(min(metrics["eval_loss"], 700))
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)
    if args.push_to_hub:
        trainer.push_to_hub()


if __name__ == "__main__":
    main()
