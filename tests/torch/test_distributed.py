"""DistributedDataParallel on two processes."""

import subprocess
import sys

from processes import SUPPORT

SCRIPT = """
import sys, warnings
import torch, lowtide
from torch.nn.parallel import DistributedDataParallel
from torch_models import MODELS, assert_same, trained

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
warnings.simplefilter("error", lowtide.LowtideWarning)
warnings.filterwarnings("ignore", "lowtide: this step (needs|cannot be planned as a whole)")

def step(run, x):
    run.optimizer.zero_grad()
    with run.forward.no_sync():
        run.forward(x + rank).square().mean().backward()
    run.forward(x * (rank + 1)).square().mean().backward()
    run.optimizer.step()

def train(name, way):
    def prepare(run, step):
        if way == "inside":
            lowtide.limit(run.model, "min")
        run.forward = DistributedDataParallel(run.model, find_unused_parameters="unused" in name)
        if way == "outside":
            lowtide.limit(run.forward, "min")
        return lowtide.function(step, "min") if way == "function" else step

    return trained(*MODELS[name], prepare, step=step)

for name, way in ("convolutions", "inside"), ("unused weight", "outside"), ("tied", "function"):
    print(way, file=sys.stderr)
    assert_same(train(name, way), train(name, None))
"""


def test_two_processes_train_as_without_a_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    commands = ([sys.executable, "-c", SCRIPT, str(rank), tmp_path / "store"] for rank in (0, 1))
    workers = [
        subprocess.Popen(c, cwd=SUPPORT, stderr=subprocess.PIPE, text=True) for c in commands
    ]
    try:
        said = [worker.communicate(timeout=200)[1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], said
    for way in ("inside", "outside", "function"):
        assert f"{way}\nlowtide: estimated peak" in said[0]
