"""Build the benchmark corpus: about 208 MB of real, unrepeated text from Debian 12 packages.

    apt-get update && python benchmarks/make_corpus.py WORK

Writes corpus.jsonl, corpus.parquet, topics.txt (each document's package) and corpus.json (the package versions, which
decide the bytes). Lines of 40 characters or more appear once only.
"""

import gzip
import hashlib
import html
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

PACKAGES = {  # name: (paths to take, most bytes)
    "linux-doc-6.1": (r"/Documentation/.*\.(rst|txt|yaml)(\.gz)?$", 40e6),
    "python3.11-doc": (r"_sources/.*\.txt$", 20e6),
    "dict-gcide": (r"\.dict\.dz$", 35e6),
    "dict-wn": (r"\.dict\.dz$", 25e6),
    "perl-doc": (r"\.pod$", 20e6),
    "debian-handbook": (r"\.html$", 25e6),
    "postgresql-doc-15": (r"\.html$", 20e6),
    "manpages-ja": (r"/man/.*\.gz$", 12e6),
    "manpages-zh": (r"/man/.*\.gz$", 12e6),
    "manpages-ru": (r"/man/.*\.gz$", 12e6),
    "manpages-de": (r"/man/.*\.gz$", 12e6),
    "fortunes-ru": (r"/fortunes/ru/[^.]+$", 5e6),
    "fortunes-zh": (r"/fortunes/[^.]+$", 5e6),
    "golang-1.19-src": (r"\.go$", 25e6),
    "libpython3.11-testsuite": (r"\.py$", 20e6),
}


def unpack(package, folder):
    if not list(folder.glob(f"{package}_*.deb")):
        subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True)
    deb = max(folder.glob(f"{package}_*.deb"))
    if not (folder / package).exists():
        subprocess.run(["dpkg", "-x", deb, folder / package], check=True)
    return deb.name


def text_of(path):
    data = path.read_bytes()
    text = (gzip.decompress(data) if path.suffix in (".gz", ".dz") else data).decode("utf-8", "ignore")
    if path.suffix == ".html":
        text = re.sub(r"</(p|div|h\d|li|tr)>", "\n", text)
        text = re.sub(r"\n\s*\n\s*", "\n\n", html.unescape(re.sub(r"<[^>]*>", "", text)))
    return text


def documents_of(paths, most_bytes, rng, seen):
    """Runs of lines, from 1 to 20 kB long."""
    total = 0
    for path in paths:
        kept, size, target = [], 0, 1000 * 20 ** rng.random()
        lines = text_of(path).splitlines(keepends=True)
        for number, line in enumerate(lines, 1):
            if total >= most_bytes:
                break
            if len(key := line.strip()) < 40 or key not in seen:
                seen.add(key)
                kept.append(line)
                size += len(line.encode())
            if size >= target or (number == len(lines) and size >= 500):
                yield "".join(kept)
                total += size
                kept, size, target = [], 0, 1000 * 20 ** rng.random()


def main(work):
    debs = work / "debs"
    debs.mkdir(parents=True, exist_ok=True)
    rng, seen, topics, versions = random.Random(0), set(), {}, []
    for package, (pattern, most_bytes) in PACKAGES.items():
        versions.append(unpack(package, debs))
        paths = [path for path in sorted((debs / package).rglob("*")) if path.is_file() and not path.is_symlink()]
        paths = [path for path in paths if re.search(pattern, str(path.relative_to(debs)))]
        rng.shuffle(paths)
        for document in documents_of(paths, most_bytes, rng, seen):
            topics.setdefault(document, package)
    texts = list(topics)
    rng.shuffle(texts)
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()
    (work / "corpus.jsonl").write_bytes(lines)
    (work / "topics.txt").write_text("".join(topics[text] + "\n" for text in texts))
    pq.write_table(pa.table({"text": texts}), work / "corpus.parquet", row_group_size=1000)
    facts = {"documents": len(texts), "sha256": hashlib.sha256(lines).hexdigest(), "packages": versions}
    (work / "corpus.json").write_text(json.dumps(facts, indent=1))
    print(json.dumps(facts, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
