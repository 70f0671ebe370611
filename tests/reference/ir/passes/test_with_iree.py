"""IREE itself reads what the passes print, and computes the same numbers from it."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.dialects.iree import iree_spec
from support import peer, shared_file, shared_modules
from support.iree_modules import RandomModule
from support.passes import FLASH, Judge, ops, public

pytestmark = pytest.mark.slow
compiler, runtime = peer("iree.compiler"), peer("iree.runtime")
ir, passmanager = peer("iree.compiler.ir"), peer("iree.compiler.passmanager")

FOR_THIS_CPU = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=generic",
]


def assert_iree_verifies_each_stage(program):
    stages = [program.opt("fuse-broadcast{into=producer}"), program.opt("to-online,decompose")]
    for each in ("lift-attention", *FLASH):
        stages.append(program := program.opt(each))
    with ir.Context():
        for stage in stages:
            assert ir.Module.parse(str(stage)).operation.verify()


def run_in_iree(text, program, args):
    binary = compiler.compile_str(text, extra_args=FOR_THIS_CPU)
    function = runtime.load_vm_flatbuffer(binary, driver="local-sync")[program.name]
    arrays = [step.array for step in program.trace(*args)[: len(args)]]
    # The runtime takes an f16 scalar as its bits.
    arrays = [x.view("u2") if x.dtype == "f2" and not x.ndim else x for x in arrays]
    results = function(*(x.copy() if x.ndim else x.item() for x in arrays))
    return [np.array(x.to_host()) for x in (results if isinstance(results, tuple) else [results])]


def test_iree_reads_every_public_module_after_each_pass():
    for name in "core/fp8_broadcast", *shared_modules("iree", "iree-3.12"):
        assert_iree_verifies_each_stage(al.load(shared_file(f"ir/{name}.mlir")))


def test_iree_reads_our_examples_after_each_pass():
    for name in "tiny", "fp8_cache", "fp8_mfma":
        assert_iree_verifies_each_stage(al.load(name))


def test_iree_reads_random_modules_after_each_pass():
    for seed in range(15):
        assert_iree_verifies_each_stage(RandomModule(seed).program)


def decomposed_by_iree(text):
    with ir.Context():
        module = ir.Module.parse(text)
        pipeline = "builtin.module(any(iree-linalg-ext-decompose-attention))"
        passmanager.PassManager.parse(pipeline).run(module.operation)
        return str(module)


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("fuse_fuse_attention_with_broadcast", 1),
        ("conv_masked_attention", 2),
        ("probe_i8_mask", 3),
        ("probe_index_causal", 4),
        ("probe_tanh_region", 4),
        ("probe_fp8_fnuz", 4),
        ("tile_online_attention_partial_reduction", 4),
    ],
)
def test_iree_runs_it_to_the_same_numbers(name, passes):
    judge = Judge(*public(f"iree/{name}"))
    program = judge.program.opt(*FLASH[:passes])
    text = str(program)
    # IREE's CPU backend miscompiles an online_attention whose state is not fresh from a fill.
    if ops(program, "scf.for") and ops(program, iree_spec.ONLINE_ATTENTION):
        text = decomposed_by_iree(text)
    judge.assert_within_bound(run_in_iree(text, program, judge.args))


@pytest.mark.parametrize("passes", [1, 4])
def test_iree_runs_a_broadcast_fused_through_a_collapse(passes):
    # That backend cannot widen FP8 to f16, so here it widens f16 to f32.
    text = str(al.load("fp8_cache")).replace("f16", "f32").replace("f8E4M3FN", "f16")
    original = al.parse(text)
    judge = Judge(original, original.random_inputs(dims=[3, 7, 7]))
    program = judge.program.opt(*FLASH[:passes])
    judge.assert_within_bound(run_in_iree(str(program), program, judge.args))
