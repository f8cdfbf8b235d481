// `linear` for wide batches on sm_90a.
//
// What bounds it at batch 256, for the 8B shape's gate_up on an H200:
// - The products alone take 99 us, the loads add 17 and the stores 7. A second set of sums must stay in registers to
//   keep the order of addition, so a block takes only 128 x 128 outputs.
// - A multiprocessor takes in about 75 GB/s at most. The tensor copy engine was no faster.
// - FP8's time goes to decoding the weights and scaling the sums. Decoding the next unit under the products was 5 to
//   23% slower, and two warp groups that take turns at the tensor cores gained nothing.
// - In Lossless12, a unit of 8 tiles takes 480 ns at 128 rows of x and still 380 ns at 32, where `linear` is as fast.
//   Bulk copies of the weights by the loading warps were up to 34% slower, and decoding half a unit under the products
//   gained nothing. With 256 rows in a block, a prefill was no faster than unpacking for cuBLAS.

extern "C" __global__ void __launch_bounds__(256) arrange(const char* x, const float* x_scales, i64 rows, char* arranged) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const i64 n = blockIdx.x * 32 + threadIdx.x / 8;
  arrange_row(fenced(x), fenced(x_scales), min(n, rows - 1), n, arranged);  // spare rows repeat the last
}

// Jobs that read the same weights for different rows of x are neighbours. If HALVED, those of the last round,
// which would leave most blocks idle, are each cut in two.
struct Passes : Share {
  int passes, all_rows, whole = TILE_BLOCKS * passes / gridDim.x * gridDim.x;

  INLINE int jobs() const { return HALVED ? 2 * TILE_BLOCKS * passes - whole : TILE_BLOCKS * passes; }
  INLINE bool halved(int job) const { return HALVED && job >= whole; }
  INLINE int uncut(int job) const { return halved(job) ? (job + whole) / 2 : job; }
  INLINE int expert(int) const { return 0; }
  INLINE int first_tile(int job) const { return uncut(job) / passes * TILES + (halved(job) ? (job - whole) % 2 * 4 : 0); }
  INLINE int pass(int job) const { return uncut(job) % passes; }
  INLINE PassRows rows(int job) const { return {pass(job) * ROWS, all_rows}; }
};

extern "C" __global__ void __launch_bounds__(MULTIPLIERS + LOADERS, 1)
#if SPLITS > 1
    __cluster_dims__(SPLITS, 1, 1)
#endif
    wide(WEIGHT_PARAMETERS, const float* bias, const char* arranged, i64 rows, float* products, unsigned short* activated) {
  static_assert(!HALVED || (TILES == 8 && SPLITS == 1));
  run_jobs(WEIGHTS, {bias, products, activated}, arranged, Passes{{}, ((int)rows + ROWS - 1) / ROWS, (int)rows});
}
