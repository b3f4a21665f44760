"""Preparing chats with loss masks, as whole processes, beside transformers and TRL."""

import json
import random

from measure import PREBAKE, SMOL, beside_peers, driver_share, options, row, table

CHATS = 50_000
# The peers can mask only by generation tags. prebake gets SmolLM2's own template, which has none.
TAGGED = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


def write_chats(work):
    """A system message and one to four exchanges, cut from the corpus: about 2 kB a chat."""
    rng, path = random.Random(0), work / "chats.jsonl"
    with (work / "corpus.jsonl").open() as lines:
        text = "".join(json.loads(line)["text"] for line, _ in zip(lines, range(30_000), strict=False))
    at = 0
    with path.open("w") as file:
        for _ in range(CHATS):
            messages = [{"role": "system", "content": "You are a careful assistant."}]
            for role, longest in [("user", 300), ("assistant", 1000)] * rng.randint(1, 4):
                start, at = at, at + rng.randint(40, longest)
                messages.append({"role": role, "content": text[start:at].strip() or "Go on."})
            file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")
    (work / "tagged.jinja").write_text(TAGGED)
    return path


def main():
    work = options(__doc__).parse_args().work.resolve()
    chats, out = write_chats(work), work / "scratch"
    prepare = [*PREBAKE, "prepare", chats, "--tokenizer", SMOL, "-o", out]
    ours, peers = beside_peers(prepare, ("apply_chat_template", "trl"), chats, SMOL, out)
    table(f"{CHATS:,} chats, {chats.stat().st_size / 1e6:.0f} MB", "Seconds", "Chats a second", "prebake's lead")
    row("prebake", f"{ours.seconds:.1f}", f"{CHATS / ours.seconds:,.0f}", "")
    for peer, (seconds, *_) in peers.items():
        row(peer, f"{seconds:.1f}", f"{CHATS / seconds:,.0f}", f"{seconds / ours.seconds:.1f}×")
    print("\nThe work of the driver, which is serial:", driver_share(chats, SMOL, out))


if __name__ == "__main__":
    main()
