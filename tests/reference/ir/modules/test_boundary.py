"""Functions of IREE's dumps, which take views and bindings, run on plain tensors."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.modules.module_printer import to_text
from support import peer

WRAPPER = """
util.func public @f(%x: !hal.buffer_view, %by: f32, %wait: !hal.fence, %signal: !hal.fence)
    -> !hal.buffer_view {
  %n = hal.buffer_view.dim<%x : !hal.buffer_view>[1] : index
  %0 = hal.tensor.import wait(%wait) => %x "input0" : !hal.buffer_view -> tensor<2x?xf32>{%n}
  %1 = iree_tensor_ext.compute_barrier.start %0 : tensor<2x?xf32>{%n} -> tensor<2x?xf32>
  %2 = tensor.splat %by[%n] : tensor<2x?xf32>
  %3 = arith.mulf %1, %2 : tensor<2x?xf32>
  %4 = hal.tensor.barrier join(%3 : tensor<2x?xf32>) => %signal : !hal.fence
  %5 = hal.tensor.export %4 "output0" : tensor<2x?xf32>{%n} -> !hal.buffer_view
  util.return %5 : !hal.buffer_view
}
"""
DISPATCH = """
#layout = #hal.pipeline.layout<constants = 2, bindings = [
  #hal.pipeline.binding<storage_buffer>, #hal.pipeline.binding<storage_buffer>]>
