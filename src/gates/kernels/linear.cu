// products = x times the weights' transpose, on any GPU and for any batch.
// Blocks that read the same weights for different rows of x are neighbours.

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
    const RowPair pair({bias, products, activated}, tile, g);
    if (products) pair.store_products(first_row + n, upper, lower);
    if (GATED && activated) pair.store_activated(first_row + n, upper, lower);
  });
}
