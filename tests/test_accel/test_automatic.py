"""What is chosen where the user did not choose: a GPU's budget and fusion, and how threads wait."""

import ctypes
import json
import os
import threading
from dataclasses import replace

import pytest
import torch

import sft
from data import Sample, pack
from infra.accel import budget, threads
from infra.accel.compute import Compute
from infra.cli import parse
from model import Config, Transformer

CONFIG = Config(60, 64, 256, 4, 4, 2, 16)


def chosen(monkeypatch, *flags, cls=sft.Args, free=10**9):
    """The budget and the fusion of a run on a GPU with that much memory free."""
    compute = parse(cls, "sft", "arithmetic", flags).compute
    model = Transformer(CONFIG)
    compute._models.add(model)
    with monkeypatch.context() as patch:
        patch.setattr(Compute, "torch_device", torch.device("cuda"))
        patch.setattr(Compute, "torch_dtype", torch.bfloat16)
        patch.setattr("infra.accel.compute.before_ampere", lambda device: False)
        patch.setattr(budget, "free_bytes", lambda device: free)
        compute.size_micro_batches()
        return compute.micro_batch_tokens // Compute.micro_batch_tokens, compute._fast_paths.compile


def test_a_gpu_chooses_only_what_was_not_given(monkeypatch, tmp_path, capsys):
    default = str(Compute.micro_batch_tokens)
    times, fused = chosen(monkeypatch)
    assert times >= 8 and fused and f"tokens {times * int(default)}" in capsys.readouterr().err
    assert chosen(monkeypatch, free=10**6) == (1, True)
    assert chosen(monkeypatch, "--micro-batch-tokens", default, "--no-compile") == (1, False)
    assert chosen(monkeypatch, "--kernels", "torch") == (times, False)
    assert sft.Args().compute.micro_batch_tokens == int(default)

    file, flags = tmp_path / "config.json", {"compile": False, "micro_batch_tokens": int(default)}
    for record, expected in [
        ({}, (1, False)),  # a file that the user wrote
        ({"command": "python sft.py"}, (times, True)),
        ({"command": "python sft.py --no-compile"}, (times, False)),
    ]:
        file.write_text(json.dumps(flags | record))
        assert chosen(monkeypatch, "--config", str(file)) == expected


def test_an_edited_default_is_kept_and_a_cpu_chooses_nothing():
    edited = replace(Compute("cpu"), micro_batch_tokens=100).choosing(["micro_batch_tokens"])
    assert vars(edited)["_automatic"] == []
    compute = parse(sft.Args, "sft", "arithmetic", ["--device", "cpu"]).compute
    model = compute.apply(Transformer(CONFIG))
    compute.size_micro_batches()
    assert compute.micro_batch_tokens == Compute.micro_batch_tokens
    assert "forward" not in vars(model.layers[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_count_per_token_is_near_what_autograd_keeps(dtype):
    model = Transformer(CONFIG, lm_head=False, scalar_head=True)
    model.compute_dtype = dtype

    def kept(tokens):
        storages = {}

        def keep(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
            return x

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            model(pack([Sample([1], [2] * tokens)]))
        return sum(storage.nbytes() for storage in storages.values())

    assert budget.bytes_per_token(CONFIG, dtype, False) == pytest.approx(
        (kept(200) - kept(100)) / 100, rel=0.25
    )


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux")
def test_idle_threads_outnumber_the_cores_while_busy_and_no_longer(monkeypatch):
    def tasks():
        return set(os.listdir("/proc/self/task"))

    def is_waiting(share):
        during.append(tasks() - before)
        return len(during) < 2

    before, during = tasks(), []
    monkeypatch.setattr(threads, "_is_waiting", is_waiting)
    holder = threading.Thread(target=threads._hold_team, args=(ctypes.CDLL(torch._C.__file__),))
    holder.start()
    holder.join()
    team = during[0] - {str(holder.native_id)}
    assert torch.get_num_threads() + len(team) > len(os.sched_getaffinity(0))
    for _ in range(500):
        if not team & tasks():
            break
        threading.Event().wait(0.01)
    assert not team & tasks()


@pytest.mark.parametrize(("waited", "busy"), [(1, False), (50, True)])
def test_busy_means_waiting_for_a_core(monkeypatch, waited, busy):
    clocks = [{"1": [900, 900], "gone": [0, 0]}, {"1": [1000, 900 + waited], "new": [5, 500]}]
    monkeypatch.setattr(threads, "_clocks", iter(clocks).__next__)
    monkeypatch.setattr(threads, "_PERIOD", 0)
    assert threads._is_waiting(0.2) == busy


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux")
@pytest.mark.parametrize("setting", [None, "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"])
def test_the_users_own_wait_policy_is_left_alone(monkeypatch, setting):
    started = []
    monkeypatch.setattr(os, "environ", {setting: "1"})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread))
    threads.yield_when_busy.__wrapped__()
    assert len(started) == (setting is None)
