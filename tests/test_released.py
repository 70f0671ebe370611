"""People hold copies of the notebooks and docs of release 0.1, so no name that these use may go."""

import importlib.util

import pytest

from support import peer

NAMES = {
    "attnladder": "Case Config FP8Bytes IRError KVCache Limits MISTAKES Precision Product Program "
    "Report adapters assert_attention_close attention check dequantize hadamard_rotate load merge "
    "parse probes quantize replay",
    "attnladder.adapters": "flash_attn_func flash_attn_with_kvcache from_flash_attn_func "
    "from_flash_attn_with_kvcache from_onnx_attention from_sdpa onnx_attention "
    "scaled_dot_product_attention",
    "attnladder.adapters.huggingface": "register",
    "attnladder.bench.machine": "Machine READ_BYTES",
    "attnladder.emulator": "CompileError Counts KernelFault RawKernel",
    "attnladder.optimized.cpu.isa": "INSTRUCTION_SETS",
    "attnladder.optimized.gpu.emulated": "emulate",
    "attnladder.optimized.gpu.plans": "plan",
    "attnladder.plots.banks": "conflicts",
    "attnladder.plots.charts": "bars lines",
    "attnladder.plots.errors": "by_length by_rung",
    "attnladder.plots.fp8": "number_lines",
    "attnladder.plots.lanes": "Panel chained operands",
    "attnladder.plots.matrices": "masks values",
    "attnladder.plots.pages": "pool",
    "attnladder.plots.softmax": "running",
    "attnladder.plots.speed": "RooflineCase roofline tile_sizes",
    "attnladder.reference.lanes.chaining": "chain",
    "attnladder.reference.lanes.instructions": "INSTRUCTIONS",
    "attnladder.reference.problem": "Problem",
}


@pytest.mark.parametrize("module_name", NAMES)
def test_a_released_module_has_its_names(module_name):
    if module_name.startswith("attnladder.plots"):
        peer("matplotlib")
    module = importlib.import_module(module_name)
    assert [name for name in NAMES[module_name].split() if not hasattr(module, name)] == []


def test_what_the_notebooks_run_with_python_m_is_there():
    assert importlib.util.find_spec("attnladder.__main__")
    assert importlib.util.find_spec("attnladder.bench.model")
