import numpy as np
import pytest
import torch
from transformers import AutoProcessor
from trl import SFTConfig, SFTTrainer

import prebake
from tests.forks import launch
from tests.images import families
from tests.images.families import image_chats, through_processor
from tests.support import kill_marked, sentences, write_jsonl

pytestmark = pytest.mark.slow


def on_two_ranks(dataset, folder, *arguments):
    folder.mkdir(exist_ok=True)
    try:
        ended = launch("-m", "tests.images.train", dataset, folder, *arguments, ranks=2, PREBAKE_TEST_MARK=str(folder))
    finally:
        kill_marked(folder)
    print(ended.stderr)
    return ended.statuses


def test_two_ranks_are_killed_and_resume_exactly(prepare, tmp_path):
    chats = write_jsonl(tmp_path / "chats.jsonl", image_chats(tmp_path, 30))
    text = write_jsonl(tmp_path / "text.jsonl", sentences(20))
    sources = [{"paths": [chats], "weight": 2}, {"paths": [text], "weight": 1}]
    rows = prepare({"sources": sources}, seq_len=200, overlong="cut").rows()[:16]
    assert any(bool(one["images"]) != bool(other["images"]) for one, other in zip(rows[::2], rows[1::2], strict=True))
    assert any(len(row["seq_lengths"]) > 1 and row["images"] for row in rows)
    assert on_two_ranks(tmp_path / "out", tmp_path / "unbroken") == [0, 0]
    assert on_two_ranks(tmp_path / "out", tmp_path / "killed", "loader") == [-9, -9]
    assert on_two_ranks(tmp_path / "out", tmp_path / "killed", "trainer") == [-9, -9]
    assert on_two_ranks(tmp_path / "out", tmp_path / "killed") == [0, 0]

    start = families.model("smolvlm").state_dict()
    for name in ("loader-0.pt", "loader-1.pt", "trainer-0.pt", "trainer-1.pt"):
        unbroken, resumed = (torch.load(tmp_path / run / name) for run in ("unbroken", "killed"))
        torch.testing.assert_close(resumed["weights"], unbroken["weights"], rtol=0, atol=0)
        if "losses" in resumed:
            assert resumed["losses"] == {step: unbroken["losses"][step] for step in range(3, 8)}
        else:
            assert resumed["resumed"].endswith("checkpoint-3")
            assert not any(torch.equal(start[key], resumed["weights"][key]) for key in start if "patch_emb" in key)


@pytest.mark.parametrize("family", ["smolvlm", "llava", "gemma3", "qwen2.5"])
@pytest.mark.parametrize("packing", ["best_fit", "none"])
def test_the_sft_trainers_loss_is_that_of_the_chats_alone(family, packing, prepare, tmp_path):
    records, real, model = image_chats(tmp_path, 6), families.processor(family), families.model(family)
    data = prepare(records, tokenizer=real, packing=packing, seq_len=400)
    total = 0.0
    for record, document in zip(records, data.documents(), strict=True):
        labels = torch.from_numpy(np.where(document.loss_mask, document.input_ids, -100))[None]
        total += (
            model(**through_processor(real, record, tmp_path), labels=labels).loss.item() * document.loss_mask.sum()
        )

    one_step = {"per_device_train_batch_size": len(data.rows()), "max_steps": 1}
    args = SFTConfig(str(tmp_path / "run"), use_cpu=True, bf16=False, report_to="none", save_strategy="no", **one_step)
    trainer = SFTTrainer(model=model, processing_class=real, **prebake.hf.trainer_kwargs(data, args))
    assert args.dataloader_num_workers
    assert trainer.train().training_loss == pytest.approx(total / data.info()["trained_tokens"], rel=1e-5)


def test_a_trainers_other_processor_is_warned_of_and_the_datas_can_be_saved(prepare, smolvlm, tmp_path, caplog):
    data = prepare(image_chats(tmp_path, 3), processor_args={"do_image_splitting": False})
    args = SFTConfig(str(tmp_path / "run"), use_cpu=True, bf16=False, report_to="none")
    real = AutoProcessor.from_pretrained(smolvlm)
    trainer = SFTTrainer(families.model("smolvlm"), processing_class=real, **prebake.hf.trainer_kwargs(data, args))
    assert "data in do_image_splitting" in caplog.text
    trainer.save_model(tmp_path / "model")
    data.save_tokenizer(tmp_path / "model")
    assert AutoProcessor.from_pretrained(tmp_path / "model").image_processor.do_image_splitting is False
