import os
import signal
import subprocess
import sys
import time

import pytest

from jostle.engine.storage import checkpoint
from jostle.engine.storage.termination import unwinding_on_sigterm

pytestmark = pytest.mark.slow

ENDLESS_RUN = """
import sys, jostle
from jostle.engine.core import array_store
from jostle.engine.storage.checkpoint import Checkpointer
from support import linear

def tell(now):
    if now.unbroken[0] < 0.7:
        print("broken", flush=True)

array_store.CHUNK_BYTES, Checkpointer.due, case = 1, False, linear()
threat, options = jostle.Linf(), {"attack": jostle.PGD(5, 10**9), "out": sys.argv[1] or None}
jostle.evaluate(case.model, case.x, case.y, threat, case.radii(threat)[1], progress=tell, **options)
"""


def end_a_run(out, number, temporary):
    """Sends a signal to all the processes of a run, once it has written some inputs."""
    temporary.mkdir()
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(temporary)}
    command = [sys.executable, "-c", ENDLESS_RUN, out]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdout.readline() == b"broken\n"
            os.killpg(process.pid, number)
            assert process.wait(60) == -number
        finally:
            process.kill()


@pytest.mark.parametrize("out", ["", "memory://run"])
def test_sigkill_leaves_nothing_in_the_temporary_folder(out, tmp_path):
    end_a_run(out, signal.SIGKILL, tmp_path / "tmp")
    deadline = time.monotonic() + 20
    while any((tmp_path / "tmp").iterdir()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list((tmp_path / "tmp").iterdir())


def test_sigterm_saves_progress_and_still_ends_the_process(tmp_path):
    end_a_run(str(tmp_path / "run"), signal.SIGTERM, tmp_path / "tmp")
    state = checkpoint.read_state(tmp_path / "run")
    assert sum(segment.load().found.sum() for segment in state.segments) >= 18
    assert not list(tmp_path.glob("run/arrays-*"))


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_a_users_handler_is_kept(handler):
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with unwinding_on_sigterm():
            assert (signal.getsignal(signal.SIGTERM) is handler) == (handler is not signal.SIG_DFL)
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)
