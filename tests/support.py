"""What many tests need: tokenizers by name, small input files, and the command."""

import functools
import json
import random
import subprocess
import sys
from pathlib import Path

from tokenizers import Tokenizer

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2_END = 50256
ROOT = Path(__file__).parents[1]
PREBAKE = [sys.executable, "-m", "prebake"]

WORDS = ["tide", "harbour", "rope", "gull", "north", "lantern", "salt", "keel", "1742", "naïve", "港", "and", "the"]


@functools.cache
def reference(name):
    return Tokenizer.from_pretrained(name)


def sentences(count, seed=0, longest=60):
    """Distinct texts of varied length."""
    rng = random.Random(seed)
    return [f"Log {seed}.{i}: " + " ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for i in range(count)]


def write_jsonl(path, records):
    """A string stands for {"text": string}."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in records))
    return path


def run(*args, **options):
    return subprocess.run([*PREBAKE, *map(str, args)], capture_output=True, text=True, **options)
