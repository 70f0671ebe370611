// Prefix-cache attention in rocMLIR's `migraphx` dialect: 6 new tokens attend to each other and to
// `past_len` cached ones. A type reads <sizes x element, strides>.
func.func @prefix_cache(
    %q: !migraphx.shaped<1x8x6x64xf16, 3072x64x512x1>,  // stored token by token
    %k_cache: !migraphx.shaped<1x2x24x64xf16, 3072x1536x64x1>,
    %v_cache: !migraphx.shaped<1x2x24x64xf16, 3072x1536x64x1>,
    %past_len: !migraphx.shaped<1xsi32, 1>) -> !migraphx.shaped<1x8x6x64xf16, 3072x384x64x1> {
  // Each KV head serves 4 query heads.
  %k_groups = migraphx.reshape %k_cache {dims = [1, 2, 1, 24, 64]} : <1x2x24x64xf16, 3072x1536x64x1> -> <1x2x1x24x64xf16, 3072x1536x1536x64x1>
  %k_repeated = migraphx.multibroadcast %k_groups {out_lens = [1, 2, 4, 24, 64]} : <1x2x1x24x64xf16, 3072x1536x1536x64x1> -> <1x2x4x24x64xf16, 3072x1536x0x64x1>
  %k = migraphx.reshape %k_repeated {dims = [1, 8, 24, 64]} : <1x2x4x24x64xf16, 3072x1536x0x64x1> -> <1x8x24x64xf16, 12288x1536x64x1>
  %v_groups = migraphx.reshape %v_cache {dims = [1, 2, 1, 24, 64]} : <1x2x24x64xf16, 3072x1536x64x1> -> <1x2x1x24x64xf16, 3072x1536x1536x64x1>
  %v_repeated = migraphx.multibroadcast %v_groups {out_lens = [1, 2, 4, 24, 64]} : <1x2x1x24x64xf16, 3072x1536x1536x64x1> -> <1x2x4x24x64xf16, 3072x1536x0x64x1>
  %v = migraphx.reshape %v_repeated {dims = [1, 8, 24, 64]} : <1x2x4x24x64xf16, 3072x1536x0x64x1> -> <1x8x24x64xf16, 12288x1536x64x1>

  // scores = scale * Q @ K.T
  %k_transposed = migraphx.transpose %k {permutation = [0, 1, 3, 2]} : <1x8x24x64xf16, 12288x1536x64x1> -> <1x8x64x24xf16, 12288x1536x1x64>
  %products = migraphx.dot %q, %k_transposed : <1x8x6x64xf16, 3072x64x512x1>, <1x8x64x24xf16, 12288x1536x1x64> -> <1x8x6x24xf16, 1152x144x24x1>
  %scale = migraphx.literal(dense<0.125> : tensor<1xf16>) : <1xf16, 1>
  %scales = migraphx.multibroadcast %scale {out_lens = [1, 8, 6, 24]} : <1xf16, 1> -> <1x8x6x24xf16, 0x0x0x0>
  %scores = migraphx.mul %products, %scales : <1x8x6x24xf16, 1152x144x24x1>, <1x8x6x24xf16, 0x0x0x0> -> <1x8x6x24xf16, 1152x144x24x1>

  // Query i stands at i + past_len, and the keys j beyond that are in its future.
  %i = migraphx.literal(dense<[0, 1, 2, 3, 4, 5]> : tensor<6xsi32>) : <6xsi32, 1>
  %j = migraphx.literal(dense<[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23]> : tensor<24xsi32>) : <24xsi32, 1>
  %position = migraphx.add %i, %past_len : <6xsi32, 1>, <1xsi32, 1> -> <6xsi32, 1>
  %positions = migraphx.broadcast %position {axis = 0 : i64, out_lens = [6, 24]} : <6xsi32, 1> -> <6x24xsi32, 1x0>
  %keys = migraphx.broadcast %j {axis = 1 : i64, out_lens = [6, 24]} : <24xsi32, 1> -> <6x24xsi32, 0x1>
  %future = migraphx.greater %keys, %positions : <6x24xsi32, 0x1>, <6x24xsi32, 1x0> -> <6x24xsi32, 24x1>
  %future_bytes = migraphx.convert %future : <6x24xsi32, 24x1> to <6x24xsi8, 24x1>
  %hidden = migraphx.multibroadcast %future_bytes {out_lens = [1, 8, 6, 24]} : <6x24xsi8, 24x1> -> <1x8x6x24xsi8, 0x0x24x1>
  %minus_inf = migraphx.literal(dense<0xFC00> : tensor<1xf16>) : <1xf16, 1>
  %fill = migraphx.multibroadcast %minus_inf {out_lens = [1, 8, 6, 24]} : <1xf16, 1> -> <1x8x6x24xf16, 0x0x0x0>
  %masked = migraphx.where %hidden, %fill, %scores : <1x8x6x24xsi8, 0x0x24x1>, <1x8x6x24xf16, 0x0x0x0>, <1x8x6x24xf16, 1152x144x24x1> -> <1x8x6x24xf16, 1152x144x24x1>

  // The softmax is in f32, and both products are in f16.
  %logits = migraphx.convert %masked : <1x8x6x24xf16, 1152x144x24x1> to <1x8x6x24xf32, 1152x144x24x1>
  %row_max = migraphx.reduce_max %logits {axes = [3]} : <1x8x6x24xf32, 1152x144x24x1> -> <1x8x6x1xf32, 48x6x1x1>
  %shifted = migraphx.sub %logits, %row_max : <1x8x6x24xf32, 1152x144x24x1>, <1x8x6x1xf32, 48x6x1x1> -> <1x8x6x24xf32, 1152x144x24x1>
  %weights = migraphx.exp %shifted : <1x8x6x24xf32, 1152x144x24x1> -> <1x8x6x24xf32, 1152x144x24x1>
  %row_sum = migraphx.reduce_sum %weights {axes = [3]} : <1x8x6x24xf32, 1152x144x24x1> -> <1x8x6x1xf32, 48x6x1x1>
  %probs = migraphx.div %weights, %row_sum : <1x8x6x24xf32, 1152x144x24x1>, <1x8x6x1xf32, 48x6x1x1> -> <1x8x6x24xf32, 1152x144x24x1>
  %probs_f16 = migraphx.convert %probs : <1x8x6x24xf32, 1152x144x24x1> to <1x8x6x24xf16, 1152x144x24x1>
  %out = migraphx.dot %probs_f16, %v : <1x8x6x24xf16, 1152x144x24x1>, <1x8x24x64xf16, 12288x1536x64x1> -> <1x8x6x64xf16, 3072x384x64x1>
  return %out : !migraphx.shaped<1x8x6x64xf16, 3072x384x64x1>
}
