"""What has been released cannot be taken back: these lists may only grow."""

import importlib
import inspect
import operator
import re

import pytest

import prebake
from prebake.cli import COMMANDS, command_parser
from prebake.recipe.load import TOP_KEYS
from prebake.recipe.schema import Source
from tests.support import ROOT

NAMES = {
    "prebake": [
        "Batches",
        "DataError",
        "Dataset",
        "Document",
        "Image",
        "Origin",
        "PrebakeError",
        "Rows",
        "Run",
        "Skip",
        "StorageError",
        "UsageError",
        "follow",
        "open",
        "prepare",
        "stream",
    ],
    "prebake.torch": ["Batch", "Collator", "Loader", "Meter"],
    "prebake.hf": ["adapt", "trainer_kwargs"],
    "prebake.torchtune": ["dataset"],
}
SIGNATURES = {
    "prepare": "(recipe, out, *, workers=None, executor='local', **settings)",
    "open": "(path, *, cache=None, cache_limit=None, version=None)",
    "stream": "(recipe, cache, *, split='train', cache_limit=None, workers=None, **settings)",
    "follow": "(out, *, split='train', cache=None, cache_limit=None, timeout=600.0, **row_settings)",
    "Dataset.rows": "(split='train', source=None, weights=None, **row_settings)",
    "Dataset.documents": "(source=None, split='train')",
    "Dataset.info": "(global_batch_size=None, *, weights=None, world_size=None, **row_settings)",
    "Dataset.save_tokenizer": "(folder)",
    "Rows.save_tokenizer": "(folder)",
    "Rows.origins": "(index)",
    "Rows.info": "(global_batch_size=None, *, world_size=None)",
    "Batches": (
        "(rows, global_batch_size, micro_batch_size=None, rank=None, world_size=None, *, drop_last=None, "
        "flatten=False, pad_to_multiple=None, shift_labels=False, prefetch=8, balance=True)"
    ),
    "torch.Loader": (
        "(rows, global_batch_size, micro_batch_size=None, rank=None, world_size=None, *, drop_last=None, "
        "flatten=False, pad_to_multiple=None, prefetch=8, pin_memory=True, shift_labels=False, model=None, "
        "probe=True, mesh=None, balance=True)"
    ),
    "torch.Loader.state_dict": "()",
    "torch.Loader.load_state_dict": "(state, *, allow_changes=False)",
    "torch.Loader.skip": "(steps)",
    "torch.Collator": "(rows, *, flatten=False, pad_to_multiple=None, shift_labels=False, model=None, probe=True)",
    "torch.Batch.to": "(device, non_blocking=None)",
    "torch.Meter": "(batches)",
    "torch.Meter.read": "()",
    "hf.trainer_kwargs": (
        "(data, args, *, validation=None, callbacks=None, probe=True, allow_changes=False, balance=True)"
    ),
    "torchtune.dataset": (
        "(tokenizer, *, path=None, packed=False, split='train', cache=None, cache_limit=None, "
        "train_on_input=False, **settings)"
    ),
}
FLAGS = {
    "prepare": (
        "-o --output --workers --executor --part --json --max-seq-length --max_seq_length "
        "--dataset-text-field --dataset_text_field --response-template --response_template "
        "--instruction-template --instruction_template"
    ),
    "info": "--world-size --global-batch-size --json",
    "show": (
        "-n --source --held-out --json --row --step --state --random --search --dropped --sort --lowest "
        "--global-batch-size "
        "--max-seq-length --max_seq_length --dataset-text-field "
        "--dataset_text_field --response-template --response_template --instruction-template "
        "--instruction_template"
    ),
    "report": "--world-size -o --output --global-batch-size",
    "verify": "--retokenize --transform-args --workers",
    "export": "--to -o --output --split --source --rows --drop-masks --origins",
    "clean": "--dry-run --keep --old-versions",
    "kubeflow": (
        "-o --output --name --job --namespace --secret --service-account --runtime --kubeflow-version "
        "--dataset-uri --download --model-uri --region --tokens --claim --storage --storage-class --read-write-many "
        "--runtime-only --image --parts --cpus --memory --group --follow --trainer-image --script "
        "--torchtune --args --nodes --gpus --max-seq-length --max_seq_length --dataset-text-field "
        "--dataset_text_field --response-template --response_template --instruction-template "
        "--instruction_template"
    ),
}
KEYS = (
    "add_special_tokens attend_across by chat_template chosen completion config dataset decontaminate dedupe "
    "dedupe_threshold delimiter document_per encoding end_token engine epoch_end epochs exclude fetch_images format "
    "id ignore image_folder images input_ids instruction_marker keep kind labels limit max_bad_records "
    "max_record_size max_tokens messages min_tokens mix_by name num_rows on_error overlong packing parse_tokens paths "
    "prepared processor_args prompt quoting rejected repeat response_marker revision seed seq_len share_prefixes "
    "shuffle shuffle_window source special_tokens split stages stride template_args text tokenizer train train_on "
    "transform transform_args transform_files truncate unit_size validation validation_by validation_paths version "
    "weight weights where "
)


@pytest.mark.parametrize("module", NAMES)
def test_the_public_names_are_pinned_and_in_the_manual(module):
    assert sorted(importlib.import_module(module).__all__) == NAMES[module]
    manual = (ROOT / "docs/reference.md").read_text()
    assert [name for name in NAMES[module] if not re.search(rf"`({module}\.)?{name}[`(]", manual)] == []


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_arguments_are_pinned(name):
    given = inspect.signature(operator.attrgetter(name)(prebake)).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in given if parameter.name != "self"]
    assert str(inspect.Signature(bare)) == SIGNATURES[name]


@pytest.mark.parametrize("command", COMMANDS)
def test_the_flags_are_pinned(command):
    recipe_flags = {"help", *(f"setting.{key}" for key in TOP_KEYS)}
    actions = [action for action in command_parser(command)._actions if action.dest not in recipe_flags]
    assert sorted(flag for action in actions for flag in action.option_strings) == sorted(FLAGS[command].split())


@pytest.mark.parametrize("command", ["prepare", "show", "kubeflow"])
def test_every_recipe_key_is_a_flag(command):
    flags = {flag for action in command_parser(command)._actions for flag in action.option_strings}
    assert {"--" + key.replace("_", "-") for key in TOP_KEYS} | {"--add_special_tokens"} <= flags


def test_the_help_of_prepare_starts_with_the_common_flags_and_lists_all(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = command_parser("prepare").format_help()
    assert all(flag in "".join(text.splitlines()[:20]) for flag in ("--output", "--tokenizer", "--seq-len"))
    assert [key for key in TOP_KEYS if "--" + key.replace("_", "-") not in text] == []


def test_the_attributes_of_an_origin_are_pinned():
    origin = prebake.Origin("web", "a.jsonl", 3)
    assert [name for name in dir(origin) if name[0] != "_"] == ["file", "id", "line", "offset", "source"]


def test_the_attributes_of_an_image_are_pinned():
    image = prebake.Image(0, 4, 64, 48, b"")
    assert [name for name in dir(image) if name[0] != "_"] == ["data", "height", "open", "start", "stop", "width"]


def test_the_recipe_keys_are_pinned():
    assert sorted({*TOP_KEYS, *Source.__struct_fields__} - {"guessed"}) == KEYS.split()
