"""torchtitan and JAX, which share an environment."""

import json
import re

import numpy as np
import pytest

import prebake
from tests import forks
from tests.support import ROOT, python_of

pytestmark = pytest.mark.slow
HERE = ROOT / "tests/torchtitan"


def output_of(folder, *command, ranks=None):
    place = {"cwd": folder, "python": python_of("torchtitan"), "imports": forks.TORCH}
    return forks.output_of(*command, ranks=ranks, **place, TORCHDYNAMO_DISABLE="1", JAX_PLATFORMS="cpu")


def test_torchtitan_has_the_loss_of_documents_alone_as_it_resumes_into_and_out_of_context_parallelism(folder):
    output_of(folder, HERE / "training.py", ranks=2)
    theirs, alone = json.loads((folder / "losses.json").read_text())
    assert theirs == pytest.approx(alone, abs=1e-5)


def test_torchtitans_loader_resumes_on_other_ranks_and_refuses_what_it_cannot_train(folder):
    output_of(folder, HERE / "loader.py", ROOT / "tests/golden/recorded")


def loss_alone(weights, documents):
    """The example's model in NumPy, on one document at a time."""
    losses = []
    for ids, prompt in documents:
        x = weights["tokens"][ids].astype(float) + weights["positions"][: len(ids)]
        query, key, value = np.einsum("tw,swhd->shtd", x, weights["qkv"])
        attention = np.tril(np.exp(query @ key.swapaxes(1, 2) / np.sqrt(key.shape[-1])))
        x += np.hstack(attention / attention.sum(-1, keepdims=True) @ value)
        odds = np.exp(x @ weights["tokens"].T)
        losses += [-np.log(odds[at - 1, ids[at]] / odds[at - 1].sum()) for at in range(prompt, len(ids))]
    return np.mean(losses)


def test_the_jax_example_resumes_with_the_loss_of_documents_alone(folder):
    def train(steps):
        example = [ROOT / "examples/jax_train.py", "--data=data", "--out=jax", f"--steps={steps}"]
        said = output_of(folder, *example)
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+)  loss (\S+)", said)}

    before = train(10)
    weights = dict(np.load(folder / "jax/checkpoint.npz"))
    after = train(12)
    assert [*before, *after] == list(range(12))
    assert after[10] < before[0]

    rows, documents = prebake.open(folder / "data").rows(epochs=2), json.loads((folder / "documents.json").read_text())
    step = [documents[origin.line - 1] for number in range(40, 44) for origin in rows.origins(number)]
    assert len(step) > 4
    assert after[10] == pytest.approx(loss_alone(weights, step), abs=1e-5)
