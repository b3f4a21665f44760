"""How the builder of a shared cache asks the other machines that read from it for help."""

import msgspec

from prebake import files
from prebake.runtime.liveness import this_machine
from prebake.store.folder import WORK
from prebake.store.sealed import read_json

OFFER = f"{WORK}/stream-offer.json"


class Offer(msgspec.Struct, frozen=True):
    """A file that exists while the builder has readers on other machines. It lists the tasks that they may build."""

    machine: str  # the builder's
    inputs: str  # as in a Stream
    claims: str = ""  # the key under which these tasks are claimed
    tasks: tuple[int, ...] = ()


def offer_for(cache: str, inputs: str) -> Offer | None:
    """The offer of a builder on another machine, if it is about these inputs."""
    offer = read_json(files.join(cache, OFFER), Offer)
    return offer if offer and offer.inputs == inputs and offer.machine != this_machine() else None
