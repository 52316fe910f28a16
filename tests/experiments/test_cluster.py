"""Real processes, joined over loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest

import jostle
from jostle.engine.search.scheduler import Scheduler
from jostle.engine.search.worker import Worker
from jostle.experiments import cli
from support import ROOT, bumpy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jostle.EvaluationWarning")]
RADII = [0.06, 0.1]
ATTACKS = {"pgd": jostle.PGD(4, 120), "auto": "auto"}


def evaluate_both(folder=None):
    model, x, y = bumpy()
    return {
        name: jostle.evaluate(
            model, x, y, jostle.L2(), RADII, attack=attack, out=folder and f"{folder}/{name}"
        )
        for name, attack in ATTACKS.items()
    }


@pytest.fixture
def launch():
    processes = []

    def start(script, *arguments, **variables):
        paths = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "tests/experiments"), *sys.path])
        environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": paths, **variables}
        command = [sys.executable, "-c", script, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, env=environment, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def finish(process, status=0):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == status, errors
    return output, errors


def test_one_device_eight_devices_and_two_hosts_agree(launch, tmp_path):
    # Several hosts replay a finished run from its saved progress, so the second call tests resuming.
    script = "import sys, test_cluster; [print(test_cluster.evaluate_both(sys.argv[1])) for _ in range(2)]"
    joined = f"import sys, jostle; jostle.join_hosts(sys.argv[2], 2, int(sys.argv[3])); {script}"
    address = free_address()
    hosts = [
        launch(joined, tmp_path / f"host{index}", address, index, JAX_NUM_CPU_DEVICES="2")
        for index in range(2)
    ]
    finish(launch(script, tmp_path / "eight", JAX_NUM_CPU_DEVICES="8"))
    first, second = (finish(host)[0].splitlines()[-1] for host in hosts)
    assert first == second
    assert not (tmp_path / "host1").exists()
    for name, alone in evaluate_both().items():
        assert 0 < alone.robust_accuracy(0.1) < alone.robust_accuracy(0.06)
        eight, two = (jostle.load_result(tmp_path / folder / name) for folder in ("eight", "host0"))
        assert [(each.cost.devices, each.cost.hosts) for each in (eight, two)] == [(8, 1), (4, 2)]
        for result in (eight, two):
            np.testing.assert_array_equal(result.verdicts.status, alone.verdicts.status)
            np.testing.assert_allclose(result.adversarial(0.1), alone.adversarial(0.1), atol=1e-4)
        # The hosts shared the work, and did not each do all of it.
        assert two.cost.passes - two.cost.idle < 1.3 * (alone.cost.passes - alone.cost.idle)


def test_hosts_agree_on_their_order_where_the_accelerators_have_another(launch):
    script = (
        "import sys, jax, jostle; from jostle.engine.search.hosts import Hosts; number = int(sys.argv[2]); "
        "jax.process_index = lambda *_: 1 - number; index = jostle.join_hosts(sys.argv[1], 2, number); "
        "print(index, Hosts.joined().gather(index))"
    )
    address = free_address()
    hosts = [launch(script, address, index) for index in range(2)]
    assert [finish(host)[0].splitlines()[-1] for host in hosts] == ["0 [0, 1]", "1 [0, 1]"]


@pytest.mark.parametrize(
    ("variables", "devices"),
    [
        ({"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "3"}, [0]),
        ({"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ({"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, None),
        ({"SLURM_LOCALID": "1"}, None),
    ],
)
def test_a_slurm_task_takes_the_gpus_that_it_can_see(variables, devices):
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch("jax.distributed.initialize") as initialize,
    ):
        assert jostle.join_hosts() == 0
    assert initialize.call_args.kwargs["local_device_ids"] == devices


def occupancy_on_600_survivors():
    """Returns auto's verdicts, the lanes' occupancy, and the fewest queries of any device in any round."""
    model, x, y = bumpy(760)
    rounds, advance, run_round = [], Worker._advance, Scheduler._run_round

    def counted(worker, max_steps):
        trip = advance(worker, max_steps)
        rounds[-1] = rounds[-1] + trip.queries
        return trip

    with (
        mock.patch.object(Worker, "_advance", counted),
        mock.patch.object(Scheduler, "_run_round", lambda *given: rounds.append(0) or run_round(*given)),
    ):
        result = jostle.evaluate(model, x, y, jostle.L2(), 0.04)
    least = min(int(np.min(queries)) for queries in rounds)
    return result.robust().tolist(), 1 - result.cost.idle / result.cost.passes, least


def test_auto_keeps_eight_devices_busy(launch):
    script = "import json, test_cluster; print(json.dumps(test_cluster.occupancy_on_600_survivors()))"
    robust, occupancy, least = json.loads(finish(launch(script, JAX_NUM_CPU_DEVICES="8"))[0])
    assert 550 < sum(robust) < 650
    assert least > 0
    assert occupancy >= 0.85
    assert robust == occupancy_on_600_survivors()[0]


def test_when_a_host_is_killed_the_other_says_so_and_the_run_resumes(launch, tmp_path):
    model, x, y = bumpy()
    np.savez(tmp_path / "data.npz", x=x, y=y)
    (tmp_path / "net.py").write_text("from support import bumpy\ndef build(): return bumpy()[0]\n")
    state, attack = tmp_path / "run/progress/state.safetensors", jostle.PGD(3000, 100)
    flags = [f"--model={tmp_path}/net.py:build", f"--data={tmp_path}/data.npz", "--norm=l2", "--eps=0.06"]
    flags += [
        "--attack=pgd",
        f"--steps={attack.steps}",
        f"--restarts={attack.restarts}",
        f"--out={tmp_path}/run",
    ]

    def pair():
        script = "import sys; from jostle.experiments.cli import main; sys.exit(main())"
        joining = [f"--coordinator_address={free_address()}", "--num_processes=2"]
        return [launch(script, "evaluate", *flags, *joining, f"--process_id={index}") for index in range(2)]

    for victim in (1, 0):
        before, hosts = state.exists() and state.stat().st_mtime_ns, pair()
        while (state.exists() and state.stat().st_mtime_ns) == before:
            assert hosts[0].poll() is None, hosts[0].communicate()
            time.sleep(0.02)
        hosts[victim].send_signal(signal.SIGKILL)
        errors = finish(hosts[1 - victim], status=2)[1]
        assert "the same command resumes it" in errors
        assert "Traceback" not in errors
    assert all("on 2 hosts" in finish(host)[0] for host in pair())
    resumed, alone = (
        jostle.load_result(tmp_path / "run"),
        jostle.evaluate(model, x, y, jostle.L2(), 0.06, attack=attack),
    )
    np.testing.assert_array_equal(resumed.verdicts.status, alone.verdicts.status)
    np.testing.assert_allclose(resumed.verdicts.margin, alone.verdicts.margin, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--process_id=1"], "together"),
        (["--coordinator_address=first", "--num_processes=2", "--process_id=1"], "HOST:PORT"),
    ],
)
def test_incomplete_flags_are_refused(flags, complaint, capsys):
    assert cli.main(["evaluate", *flags]) == 2
    assert complaint in capsys.readouterr().err
