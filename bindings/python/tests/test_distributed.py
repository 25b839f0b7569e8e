"""Two processes over gloo, on the loopback device. Each runs this file as a program."""

import os
import subprocess
import sys
from pathlib import Path

import moekern
import pytest
from cases import EXPERTS, HIDDEN, TOP_K, batch, experts

dist = pytest.importorskip("torch.distributed")

from moekern import distributed  # noqa: E402


def run_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    own = slice(rank * EXPERTS // 2, (rank + 1) * EXPERTS // 2)
    whole = moekern.Layer(*experts(), top_k=TOP_K)
    layer = moekern.Layer(*(part[own] for part in experts()[:2]), top_k=TOP_K, ranks=2)
    options = {"context": layer.context, "transport": distributed.transport()}
    for counts, tokens in (("fixed", (3, 8)), ("exact", (5, 0))):
        exchange = moekern.Exchange(rank, 2, EXPERTS, TOP_K, HIDDEN, 8, counts=counts, **options)
        distributed.connect(exchange)
        x, logits = batch(tokens[rank], seed=rank)
        y = layer(x, logits=logits, exchange=exchange)
        assert y.tobytes() == whole(x, logits=logits).tobytes()

    exchange = moekern.Exchange(rank, 2, EXPERTS, TOP_K, HIDDEN, 8, timeout=0.05, **options)
    distributed.connect(exchange)
    if rank == 1:
        sys.stdin.read()  # silent, until rank 0 has ended
        return
    with pytest.raises(RuntimeError, match=r"Timed out|timeout"):
        layer(x, logits=logits, exchange=exchange)
    with pytest.raises(moekern.Error, match="all-to-all of rank 0"):
        exchange.check()


def test_two_processes_give_the_whole_layers_bits_and_outlive_a_silent_peer(tmp_path):
    package = Path(moekern.__file__).parents[1]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(package)}
    commands = [[sys.executable, __file__, rank, tmp_path / "store"] for rank in "01"]
    ranks = [subprocess.Popen(command, env=env, stdin=subprocess.PIPE) for command in commands]
    try:
        for rank in ranks:
            rank.communicate(timeout=120)
            assert rank.returncode == 0
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
