import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
from distributed import Client, Security

from engine.errors import InputError
from engine.runs.gpus import Gpu
from engine.sweeps import cluster, cluster_settings
from engine.sweeps.cluster import connect_cluster
from engine.sweeps.cluster_settings import ClusterSettings, WorkerGpu
from engine.sweeps.executor import run_tasks
from engine.sweeps.task import FileInput, SweepTask

ONE_WORKER = ClusterSettings(workers=1, device="cpu")

# Loaded by every Python process of the test. It logs each address, and refuses any but loopback before it is used.
SOCKET_AUDIT_HOOK = """
import os, sys
def check_address(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        with open(os.environ["ADDRESSES"], "a") as file:
            print(os.getpid(), host, file=file)
        if host not in ("127.0.0.1", "::1"):
            raise PermissionError(host)
sys.addaudithook(check_address)
"""
ONE_TASK_SCRIPT = """
from pathlib import Path
from engine.sweeps.executor import run_tasks
from engine.sweeps.task import SweepTask
print("started")
(result,) = run_tasks([SweepTask("sample_tasks:echo_text", {"text": "a"})], Path("sweep"))
print(result.path.read_text())
"""


def test_local_cluster_uses_loopback_only(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SOCKET_AUDIT_HOOK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("ADDRESSES", str(tmp_path / "addresses"))
    (tmp_path / "script.py").write_text(ONE_TASK_SCRIPT)
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, timeout=120) == b"started\na\n"
    assert "started" not in (tmp_path / "sweep" / "workers.log").read_text()  # no worker reran the script
    processes, hosts = zip(*map(str.split, (tmp_path / "addresses").read_text().splitlines()), strict=True)
    assert len(set(processes)) == 2
    assert set(hosts) <= {"127.0.0.1", "::1"}


def list_listening_addresses(process):
    return {
        tuple(connection.laddr) for connection in process.net_connections() if connection.status == psutil.CONN_LISTEN
    }


def test_local_cluster_requires_its_credentials(tmp_path):
    initial_addresses = list_listening_addresses(psutil.Process())
    with connect_cluster(ONE_WORKER, tmp_path, 1) as local:
        local.client.wait_for_workers(1, timeout=120)
        ((worker, pid),) = local.client.run(lambda: psutil.Process().pid).items()
        addresses = [local.client.scheduler.address, worker]
        ports = (list_listening_addresses(psutil.Process()) - initial_addresses) | list_listening_addresses(
            psutil.Process(pid)
        )
        assert {f"tls://{host}:{port}" for host, port in ports} == set(addresses)  # so there is no dashboard
        assert {host for host, _ in ports} == {"127.0.0.1"}

        # Even a client that knows and trusts the cluster's certificate needs its key.
        other_security = Security.temporary()
        cluster_security = local.client.security
        keyless_security = Security(
            tls_ca_file=cluster_security.tls_ca_file,
            tls_client_cert=other_security.tls_client_cert,
            tls_client_key=other_security.tls_client_key,
        )
        for address, security in ((addresses[0].replace("tls", "tcp"), None), (addresses[0], keyless_security)):
            with pytest.raises(OSError):
                Client(address, security=security, timeout=1, set_as_default=False)
        with Client(addresses[0], security=cluster_security, set_as_default=False) as client:
            assert client.submit(abs, -3).result() == 3


@pytest.mark.parametrize(
    ("device", "mig_instances", "expected"),
    [
        ("auto", [], [WorkerGpu("cuda:0"), WorkerGpu("cuda:1")]),
        ("cuda:1", [], [WorkerGpu("cuda:1")]),
        ("cuda", ["MIG-a", "MIG-b"], [WorkerGpu("cuda:0", "MIG-a"), WorkerGpu("cuda:0", "MIG-b")]),
        ("cpu", [], []),
    ],
)
def test_gpus_follow_cuda_numbering(monkeypatch, device, mig_instances, expected):
    monkeypatch.setattr(cluster_settings, "list_gpus", lambda: [Gpu(index, "", "", 0, 1, 1) for index in range(4)])
    monkeypatch.setattr(cluster_settings, "list_visible_mig_instances", lambda: mig_instances)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)  # CUDA_VISIBLE_DEVICES hides the others
    settings = ClusterSettings(device=device)
    assert settings.local_gpus == expected
    assert settings.device_type == ("cuda" if expected else "cpu")


def test_each_worker_gets_its_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(ClusterSettings, "local_gpus", [WorkerGpu("cuda:1"), WorkerGpu("cuda:0", "MIG-a")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    with connect_cluster(ClusterSettings(), tmp_path, 10) as local:
        local.client.wait_for_workers(2, timeout=120)
        devices = local.client.run(lambda dask_worker: (dask_worker.device, os.environ["CUDA_VISIBLE_DEVICES"]))
    assert sorted(devices.values()) == [("cuda:0", "MIG-a"), ("cuda:1", "3,1")]


def test_running_cluster_is_joined_and_its_loss_is_reported(tmp_path):
    (tmp_path / "remote").mkdir()
    (tmp_path / "note").write_text("!")
    dask_command = [sys.executable, "-m", "dask"]
    scheduler_file = tmp_path / "scheduler.json"
    common_options = [
        "--scheduler-file",
        scheduler_file,
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    commands = [
        [*dask_command, "scheduler", *common_options, "--port", "0"],
        [*dask_command, "worker", *common_options, "--no-nanny"],
    ]
    processes = [subprocess.Popen(command, cwd=tmp_path / "remote", stderr=subprocess.DEVNULL) for command in commands]
    try:
        while not (scheduler_file.exists() and scheduler_file.stat().st_size):
            assert processes[0].poll() is None
            time.sleep(0.1)
        for text, scheduler in (("a", str(scheduler_file)), ("b", json.loads(scheduler_file.read_text())["address"])):
            task = SweepTask(
                "sample_tasks:echo_text", {"text": text}, {"in.txt": FileInput.from_path(tmp_path / "note")}
            )
            (result,) = run_tasks([task], tmp_path / "sweep", ClusterSettings(scheduler=scheduler))
            assert result.path.read_text() == f"{text}!"
        tasks = [SweepTask("sample_tasks:echo_text", {"text": "c", "seconds": seconds}) for seconds in (0, 600)]
        results = run_tasks(tasks, tmp_path / "sweep", ClusterSettings(scheduler=scheduler))
        next(results)
        processes[0].kill()
        with pytest.raises(InputError, match="scheduler has gone"):
            next(results)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_absent_scheduler_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        port = unused_socket.getsockname()[1]
        for scheduler in (f"tcp://127.0.0.1:{port}", f"pigeon://127.0.0.1:{port}", "absent.json"):
            with (
                pytest.raises(InputError, match="scheduler"),
                connect_cluster(ClusterSettings(scheduler=scheduler), tmp_path, 1),
            ):
                pass
