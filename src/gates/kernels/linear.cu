// products = x times the weights' transpose, plus a bias. A gated matrix can also give SiLU(gate) x up.
// Either output may be null. Blocks that read the same weights for different rows of x are neighbours.

extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT_BLOCKS)
    linear(WEIGHT_PARAMETERS, const float* bias, const char* x, const float* x_scales, i64 rows, float* products,
           unsigned short* activated) {
  let_next_kernel_start();
  constexpr int ROWS = GROUPS * 8;
  const int passes = ((int)rows + ROWS - 1) / ROWS;
  const i64 first_row = blockIdx.x % passes * ROWS;
  Activations rows_of_block{x + first_row * PADDED_IN * 2, x_scales + first_row * SCALE_BLOCKS,
                            min(ROWS, (int)(rows - first_row))};

  multiply_tiles(WEIGHTS, blockIdx.x / passes * TILES, rows_of_block, [&](int tile, int n, int g, float upper, float lower) {
    float values[2] = {upper, lower};
    for (int i = 0; i < 2; ++i) {
      int row = matrix_row(tile, i, g);
      if (row < 0) return;
      if (bias) values[i] += bias[row];
      if (products) products[(first_row + n) * OUT + row] = values[i];
    }
    if (GATED && activated) {
      float silu = values[0] / (1 + expf(-values[0]));
      activated[(first_row + n) * (OUT / 2) + tile * 8 + g] = round_pair(__fmul_rn(silu, values[1]), 0);
    }
  });
}
