from prebake.runtime import lease
from tests.support import wait_until


def test_a_lease_that_was_never_written_to_expires_too(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.3)
    (tmp_path / "build.lease").touch()
    waiting = lease.Lease(str(tmp_path / "build.lease"))
    assert not waiting.take()
    wait_until(waiting.take, 10)
    waiting.release()
