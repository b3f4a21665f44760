import glob
import itertools

from prebake.files.addresses import matches


def test_patterns_match_what_they_match_on_a_disk(tmp_path):
    folders = [path for depth in range(3) for path in itertools.product(("a", "ab", ".a"), repeat=depth)]
    paths = [(*folder, name) for folder in folders for name in ("a.txt", ".txt")]
    for path in paths:
        tmp_path.joinpath(*path[:-1]).mkdir(parents=True, exist_ok=True)
        tmp_path.joinpath(*path).touch()
    for length in (1, 2, 3):
        for parts in itertools.product(("**", "*", "a", ".*", "[a]?*"), repeat=length):
            found = {tuple(p.split("/")) for p in glob.glob("/".join(parts), root_dir=tmp_path, recursive=True)}
            assert {path for path in paths if matches(path, parts)} == found.intersection(paths), parts


def test_many_double_stars_do_not_multiply_the_work():
    assert not matches(["a"] * 200, ["**"] * 200 + ["b"])
