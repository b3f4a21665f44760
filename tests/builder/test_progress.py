"""What a build says of its pace, on a clock that the test moves."""

import time
from types import SimpleNamespace

from prebake.builder import progress


def test_a_long_wait_for_the_first_unit_does_not_count_toward_the_time_left(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, strftime=time.strftime, gmtime=time.gmtime)
    monkeypatch.setattr(progress, "time", clock)
    with progress.Progress(100) as shown:
        for clock.now in range(60, 71):  # after a minute, one of the hundred units is done each second
            shown.advance(1, 0)
    _, line = capsys.readouterr().err.splitlines()
    assert "11% of" in line and line.endswith("0:01:29 left")
