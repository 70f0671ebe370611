// Attention over an FP8 cache, in IREE's dialects. As written, K and V are widened to f16 and each
// of their 2 heads is copied 4 times. Lifted, the kernel reads the FP8 arguments in place.
#same = affine_map<(b, n, h, d) -> (b, n, h, d)>
#cached = affine_map<(b, h, g, n, d) -> (b, n, h, d)>
#repeated = affine_map<(b, h, g, n, d) -> (b, h, g, n, d)>

func.func @fp8_cache(
    %q: tensor<3x8x?x64xf16>,            // batch, head, query, dim
    %k_cache: tensor<3x?x2x64xf8E4M3FN>,  // batch, key, head, dim
    %v_cache: tensor<3x?x2x64xf8E4M3FN>) -> tensor<3x8x?x64xf16> {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %queries = tensor.dim %q, %c2 : tensor<3x8x?x64xf16>
  %keys = tensor.dim %k_cache, %c1 : tensor<3x?x2x64xf8E4M3FN>
  %wide = tensor.empty(%keys) : tensor<3x?x2x64xf16>
  %large = tensor.empty(%keys) : tensor<3x2x4x?x64xf16>

  %k_wide = linalg.generic {indexing_maps = [#same, #same],
      iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%k_cache : tensor<3x?x2x64xf8E4M3FN>) outs(%wide : tensor<3x?x2x64xf16>) {
  ^bb0(%stored: f8E4M3FN, %unused: f16):
    %widened = arith.extf %stored : f8E4M3FN to f16
    linalg.yield %widened : f16
  } -> tensor<3x?x2x64xf16>
  %k_repeated = linalg.generic {indexing_maps = [#cached, #repeated],
      iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]}
      ins(%k_wide : tensor<3x?x2x64xf16>) outs(%large : tensor<3x2x4x?x64xf16>) {
  ^bb0(%element: f16, %unused: f16):
    linalg.yield %element : f16
  } -> tensor<3x2x4x?x64xf16>
  %k = tensor.collapse_shape %k_repeated [[0], [1, 2], [3], [4]]
      : tensor<3x2x4x?x64xf16> into tensor<3x8x?x64xf16>

  %v_wide = linalg.generic {indexing_maps = [#same, #same],
      iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%v_cache : tensor<3x?x2x64xf8E4M3FN>) outs(%wide : tensor<3x?x2x64xf16>) {
  ^bb0(%stored: f8E4M3FN, %unused: f16):
    %widened = arith.extf %stored : f8E4M3FN to f16
    linalg.yield %widened : f16
  } -> tensor<3x?x2x64xf16>
  %v_repeated = linalg.generic {indexing_maps = [#cached, #repeated],
      iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]}
      ins(%v_wide : tensor<3x?x2x64xf16>) outs(%large : tensor<3x2x4x?x64xf16>) {
  ^bb0(%element: f16, %unused: f16):
    linalg.yield %element : f16
  } -> tensor<3x2x4x?x64xf16>
  %v = tensor.collapse_shape %v_repeated [[0], [1, 2], [3], [4]]
      : tensor<3x2x4x?x64xf16> into tensor<3x8x?x64xf16>

  %scale = arith.constant 0.125 : f16
  %empty = tensor.empty(%queries) : tensor<3x8x?x64xf16>
  %out = iree_linalg_ext.attention <{indexing_maps = [
      affine_map<(b, h, m, n, d, e) -> (b, h, m, d)>,
      affine_map<(b, h, m, n, d, e) -> (b, h, n, d)>,
      affine_map<(b, h, m, n, d, e) -> (b, h, n, e)>,
      affine_map<(b, h, m, n, d, e) -> ()>,
      affine_map<(b, h, m, n, d, e) -> (b, h, m, e)>]}>
      ins(%q, %k, %v, %scale : tensor<3x8x?x64xf16>, tensor<3x8x?x64xf16>, tensor<3x8x?x64xf16>, f16)
      outs(%empty : tensor<3x8x?x64xf16>) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> tensor<3x8x?x64xf16>
  return %out : tensor<3x8x?x64xf16>
}