!in = !iree_tensor_ext.dispatch.tensor<readonly:tensor<2x?xf32>>
!out = !iree_tensor_ext.dispatch.tensor<writeonly:tensor<2x?xf32>>
func.func @f() {
  %c0 = arith.constant 0 : index
  %length = hal.interface.constant.load layout(#layout) ordinal(0) : i32
  %by = hal.interface.constant.load layout(#layout) ordinal(1) : f32
  %0 = arith.index_castui %length : i32 to index
  %n = iree_tensor_ext.dispatch.workload.ordinal %0, 0 : index
  %x = hal.interface.binding.subspan layout(#layout) binding(0) alignment(64) offset(%c0) : !in{%n}
  %y = hal.interface.binding.subspan layout(#layout) binding(1) : !out{%n}
  %1 = iree_tensor_ext.dispatch.tensor.load %x, offsets = [0, 0], sizes = [2, %n], strides = [1, 1]
    : !in{%n} -> tensor<2x?xf32>
  %2 = tensor.splat %by[%n] : tensor<2x?xf32>
  %3 = arith.mulf %1, %2 : tensor<2x?xf32>
  iree_tensor_ext.dispatch.tensor.store %3, %y, offsets = [0, 0], sizes = [2, %n], strides = [1, 1]
    : tensor<2x?xf32> -> !out{%n}
  return
}
"""
IN_PLACE = """
!rows = !flow.dispatch.tensor<readwrite:tensor<2x3xf32>>
func.func @copy_a_row(%x: !rows) {
  %row = flow.dispatch.tensor.load %x, offsets = [1, 0], sizes = [1, 3], strides = [1, 1]
    : !rows -> tensor<3xf32>
  flow.dispatch.tensor.store %row, %x, offsets = [0, 0], sizes = [1, 3], strides = [1, 1]
    : tensor<3xf32> -> !rows
  return
}
"""
BUFFERS = """
!rows = memref<2x?xf32, strided<[?, 1], offset: ?>, #hal.descriptor_type<storage_buffer>>
!fat = memref<2x?xf32, #amdgpu.address_space<fat_raw_buffer>>
func.func @f() {
  %n = hal.interface.constant.load layout(<constants = 2>) ordinal(0) : index
  %by = hal.interface.constant.load layout(<constants = 2>) ordinal(1) : f32
  %unused = hal.interface.binding.subspan binding(0) : !flow.dispatch.tensor<readonly:tensor<2xf32>>
  %y = hal.interface.binding.subspan binding(1) : !rows{%n}
  %x = hal.interface.binding.subspan binding(0) : !rows{%n}
  %0 = amdgpu.fat_raw_buffer_cast %x resetOffset : !rows to !fat
  %1 = iree_codegen.load_from_buffer %0 : !fat -> tensor<2x?xf32>
  %2 = tensor.splat %by[%n] : tensor<2x?xf32>
  %3 = arith.mulf %1, %2 : tensor<2x?xf32>
  iree_codegen.store_to_buffer %3, %y : tensor<2x?xf32> into !rows
  return
}
"""
TORCH = """
!t = !torch.vtensor<[2,3],f32>
func.func @f(%x: !t, %by: f32) -> !t {
  %0 = torch_c.to_builtin_tensor %x : !t -> tensor<2x3xf32>
  %1 = torch_c.from_builtin_tensor %0 : tensor<2x3xf32> -> !t
  %2 = torch_c.to_builtin_tensor %1 : !t -> tensor<2x3xf32>
  %3 = tensor.splat %by : tensor<2x3xf32>
  %4 = arith.mulf %2, %3 : tensor<2x3xf32>
  %5 = torch_c.from_builtin_tensor %4 : tensor<2x3xf32> -> !t
  return %5 : !t
}
"""
WORKGROUPS = """
!rows = !iree_tensor_ext.dispatch.tensor<readwrite:tensor<2x3xf32>>
!row = !iree_tensor_ext.dispatch.tensor<writeonly:tensor<3xf32>>
util.global private @tens = dense<7.0> : tensor<3xf32>
util.initializer {
  %0 = flow.dispatch.workgroups() : () -> tensor<3xf32> = (%y: !row) {
    %1 = arith.constant dense<10.0> : tensor<3xf32>
    iree_tensor_ext.dispatch.tensor.store %1, %y, offsets = [0], sizes = [3], strides = [1]
      : tensor<3xf32> -> !row
    flow.return
  }
  util.global.store %0, @tens : tensor<3xf32>
  util.return
}
util.func @f(%i: index, %x: tensor<2x3xf32>) -> (tensor<3xf32>, tensor<2x3xf32>, tensor<2x3xf32>) {
  %tens = util.global.load @tens : tensor<3xf32>
  %0:2 = flow.dispatch.workgroups[%i](%i, %x, %tens)
      : (index, tensor<2x3xf32>, tensor<3xf32>) -> (tensor<3xf32>, %x) = (%at: index, %rows: !rows,
      %new: !iree_tensor_ext.dispatch.tensor<readonly:tensor<3xf32>>, %old: !row) {
    %1 = iree_tensor_ext.dispatch.tensor.load %rows, offsets = [%at, 0], sizes = [1, 3],
      strides = [1, 1] : !rows -> tensor<3xf32>
    %2 = iree_tensor_ext.dispatch.tensor.load %new, offsets = [0], sizes = [3], strides = [1]
      : !iree_tensor_ext.dispatch.tensor<readonly:tensor<3xf32>> -> tensor<3xf32>
    iree_tensor_ext.dispatch.tensor.store %2, %rows, offsets = [%at, 0], sizes = [1, 3],
      strides = [1, 1] : tensor<3xf32> -> !rows
    iree_tensor_ext.dispatch.tensor.store %1, %old, offsets = [0], sizes = [3], strides = [1]
      : tensor<3xf32> -> !row
    flow.return
  } count(%n: index) -> (index, index, index) {
    %a, %b, %c = iree_tensor_ext.dispatch.workgroup_count_from_slice(%n)
    flow.return %a, %b, %c : index, index, index
  }
  util.return %0#0, %0#1, %x : tensor<3xf32>, tensor<2x3xf32>, tensor<2x3xf32>
}
"""
STORE = "util.global.store %tens, @tens : tensor<3xf32>"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def generic(text):
    ir = peer("iree.compiler.ir")
    with ir.Context():
        return ir.Module.parse(text).operation.get_asm(print_generic_op_form=True)


@pytest.mark.parametrize(
    "text", [WRAPPER, DISPATCH, BUFFERS, TORCH], ids=["wrapper", "dispatch", "buffers", "torch"]
)
def test_tensors_and_scalars_are_the_arguments(text):
    program = al.parse(text)
    np.testing.assert_array_equal(program.run(X, 10), [10 * X])
    assert "hal." not in to_text(program.function)


@pytest.mark.parametrize("text", [WRAPPER, DISPATCH], ids=["wrapper", "dispatch"])
def test_the_generic_form_as_iree_prints_it(text):
    np.testing.assert_array_equal(al.parse(generic(text)).run(X, 10), [10 * X])


@pytest.mark.parametrize("form", [str, generic, lambda text: str(al.parse(text))])
def test_workgroups_that_swap_a_row_for_a_global_with_an_initializer(form):
    results = al.parse(form(WORKGROUPS)).run(1, X)
    assert [each.tolist() for each in results] == [[3, 4, 5], [[0, 1, 2], [10] * 3], X.tolist()]


def test_parts_of_a_binding():
    np.testing.assert_array_equal(al.parse(IN_PLACE).run(X), [X[[1, 1]]])


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (IN_PLACE, "[1, 0]", "[2, 0]", "4:10: .* does not fit axis 0"),
        (IN_PLACE, "<2x3xf32>", "<2x3xf16>", "mixes f32 and f16"),
        (IN_PLACE, "flow.dispatch.tensor<", "other.thing<", "a binding must hold a tensor"),
        (WRAPPER, "[1] :", "[2] :", "has no axis 2"),
        (DISPATCH, "%2 = tensor.splat", "%2 = other.splat", "unknown op other.splat"),
        (BUFFERS, "  return", "  other.store %3, %x\n  return", "unknown op other.store"),
        (TORCH, "torch_c.from_builtin_tensor %0", "torch.aten.fft %0", "--compile-to=input"),
        (WORKGROUPS, ", %old: !row", ", %old: !row, %more: !row", "must take each argument"),
        (WORKGROUPS, ", %x) =", ", %tens as tensor<2x3xf32>) =", "stands for a"),
        (
            WORKGROUPS,
            "  util.return\n",
            f"{STORE}\nutil.return\n".replace("%tens", "%0"),
            "one global",
        ),
        (WORKGROUPS, "  util.return %", f"{STORE}\nutil.return %", "@tens has an initializer"),
    ],
)
def test_errors(text, old, new, message):
    with pytest.raises(al.IRError, match=message):
        al.parse(text.replace(old, new))
