"""FlexAttention, --compile and the graphed decode step, as far as a CPU can show; then on a GPU."""

import copy
import functools
import random

import pytest
import torch
from probes import assert_same_gradient, gradients
from runs import saved
from safetensors.torch import load_file
from scripts import steps
from tiny import edit_json
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dpo
import grpo
import ppo
import rm
import sft
from data import Example, Sample, pack
from generate import KVPool, Sampling, generate
from infra.accel import compiled, fast_paths, flex, graph_decode
from infra.accel.compute import Compute
from infra.accel.graph_decode import GraphPool
from infra.optim import OptimArgs, Optimizer
from infra.stats import Stats
from kernels.sdpa import run_attention
from kernels.select import select_logprobs
from model import Config, Transformer, tree_attention

PROMPTS = [[1, 2, 3, 4, 5, 6, 7], [8], [9, 10, 11]]
aten = torch.ops.aten
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def fresh_compiler():
    """After eight variants of a function, torch would run it eagerly, and build no kernel."""
    if torch.cuda.is_available():
        torch.compiler.reset()


def tiny(window=None, dtype=torch.float32):
    torch.manual_seed(0)
    model = Transformer(Config(60, 32, 48, 2, 4, 2, 16, window=window), scalar_head=True)
    torch.nn.init.normal_(model.score.weight)
    model.compute_dtype = dtype
    return model


def random_batch(seed, longest=300, device="cpu"):
    rng, samples, opening = random.Random(seed), [], [7] * (seed % 2 * longest)
    for _ in range(rng.randint(1, 3)):
        prompt = opening + rng.choices(range(60), k=rng.randint(2, longest))
        lengths = [rng.randint(1, longest) for _ in range(rng.randint(1, 3))]
        samples += [Sample(prompt, rng.choices(range(60), k=n)) for n in lengths]
    return pack(samples, device)


def tensors(*trees):
    return [x for x in tree_leaves(trees) if isinstance(x, torch.Tensor)]


def rollout(model, sampling, seed=1):
    torch.manual_seed(seed)
    return generate(model, PROMPTS, sampling, 4, lambda ids: "".join(chr(65 + i) for i in ids))


