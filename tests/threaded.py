"""Workers as threads of the test's own process, for tests of what is built rather than of who builds it.

A worker process spends half a second on imports and the tokenizer, which is ten times the work in most tests.
A test asks for the fixture `threaded_workers`, or for `threaded_builders` if it streams. Commands that are started
with `run` still get real processes. It needs no pytest, so that it also runs in the other environments.
"""

import pickle
import threading
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

from prebake import files
from prebake.builder.worker import attempt
from prebake.streaming.builder import __main__ as stream_builder
from prebake.tokenizer.reference import Reference

_references = {}


def sent(value):
    return pickle.loads(pickle.dumps(value))


class ThreadedWorker:
    """Stands in for a `WorkerProcess`. As there, the builder, each call and each answer arrive as copies."""

    def __init__(self, builder):
        self._builder = builder

    @classmethod
    def start(cls, builder):
        return cls(pickle.loads(builder))

    def call(self, channel, call):
        result, error = sent(attempt(sent(call), self._builder))
        if error:
            raise error
        return result

    def kill(self):
        pass

    def close(self):
        pass


def loaded_once(spec, spellings=None):
    key = (spec.key, str(spellings))
    if key not in _references:
        _references[key] = Reference(spec, spellings)
    return _references[key]


@contextmanager
def workers_on_threads():
    with (
        patch("prebake.builder.processes.WorkerProcess", ThreadedWorker),
        patch("prebake.builder.processes.head_start", lambda output, executor: nullcontext()),
        patch("prebake.tokenizer.engine.Reference", loaded_once),
        patch("prebake.tokenizer.engine._shared", {}),  # an engine remembers how much it has encoded
    ):
        yield


@contextmanager
def builders_on_threads():
    """The builders of streams end with the block, so the streams must not be read after it."""
    running = []

    def serve(lease, cache, *arguments):
        try:
            stream_builder.StreamBuilder(cache, *arguments).serve(lease)
            if not lease.lost:
                files.remove(files.join(cache, stream_builder.STATUS))
        finally:
            lease.release()

    def spawn(pickled, role):
        cache, *arguments = pickle.loads(pickled)
        assert role == "leader"
        if (lease := stream_builder.folder_lease(cache, "stream")).take():
            running.append((lease, threading.Thread(target=serve, args=(lease, cache, *arguments), daemon=True)))
            running[-1][1].start()

    try:
        with patch("prebake.streaming.client._spawn", spawn):
            yield
    finally:
        for lease, thread in running:
            lease.release()
            thread.join()
