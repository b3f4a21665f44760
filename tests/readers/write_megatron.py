"""Run in the readers' environment: megatron-core writes the documents of documents.json, each a list of sentences."""

import json
import os
import sys
from itertools import chain
from pathlib import Path

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

os.chdir(sys.argv[1])
documents = json.loads(Path("documents.json").read_text())
for name, dtype in (("narrow", np.uint16), ("wide", np.int32), ("long", np.int64)):
    builder = IndexedDatasetBuilder(f"{name}.bin", dtype)
    for sentences in documents:
        builder.add_document([*chain(*sentences)], list(map(len, sentences)))
    builder.finalize(f"{name}.idx")

builder = IndexedDatasetBuilder("merged.bin", np.uint16)
builder.add_index("narrow")
builder.add_index("narrow")
builder.finalize("merged.idx")

builder = IndexedDatasetBuilder("multimodal.bin", np.uint16, multimodal=True)
builder.add_document([1, 2, 3], [1, 2], [0, 1])
builder.finalize("multimodal.idx")