def assert_same(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        assert (got.response, got.stopped) == (want.response, want.stopped)
        torch.testing.assert_close(got.output, want.output, atol=1e-4, rtol=0)


# FlexAttention


@pytest.mark.parametrize("window", [None, 1, 70, 300])
@pytest.mark.parametrize("seed", range(3))
def test_the_block_mask_is_the_baselines_mask(seed, window):
    batch = random_batch(seed, 280 if seed == 1 else 100)
    T = len(batch.tokens)
    blocks, zeros = T // 128 + 2, torch.zeros(T, 1, T)
    sees = torch.eye(128 * blocks, dtype=torch.bool)
    sees[:T, :T] = tree_attention(batch, window)(0, zeros, zeros, torch.eye(T)[:, None])[:, 0] > 0

    until, at, oldest = marks = flex._marks(batch, window, 128 * blocks)
    j = torch.arange(128 * blocks)
    i = j[:, None]
    assert torch.equal((j <= i) & (i < until) & (oldest[i] <= at), sees)
    tiles = sees.view(blocks, 128, blocks, 128)
    tables, found = iter(flex._block_tables(*marks)), torch.zeros(4, blocks, blocks, dtype=bool)
    for table in found:
        for row, count, indices in zip(table, next(tables)[0, 0], next(tables)[0, 0], strict=True):
            row[indices[:count]] = True
    partial, full = found[:2]
    assert torch.equal(found[2:], found[:2].mT) and not (partial & full).any()
    assert torch.equal(full, tiles.all(dim=(1, 3)))
    needed = tiles.any(dim=(1, 3))  # under a window, a few more may be visited
    assert (needed <= (partial | full)).all() and (window or torch.equal(needed, partial | full))


@torch.no_grad()  # FlexAttention has no backward on a CPU
def test_flex_equals_the_baseline_and_compiles_once_for_all_lengths_and_windows(graphs):
    for seed, longest, window in [(0, 150, None), (1, 5, 3), (5, 200, 70), (3, 64, None)]:
        model, batch = tiny(window), random_batch(seed, longest)
        expected = model(batch)
        model.tree_attention = flex.flex_tree_attention
        torch.testing.assert_close(model(batch), expected, atol=1e-4, rtol=0)
    assert len(graphs) == 1


# --compile


def test_compiled_blocks_train_alike_with_two_graphs_for_all_layers_and_batches(graphs):
    plain, model = tiny(), Compute("cpu", compile=True).apply(tiny())
    assert list(model.state_dict()) == list(plain.state_dict())
    graphs.clear()  # the probe's
    for batch in [pack([Sample([1] * 30, [2] * 3)]), *(random_batch(s, 20) for s in range(4))]:
        for each in (plain, model):
            sum(each(batch)).sum().backward()
    assert len(graphs) == 2
    for got, want in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(got.grad, want.grad)
    assert_same(rollout(model, Sampling(3)), rollout(plain, Sampling(3)))
    assert len(graphs) == 2
    clone = copy.deepcopy(model)
    assert clone.layers[0].forward.__self__ is clone.layers[0]


# The graphed decode step


class Recording(TorchDispatchMode):
    """A CUDA graph on a CPU: it repeats the same operations on the same memory, with no Python."""

    def __init__(self, step=None, device=None):
        super().__init__()
        self.calls = []
        if step:
            with self:
                self.out = step()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, out))
        return out

    def __call__(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, out in self.calls:
                if not func.is_view:
                    for old, new in zip(tensors(out), tensors(func(*args, **kwargs)), strict=True):
                        old.copy_(new)
        return self.out


def from_tensors(q, pool, reads, window):
    """Attention that, like Triton's, takes no size from the host."""
    (slots, at, first, end), (top, bottom, left, right) = (
        reads.keys,
        reads.tiles.T[:, :, None, None],
    )
    i, j = torch.arange(len(q), device=q.device)[:, None], torch.arange(len(at), device=q.device)
    age = reads.positions[:, None] - at
    in_tile = ((top <= i) & (i < bottom) & (left <= j) & (j < right)).any(dim=0)
    sees = in_tile & (first <= i) & (i < end) & (age >= 0) & (age < (window or 2**30))
    return run_attention(q, *pool.index_select(0, slots).unbind(1), sees)


def graphed(model, capture=Recording):
    model = copy.deepcopy(model)
    model.new_pool = functools.partial(GraphPool, attention=from_tensors, tile=5, capture=capture)
    return model


@pytest.mark.parametrize(
    ("window", "sampling"),
    [
        (None, Sampling(100, stop_ids=(0,))),
        (5, Sampling(70, 20, 0.8, top_p=0.9, repetition_penalty=1.3, stop=("B", "CD"))),
    ],
)
def test_a_replayed_step_gives_the_baselines_samples_from_a_few_graphs(window, sampling):
    model, captures = tiny(window), []
    fast = graphed(model, lambda *args: captures.append(Recording(*args)) or captures[-1])
    expected = rollout(model, sampling)
    assert len({r.length for r in expected}) > 5 and max(r.length for r in expected) > 65
    assert_same(rollout(fast, sampling), expected)
    assert len(captures) == len({len(c.out) for c in captures}) <= 3  # each size once
    assert len(captures) >= (1 if window else 2)


def test_a_graph_reads_the_weights_of_its_own_rollout_and_does_not_cast_them():
    model, captures = tiny(dtype=torch.bfloat16), []
    fast = graphed(model, lambda *args: captures.append(Recording(*args)) or captures[-1])
    rollout(fast, Sampling(4))
    with torch.no_grad():
        for weight in fast.layers.parameters():
            weight.mul_(2)
    rerun = graphed(fast, lambda step, device: step)  # padded alike, so it rounds alike
    assert_same(rollout(fast, Sampling(4)), rollout(rerun, Sampling(4)))
    casts = [args[0] for func, args, *_ in captures[-1].calls if func is aten._to_copy.default]
    assert casts and not any(isinstance(x, torch.nn.Parameter) for x in casts)


def test_compiled_decoding_has_two_graphs_which_cast_no_weight_and_see_new_weights(graphs):
    model = tiny(dtype=torch.bfloat16)
    plain, fast = graphed(model, None), graphed(model, None)
    fast.new_pool = functools.partial(fast.new_pool, fused=True)
    compiled.compile_blocks(fast)
    weights = list(fast.parameters())
    for _ in range(2):
        assert_same(rollout(fast, Sampling(20)), rollout(plain, Sampling(20)))
        with torch.no_grad():
            for weight in (*plain.layers.parameters(), *fast.layers.parameters()):
                weight.mul_(2)
    assert all(a is b for a, b in zip(weights, fast.parameters(), strict=True))
    inputs = [n for g in graphs for n in g.graph.find_nodes(op="placeholder") if "proj" in n.name]
    assert len(graphs) == 2
    assert [n.meta["example_value"].dtype for n in inputs] == [torch.bfloat16] * 7


def test_the_pool_takes_what_free_memory_allows(monkeypatch):
    model = tiny(dtype=torch.bfloat16)
    casts = 2 * sum(x.numel() for x in model.parameters())
    monkeypatch.setattr(Transformer, "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (200_000 + casts, 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 156_100)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 100_000)
    assert graph_decode._slots_that_fit(model) == 700  # of 256 bytes, in 70% of 256,100


def test_the_host_waits_for_the_device_once_in_16_tokens(monkeypatch):
    model, waits = graphed(tiny(), None), []
    monkeypatch.setattr("generate.likeliest", lambda probs, _: probs.sort(descending=True))
    monkeypatch.setattr(
        torch.Tensor, "tolist", lambda x, f=torch.Tensor.tolist: waits.append(x) or f(x)
    )

    def count(tokens):
        waits.clear()
        with Recording() as recording:
            rollout(model, Sampling(tokens, tokens, 0.7, 9, 0.9, 1.2, stop_ids=(0, 1)))
        for func, args, _, _ in recording.calls:
            indices = tensors(args[1]) if func.__name__.startswith(("index.", "index_put")) else []
            uploads = func is aten.lift_fresh.default and args[0].dim() > 0
            uploads |= func is aten.index_put_.default and args[2].dim() == 0
            reads = func in (aten._local_scalar_dense.default, aten.nonzero.default)
            if uploads or reads or any(index.dtype == torch.bool for index in indices):
                waits.append(func)
        return len(waits)

    assert count(2) == count(16) < count(17)


@pytest.mark.parametrize("script", ["grpo", "ppo", "dpo"])
def test_more_micro_batches_make_the_host_wait_no_more_often(monkeypatch, script):
    model, waits, tolist = tiny(), [], torch.Tensor.tolist
    model.tree_attention = lambda batch, window: lambda layer, q, k, v: q  # planned on the host
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: waits.append(x) or tolist(x))
    samples, ones = [Sample([i // 2, 1], [2, 3, 4]) for i in range(8)], torch.ones(24)
    optimizer, lengths = Optimizer(model, OptimArgs(), 9), torch.full((8,), 3)

    def count(tokens):
        waits.clear()
        compute, stats = Compute("cpu", micro_batch_tokens=tokens), Stats()
        with Recording() as recording:
            if script == "grpo":
                args = grpo.Args(group_size=2, ratio="sequence", compute=compute)
                grpo.update(
                    model, optimizer, grpo.Rollout(samples, lengths, *[ones] * 3), args, stats
                )
            elif script == "ppo":
                r = ppo.Rollout(samples, lengths, *[ones] * 4)
                ppo.update(model, model, optimizer, r, ppo.Args(compute=compute), stats)
            else:
                pairs = [Example(i, {}, [], samples[i : i + 2], [1.0, 0.0]) for i in range(0, 8, 2)]
                dpo.run_pairs(model, pairs, torch.ones(4, 2), dpo.Args(compute=compute), stats)
            assert stats.means()["loss"] is not None
        reads = aten._local_scalar_dense.default, aten.nonzero.default
        return len(waits) + sum(func in reads for func, *_ in recording.calls)

    count(99)  # the optimiser's first step sets up its state
    assert count(6) == count(99)


# Devices


class OnMeta(TorchDispatchMode):
    """Refuses to mix devices, as a GPU would. Meta tensors hold nothing, so a read gives 1."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else 1
        indexes_gpu = func is aten.index.Tensor and args[0].is_meta  # a CPU index is allowed
        devices = {x.device for x in tensors(args, kwargs) if x.dim() and not indexes_gpu}
        assert len(devices) <= 1, f"{func} mixes {devices}"
        return func(*args, **kwargs or {})


@pytest.fixture
def meta_model(monkeypatch):
    model, tolist = tiny(window=4).to("meta"), torch.Tensor.tolist
    monkeypatch.setattr(model, "autocast", lambda: torch.autocast("cpu", enabled=False))
    threes = lambda x: tolist(torch.full(x.shape, 3) if x.is_meta else x)  # noqa: E731
    monkeypatch.setattr(torch.Tensor, "tolist", threes)  # every response below has three tokens
    with OnMeta():
        yield model


@pytest.mark.parametrize("static", [False, True])
def test_generation_leaves_no_tensor_on_the_cpu(meta_model, static):
    if static:
        meta_model.new_pool = GraphPool
    responses = rollout(meta_model, Sampling(2, 1, 0.7, 9, 0.9, stop_ids=(0,)))
    assert all(x.is_meta for x in responses[0].output)


def test_the_block_mask_and_the_updates_of_dpo_and_grpo_leave_no_tensor_on_the_cpu(
    meta_model, monkeypatch
):
    samples = [Sample([1, 2, 3], [4, 5, 6]), Sample([1, 2, 3], [7, 8, 9])]
    tables = flex._block_tables(*flex._marks(pack(samples, "meta"), 4, 256))
    assert all(x.is_meta for x in tables)

    pairs, zeros = [Example(0, {}, [1, 2, 3], samples, [1.0, 0.0])], torch.zeros(6, device="meta")
    dpo.run_pairs(meta_model, pairs, zeros[None, :2], dpo.Args(), Stats())
    assert meta_model.lm_head.weight.grad.is_meta

    optimizer = Optimizer(meta_model, OptimArgs(), 1)
    monkeypatch.setattr(optimizer, "step", dict)  # fused AdamW refuses meta tensors
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: torch.ones(x.shape))
    batch = grpo.Rollout(samples, zeros[:2].long(), zeros, zeros, zeros)
    grpo.update(meta_model, optimizer, batch, grpo.Args(group_size=2), Stats())


def test_the_updates_of_ppo_sft_and_rm_leave_no_tensor_on_the_cpu(meta_model, monkeypatch):
    samples = [Sample([1, 2, 3], [4, 5, 6]), Sample([1, 2, 3], [7, 8, 9])]
    pair = Example(0, {}, [1, 2, 3], samples, [1.0, 0.0])
    labelled = Example(0, {}, [1, 2, 3], samples[:1], [1.0], [3])
    sft.run_rows(meta_model, [labelled], sft.Args(), Stats())
    rm.run_rows(meta_model, [pair], rm.Args(), Stats())
    rm.run_rows(meta_model, [labelled], rm.Args(every_token=True), Stats())
    assert meta_model.lm_head.weight.grad.is_meta and meta_model.score.weight.grad.is_meta

    optimizer, zeros = Optimizer(meta_model, OptimArgs(), 1), torch.zeros(6, device="meta")
    monkeypatch.setattr(optimizer, "step", dict)
    batch = ppo.Rollout(samples, zeros[:2].long(), zeros, zeros, zeros, zeros)
    ppo.update(meta_model, meta_model, optimizer, batch, ppo.Args(), Stats())


# Checks at start


def crashes(*args, **kwargs):
    raise RuntimeError("no compiler")


def new_pool(model):
    return model.new_pool(model, 9, 2)


def never_replays(step, device):
    out = step()
    return lambda: out


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Run the GPU's checks on the CPU, with stand-ins that are right."""
    monkeypatch.setattr(fast_paths.FastPaths, "_gpu_paths", True)
    monkeypatch.setattr(fast_paths, "cuda_graph", Recording)
    monkeypatch.setattr(fast_paths, "select_pool_attention", lambda *_: (from_tensors, 5))
    monkeypatch.setattr(flex, "flex_tree_attention", lambda *args: tree_attention(*args))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_right_fast_paths_are_taken_quietly_and_leave_the_random_state_alone(
    pretend_gpu, capsys, dtype
):
    model, state = tiny(), torch.get_rng_state()
    Compute("cpu", dtype).apply(model)
    assert model.tree_attention is flex.flex_tree_attention
    assert new_pool(model).capture is Recording
    assert not capsys.readouterr().err and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("attention", "capture", "cause"),
    [
        (crashes, crashes, "no compiler"),
        (lambda b, _: tree_attention(b, None), never_replays, "is off by"),
    ],
)
def test_broken_fast_paths_fall_back_aloud_once(
    pretend_gpu, monkeypatch, capsys, attention, capture, cause, dtype
):
    monkeypatch.setattr(flex, "flex_tree_attention", attention)
    monkeypatch.setattr(fast_paths, "cuda_graph", capture)
    monkeypatch.setattr(compiled, "_compiled", crashes)
    compute = Compute("cpu", dtype, compile=True)
    for model in (compute.apply(tiny()), compute.apply(tiny())):
        assert model.tree_attention is tree_attention and new_pool(model).capture is None
        assert "forward" not in vars(model.layers[0])
    first, second, third = capsys.readouterr().err.splitlines()
    assert "FlexAttention" in first and cause in first
    assert "give --no-compile" in second
    assert "CUDA graph" in third and cause in third


def test_kernels_torch_turns_every_gpu_path_off(capsys):
    model = tiny()
    fast_paths.FastPaths("torch", False, torch.device("cuda"), torch.bfloat16).apply(model)
    assert model.tree_attention is tree_attention and model.new_pool is KVPool
    assert not capsys.readouterr().err


def test_smaller_flex_tiles_are_tried_before_giving_up(pretend_gpu, monkeypatch, capsys):
    def needs_small_tiles(batch, window, tile=None):
        return tree_attention(batch, window) if tile == 16 else crashes()

    monkeypatch.setattr(flex, "flex_tree_attention", needs_small_tiles)
    assert Compute("cpu").apply(tiny()).tree_attention.keywords == {"tile": 16}
    assert not capsys.readouterr().err


def test_kernels_are_checked_once_at_each_width_that_the_run_has(pretend_gpu, monkeypatch):
    widths, heads = [], []
    head, decode = select_logprobs, fast_paths.select_pool_attention
    monkeypatch.setattr(
        "infra.accel.compute.select_logprobs", lambda *a: widths.append(a[4]) or head(*a)
    )
    monkeypatch.setattr(
        fast_paths, "select_pool_attention", lambda *a: heads.append(a[3]) or decode(*a)
    )
    compute = Compute("cpu")
    for model in (compute.apply(tiny()), compute.apply(tiny())):
        for group_size in (8, 1, 8):
            generate(model, PROMPTS, Sampling(2), group_size)
    assert (widths, heads) == ([32], [(4, 2, 16)])


# On a GPU


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("script", ["ppo", "grpo", "dpo", "distill", "sft", "rm"])
def test_every_script_trains_resumes_and_exports(train, capsys, script, device):
    edit_json(train.folder / "inputs/blank/config.json", hidden_size=64)  # for FlexAttention
    flags = f"--model inputs/blank --from-scratch --device {device} --resume"
    train(script, "run", f"{flags} --steps 2")
    run = train(script, "run", f"{flags} --steps 3")
    said = capsys.readouterr().err
    assert "Resuming from" in said and "falling back" not in said
    assert [line["step"] for line in steps(run)] == [1, 2, 3] and saved(run) == [2, 3]
    assert all(line["grad_norm"] is not None for line in steps(run))
    old, new = (load_file(run / x / "model.safetensors") for x in ("exports/step-000002", "final"))
    assert all(x.isfinite().all() for x in new.values())
    assert any(not torch.equal(old[name], new[name]) for name in new)


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_on_a_gpu_every_fast_path_passes_its_check(capsys, dtype):
    model = Compute("cuda", dtype, compile=True).apply(tiny().cuda())
    rollout(model, Sampling(3))
    assert "falling back" not in capsys.readouterr().err
    model(random_batch(0, device="cuda")).logp.sum().backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed in range(1, 4):
            model(random_batch(seed, device="cuda")).logp.sum().backward()


@needs_gpu
@pytest.mark.parametrize("tile", fast_paths._FLEX_TILES[1:])
def test_on_a_gpu_flex_is_right_with_its_smaller_tiles(monkeypatch, capsys, tile):
    monkeypatch.setattr(fast_paths, "_FLEX_TILES", [tile])
    model = Compute("cuda", "float16").apply(tiny().cuda())
    assert not capsys.readouterr().err and model.tree_attention.keywords == {"tile": tile}


@needs_gpu
def test_on_a_gpu_the_paths_of_a_t4_train_and_sample(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    for module in ("infra.accel.fast_paths", "kernels.select", "kernels.pool_attention_triton"):
        monkeypatch.setattr(f"{module}.before_ampere", lambda device: True)
    model, exact = Compute("cuda").apply(tiny().cuda()), tiny().cuda()
    assert model.compute_dtype == torch.float16 and model.tree_attention is tree_attention
    assert model.fused_logprobs.keywords == {"tensor_cores": True}
    responses = rollout(model, Sampling(20))
    for each in (model, exact):
        logp = each(pack(responses, "cuda")).logp
        assert (logp - torch.cat([r.output.logp for r in responses])).abs().max() < 0.02
        logp.sum().backward()
    assert_same_gradient(gradients(model), gradients(exact), 0.02)
    assert not capsys.readouterr().err


@needs_gpu
def test_on_a_gpu_graphs_give_the_baselines_samples_after_the_weights_change():
    plain, fast = tiny(5).cuda(), Compute("cuda", "float32").apply(tiny(5).cuda())
    for seed in range(2):
        sampling = Sampling(100, stop_ids=(0,))
        assert_same(rollout(fast, sampling, seed), rollout(plain, sampling, seed))
        with torch.no_grad():
            for weight in (*plain.parameters(), *fast.parameters()):
                weight.mul_(1.1)
