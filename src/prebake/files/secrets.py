"""Keep the passwords and signed queries of addresses apart from the addresses.

Where an address enters the program, `sealed` puts a token in the place of each secret part, and keeps the part here:

    https://me:pw@host/a.jsonl?sig=x   becomes   https://sealed-5d1c...@host/a.jsonl?sealed=90be...

So nothing that is later printed or written can hold a secret. Only a request, and a key that has always been made from
the whole address, use `unsealed`. Another process gets the secrets inside the pickle of whatever holds the address.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from typing import Any

from prebake.errors import UsageError, printable
from prebake.files.addresses import display, is_web, parse
from prebake.files.unstored import Handover, is_unstored

_TOKEN = re.compile(r"(?<=://)sealed-[0-9a-f]{24}(?=@)|(?<=\?)sealed=[0-9a-f]{24}")

secrets: dict[str, str] = {}  # by token; entries are only ever added


def sealed(url: str) -> str:
    """A remote address with tokens in the place of its login and its query. Sealing it again changes nothing."""
    if not (address := parse(url)):
        return url
    if address.has_broken_host:
        raise UsageError(
            f"{printable(display(url))} has no valid host and port.\n"
            "Write it like https://user:password@host/file, in quotes."
        )
    if address.login is not None and not is_web(url):
        raise UsageError(
            f"{printable(display(url))} was given with a user or a password, which only https:// and http:// take.\n"
            "Set the store's own variables instead, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or HF_TOKEN."
        )
    return str(address._replace(login=_token("sealed-", address.login), query=_token("sealed=", address.query)))


def unsealed(text: str, escape: Callable[[str], str] = str) -> str:
    """Text with its addresses as the user wrote them. `escape` spells a secret as the text needs, as for JSON."""
    return _TOKEN.sub(lambda token: escape(secrets.get(token[0], token[0])), text)


def without_secrets(text: str) -> str:
    """Text whose sealed addresses have lost their tokens, for a file that others may read."""
    return re.sub(r"(?<=://)sealed-[0-9a-f]{24}@|\?sealed=[0-9a-f]{24}", "", text)


def is_sealed(url: str) -> bool:
    """Whether an address holds a token. After `unsealed`, that means that its secret never reached this process."""
    return _TOKEN.search(url) is not None


def with_secrets(reduced: Any, values: Iterable[Any]) -> Any:
    """What `__reduce__` returns, extended so that the pickle also holds the secrets of the addresses among `values`.

    `reduced` is a function and its arguments. Each value is looked at if it is a string, or a tuple or list of them.
    An unstored file is handed over likewise.
    """
    each = (item for value in values for item in (value if isinstance(value, tuple | list) else (value,)))
    items = [item for item in each if isinstance(item, str)]
    needed = {token: secrets[token] for item in items if secrets for token in _TOKEN.findall(item) if token in secrets}
    unstored = [Handover(item) for item in items if is_unstored(item)]
    return (_restore, (needed, unstored, *reduced)) if needed or unstored else reduced


def _restore(needed: dict[str, str], _: Any, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    secrets.update(needed)
    return make(*arguments)


def _token(prefix: str, secret: str | None) -> str | None:
    """A token is the same in every process, so that ranks which were given the same address agree on it."""
    if not secret or re.fullmatch(f"{prefix}[0-9a-f]{{24}}", secret):
        return secret
    token = prefix + hashlib.blake2b(secret.encode(errors="surrogatepass"), digest_size=12).hexdigest()
    secrets[token] = secret
    return token
