"""Ranks on two machines, started as torchrun starts them."""

import socket
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from tests.support.jobs import ROOT, offline_environment, read_metrics


@pytest.mark.slow
def test_ranks_that_torchrun_starts_join_in_one_folder(model_folder, corpus, tmp_path):
    # The agents' own store would listen on every address, so this stands in for it with the same variables.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, None, True, timedelta(minutes=5), master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    shared |= {"LOCAL_RANK": "0", "TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo"}
    options = [f"model.path={model_folder('qwen3')}", f"data.path={corpus(False)}", "hardware=cpu", "parallel=pp2"]
    ranks = []
    for rank in "10":
        env = offline_environment(tmp_path) | shared | {"RANK": rank}
        ranks.append(subprocess.Popen([sys.executable, ROOT / "train.py", *options], cwd=tmp_path, env=env))
        time.sleep(1.5)  # so that their clocks name different folders
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    (run,) = tmp_path.glob("outputs/*/*")
    assert len(read_metrics(run)) == 2
    assert (run / "hf").exists()
