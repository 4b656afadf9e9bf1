"""The Triton kernels build well for real chips, which takes no GPU and runs nothing on one.

Every build is of a launch that the kernel's own wrapper made, specialised by Triton's own binder.
"""

import importlib
from pathlib import Path
from typing import get_args

import pytest
import torch

triton = pytest.importorskip("triton")
if triton.knobs.runtime.interpret:
    pytest.skip("interpreted kernels cannot be compiled", allow_module_level=True)

from bench import kernel_builds  # noqa: E402
from bench.kernel_builds import CHIPS, Args, KernelName, build, capture, specialise  # noqa: E402
from kernels import logprobs_triton, pool_attention_triton  # noqa: E402

KERNELS = get_args(KernelName)
HEAD = ["head-forward", "head-backward-repeated"]
DECODE = ["pool-decode", "pool-merge", "pool-prefill"]
DIVERGENCE = ["divergence-softmaxes", "divergence-mixture", "divergence-gradient"]
NO_PRODUCT = ["head-backward-kept", "pool-merge", "adamw-bfloat16", "adamw-int8"]
NO_PRODUCT += ["draw", "draw-filtered"]
QWEN = {"heads": 28, "kv_heads": 4}  # a group of 8 has 56 queries, and so takes the largest tile


def built(name, chip, **sizes):
    return build(capture(name, CHIPS[chip], Args(**sizes)), CHIPS[chip])


def assert_sound(result, name, chip, spilled=0):
    # Only numbers of which there is one per row come singly: int8 scales, and `may_stop`.
    narrow = result.loads[1] + result.loads[2]
    assert narrow <= (4 if name.startswith(("int8", "draw-filtered")) else 0)
    wide = 8 if chip == "gfx942" and name.startswith("adamw") else 16  # its warps are twice as wide
    assert result.loads[wide] + result.copies[wide] > 0
    if chip in ("sm_80", "sm_89", "sm_90") and name not in NO_PRODUCT:
        tables = {4} if name.startswith("pool") else set()  # of a few int32 for each key
        assert set(result.copies) - tables == {16}  # loads overlap the arithmetic
    assert result.spilled <= spilled
    assert result.shared < CHIPS[chip].shared
    assert result.atomics == 0


def jit_functions():
    for path in Path(pool_attention_triton.__file__).parent.glob("*_triton.py"):
        module = importlib.import_module(f"kernels.{path.stem}")
        yield from (x for x in vars(module).values() if isinstance(x, triton.JITFunction))


def test_no_annotation_changes_what_is_built():
    """Triton's binder overrides what it finds in a value only if `annotation_type` is set."""
    typed = [(f.__name__, p.name) for f in jit_functions() for p in f.params if p.annotation_type]
    assert typed == []


def test_every_kernel_has_a_launch_to_build():
    launched = {capture(name, CHIPS["sm_90"], Args()).kernel.__name__ for name in KERNELS}
    assert launched == {f.__name__ for f in jit_functions() if f.__name__.endswith("_kernel")}


def test_a_stride_annotated_as_int_shows_as_narrow_loads(monkeypatch):
    for param in logprobs_triton._forward_kernel.params:
        if param.name.endswith("_step"):
            monkeypatch.setattr(param, "annotation_type", "i32")  # what Triton makes of `int`
    result = built("head-forward", "sm_90")
    assert result.loads[2] >= 32 and not result.copies


def test_adamw_counts_a_weight_of_2_to_the_31_entries_in_64_bits():
    launch = capture("adamw-int8", CHIPS["sm_90"], Args(vocab_size=2**18, hidden_size=2**13))
    source, _ = specialise(launch, CHIPS["sm_90"])
    assert (source.signature["count"], source.signature["key"]) == ("i64", "i32")
    assert_sound(build(launch, CHIPS["sm_90"]), "adamw-int8", "sm_90")


