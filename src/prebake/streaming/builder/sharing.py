"""Machines that share a cache share its tasks. One builder leads, and each other machine has a helper."""

import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from prebake import files
from prebake.builder.claims import HelpersClaims, LeadersClaims
from prebake.builder.plan import Plan
from prebake.builder.queue import TaskQueue
from prebake.builder.rejects import Rejected
from prebake.builder.unit import UnitBuilder
from prebake.errors import PrebakeError
from prebake.identity import canonical
from prebake.runtime.processes import this_machine
from prebake.streaming.requests import OFFER, Offer, ReaderRegistry, ReaderStatus, offer_for

_POLL_SECONDS = 0.05
_READERS_SECONDS = 1.0


class Offers:
    """Lets the leading builder offer tasks to the helpers."""

    def __init__(self, cache: str, inputs: str) -> None:
        self.wanted = False  # set only once the empty offer is written, since another thread then writes the next
        self._cache, self._empty = cache, Offer(this_machine(), inputs)
        self.withdraw()  # that of a builder that died

    def invite(self, readers: Iterable[ReaderStatus]) -> None:
        """Have the readers on other machines start their helpers, if there are any such."""
        if not self.wanted and any(reader.machine != self._empty.machine for reader in readers):
            self._write(self._empty)
            self.wanted = True

    @contextmanager
    def offered(self, tasks: Sequence[int]) -> Iterator[LeadersClaims]:
        offer = replace(self._empty, claims=os.urandom(8).hex(), tasks=tuple(tasks))
        with LeadersClaims(self._cache, offer.claims) as claims:
            self._write(offer)
            try:
                yield claims
            finally:
                self._write(self._empty)

    def withdraw(self) -> None:
        files.remove(files.join(self._cache, OFFER))

    def _write(self, offer: Offer) -> None:
        files.write(files.join(self._cache, OFFER), [canonical(offer)])


def help_leader(cache: str, plan: Plan, inputs: str, workers: int | None) -> None:
    """Build offered tasks for as long as this machine has readers. That runs in a thread, so that it ends with them."""
    helping = threading.Thread(target=_take_offers, args=(cache, plan, inputs, workers), daemon=True)
    helping.start()
    registry = ReaderRegistry(cache)
    while helping.is_alive() and any(reader.machine == this_machine() for reader in registry.present().values()):
        helping.join(_READERS_SECONDS)


def _take_offers(cache: str, plan: Plan, inputs: str, workers: int | None) -> None:
    taken = None
    try:
        with TaskQueue(UnitBuilder(plan.settings, cache), "local", workers) as queue:
            while offer := offer_for(cache, inputs):
                if offer.tasks and offer != taken:
                    taken = offer
                    with HelpersClaims(cache, offer.claims, lambda: True) as claims:
                        list(queue.draw(plan.tasks, offer.tasks, claims))
                time.sleep(_POLL_SECONDS)
    except Rejected:
        pass  # the leader takes that task over, and tells the readers of the record
    except PrebakeError as error:
        logging.getLogger("prebake").warning(f"This machine leaves the stream's building to the others: {error}")
