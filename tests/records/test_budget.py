"""A template cannot run for ever or fill the memory, whichever of the three kinds of template it is."""

import tracemalloc

import pytest

from prebake import UsageError
from prebake.errors import BadRecord
from prebake.fms.handlers import compile_jinja, render_jinja
from prebake.records import budget
from tests.records.chat.chats import chatml, reply, user
from tests.records.helpers import encode
from tests.support import SMOL

ENDLESS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}",
]
HUGE = [
    "{{ 'a' * 10**11 }}",
    "{{ ([1] * 10**11) | length }}",
    "{{ 'a' | center(10**11) }}",
    "{{ 'a'.ljust(10**11) }}",
    "{{ ('a' * 10**6).replace('a', 'a' * 10**6) }}",
    "{{ range(99999) | join('a' * 10**6) }}",
    "{% set ns = namespace(s='a') %}{% for n in range(50) %}{% set ns.s = ns.s + ns.s %}{% endfor %}",
    "{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f('a') }}",
    "{% set s = 'a' * 10**6 %}{% for n in range(99999) %}{{ s ~ n }}{% endfor %}",
    "{% set s = 'a' * 10**6 %}{% set t %}{% for n in range(99999) %}{{ s }}{% endfor %}{% endset %}",
    "{{ 'a' * 2000 }}",
]


def as_field(code):
    return encode([{"text": "go"}], text="{{ text }}" + code, max_record_size=1000)


def as_chat_template(code):
    template = chatml() + "{% if messages[0].content == 'go' %}" + code + "{% endif %}"
    return encode([{"messages": [user("go"), reply("Yes")]}], SMOL, chat_template=template, max_record_size=1000)


def as_fms_template(code):
    return render_jinja(compile_jinja(code, False, False), {}, {})


@pytest.mark.parametrize("use", [as_field, as_chat_template, as_fms_template])
@pytest.mark.parametrize("code", ENDLESS)
def test_a_template_that_does_not_end_stops_the_run(monkeypatch, use, code):
    monkeypatch.setattr(budget, "SECONDS", 0)
    with pytest.raises(UsageError, match="seconds, which is the limit"):
        use(code)


@pytest.mark.parametrize("use", [as_field, as_chat_template])
@pytest.mark.parametrize("code", HUGE)
def test_a_text_past_max_record_size_is_a_bad_record_before_it_fills_the_memory(use, code):
    use("")  # loads the tokenizer
    tracemalloc.start()
    try:
        ((_, error),) = use(code).rejects
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    assert (error.cause, "--max-record-size" in error.way_out) == (
        "the template makes more than 1 kB of this record",
        True,
    )


def test_huge_numbers_and_fms_templates_are_refused_too():
    assert "too large" in as_field("{{ 9 ** (9 ** 9) }}").rejects[0][1].cause
    with pytest.raises(BadRecord, match="more than 128 MiB"):
        as_fms_template(HUGE[0])


def test_a_text_of_exactly_the_limit_passes():
    assert not as_field("{{ 'é' * 499 }}").rejects
    assert as_field("{{ 'é' * 500 }}").rejects