# sm_80 gets the same tiles as sm_89, and has more shared memory for them.
@pytest.mark.parametrize("chip", ["sm_89", "sm_90", "gfx942"])
@pytest.mark.parametrize("name", [name for name in KERNELS if name not in DIVERGENCE])
def test_kernels_load_widely_fit_and_use_matrix_instructions(name, chip):
    result = built(name, chip, **QWEN)
    assert_sound(result, name, chip, spilled=16 * (name == "pool-prefill"))  # four words on sm_89
    matrix = "mfma" if chip == "gfx942" else "mma"
    if chip == "sm_90" and name in (*HEAD, "pool-decode", "pool-prefill"):  # with 64 rows
        matrix = "wgmma"
    assert result.matrix == ("" if name in NO_PRODUCT else matrix)


# The three share their products and tiles, so each stands for the others on its chip.
@pytest.mark.parametrize(
    ("name", "chip", "matrix"),
    list(zip(DIVERGENCE, ["sm_90", "gfx942", "sm_89"], ["wgmma", "mfma", "mma"], strict=True)),
)
def test_the_divergence_loads_widely_and_holds_two_tiles_without_spilling(name, chip, matrix):
    result = built(name, chip)
    assert_sound(result, name, chip)
    assert result.matrix == matrix


@pytest.mark.parametrize("name", ["head-forward", "pool-decode", "int8-8"])
def test_float16_and_a_small_models_sizes_build_as_well(name):
    sizes = {"hidden_size": 896, "vocab_size": 151_665, "heads": 14, "kv_heads": 2, "head_dim": 64}
    result = built(name, "sm_80", dtype="float16", **sizes)
    assert_sound(result, name, "sm_80")
    assert result.matrix == "mma"


@pytest.mark.parametrize("name", ["head-forward", *DECODE, "int8-8"])
def test_float32_is_not_rounded_for_the_tensor_cores_and_still_fits(name):
    result = built(name, "sm_89", dtype="float32", **QWEN)
    # ptxas may spill a few words to stay under a round number of registers, far below the limit.
    assert_sound(result, name, "sm_89", spilled=32)
    assert result.matrix == ""


@pytest.mark.parametrize("name", [*DECODE, "adamw-int8"])
def test_decode_and_adamw_fit_a_t4_with_room_to_spare(name):
    result = built(name, "sm_75", **QWEN)
    assert_sound(result, name, "sm_75")
    assert result.shared <= CHIPS["sm_75"].shared // 2


@pytest.mark.parametrize(("name", "spilled"), [("head-forward", 8192), ("int8-8", 256)])
def test_other_products_fit_a_t4_but_spill_since_triton_leaves_its_tensor_cores_idle(name, spilled):
    result = built(name, "sm_75")
    assert_sound(result, name, "sm_75", spilled)
    assert result.matrix == "" and result.spilled > 0


@pytest.mark.parametrize(
    ("device", "hip", "capability", "old"),
    [
        ("cuda", None, (7, 5), True),
        ("cuda", None, (8, 0), False),
        ("cuda", "7.0", (7, 5), False),
        ("cpu", None, (7, 5), False),
    ],
)
def test_only_nvidias_chips_before_ampere_are_old(monkeypatch, device, hip, capability, old):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert pool_attention_triton.before_ampere(torch.device(device)) == old


def test_the_table_has_a_row_for_each_build_and_fails_if_one_does_not_fit(monkeypatch, capsys):
    monkeypatch.setitem(CHIPS, "sm_89", CHIPS["sm_89"]._replace(shared=1024))
    with pytest.raises(SystemExit, match="shared memory: head-forward on sm_89$"):
        kernel_builds.main(Args(chips=("sm_89", "sm_90"), kernels=("head-forward", "adamw-int8")))
    header, _, *rows = [x for x in capsys.readouterr().out.splitlines() if x.startswith("|")]
    assert [row.count("|") for row in rows] == [header.count("|")] * 4
    assert rows[1].startswith("| head-forward | sm_90 |") and rows[1].endswith("| wgmma |")
