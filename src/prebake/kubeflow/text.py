"""Write users' text so that neither a YAML reader nor the kubelet takes it for anything else."""

import re
from typing import Any

import yaml


def literal(word: str) -> str:
    """Escape a command, an argument or a variable, in which the kubelet would expand $(NAME) and turn $$ into $."""
    return word.replace("$", "$$")


def to_yaml(*documents: Any) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1 << 20)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # kubectl takes y, n, 1e3 and 0o7 for booleans and numbers, where PyYAML sees no need for quotes.
    style = "|" if "\n" in text else '"' if re.fullmatch(r"[yYnN]|[-+.]*\d[\da-fA-FoOxX_.+-]*", text) else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent)
