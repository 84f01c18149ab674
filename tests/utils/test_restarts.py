"""`torchrun --max-restarts` on loopback, when a rank exits before it joins."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

WORKER = """
import os, pathlib, threading, time
import torch
from qstrong.utils import distributed

waiting, failed = pathlib.Path("waiting"), pathlib.Path("failed")
if not failed.exists():
    if os.environ["RANK"] == os.environ["FAILING_RANK"]:
        while not waiting.exists():
            time.sleep(0.05)
        failed.touch()
        os._exit(1)
    threading.Timer(1, waiting.touch).start()  # By then this rank has written to the store.
with distributed.init_distributed("cpu") as context:
    gathered = context.all_gather_tensor(torch.tensor([context.rank])).tolist()
    pathlib.Path(f"result-{context.rank}").write_text(f"{gathered};{os.environ['TORCHELASTIC_RESTART_COUNT']}")
"""


def stop_agent(agent):
    agent.terminate()
    agent.wait()


def run_agents(directory, failing_rank, agent_options):
    """Run an agent for each list of options, and return the restart count of each rank."""
    (directory / "worker.py").write_text(WORKER)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "FAILING_RANK": str(failing_rank)}
    with ExitStack() as stack:
        agents = []
        for options in agent_options:
            agents.append(subprocess.Popen([*launcher, *options, "worker.py"], cwd=directory, env=environment))
            stack.callback(stop_agent, agents[-1])
        assert [agent.wait(timeout=300) for agent in agents] == [0] * len(agents)
    results = [(directory / f"result-{rank}").read_text().split(";") for rank in range(2)]
    assert [gathered for gathered, _ in results] == ["[0, 1]"] * 2
    return [int(restart_count) for _, restart_count in results]


def test_one_agent_recovers(tmp_path):
    assert run_agents(tmp_path, 1, [["--standalone", "--nproc-per-node=2"]]) == [1, 1]


@pytest.mark.parametrize(("backend", "failing_rank"), [("c10d", 1), ("static", 0)])
def test_two_agents_with_different_restart_counts_recover(tmp_path, backend, failing_rank):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = ["--nnodes=2", f"--rdzv-backend={backend}", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test"]
    agent_options = [[*options, f"--node-rank={index}", f"--rdzv-conf=is_host={1 - index}"] for index in range(2)]
    assert sorted(run_agents(tmp_path, failing_rank, agent_options)) == [0, 1]
