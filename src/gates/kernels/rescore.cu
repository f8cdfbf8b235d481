// Scores chosen rows of an output head, with the bits that `linear` would give them.

static_assert(TILES == 1 && GROUPS == 1 && !GATED);

// One block for each row of x: the score of one id, and the row's guarded L2 norm.
extern "C" __global__ void __launch_bounds__(WARPS * 32)
    score(WEIGHT_PARAMETERS, const char* x, const i64* ids, float* scores, float* norms) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const char* row = fenced(x) + (i64)blockIdx.x * PADDED_IN * 2;
  const int id = max((int)fenced(ids)[blockIdx.x], 0);

  multiply_tiles(WEIGHTS, id / 16, {row, nullptr, 1}, [&](int, int, int g, float upper, float lower) {
    if (g == id % 8) scores[blockIdx.x] = id % 16 < 8 ? upper : lower;
  });

  double squares = 0;  // fp64 neither overflows nor underflows on bf16
  for (int i = threadIdx.x; i < PADDED_IN / 8; i += WARPS * 32) {
    uint4 pairs = load_activations(row + i * 16);
    for (int j = 0; j < 4; ++j) {
      double a = first_of(word(pairs, j)), b = second_of(word(pairs, j));
      squares += a * a + b * b;
    }
  }
  for (int offset = 16; offset; offset /= 2) squares += __shfl_xor_sync(~0u, squares, offset);
  __shared__ double parts[WARPS];
  if (lane() == 0) parts[warp()] = squares;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int w = 1; w < WARPS; ++w) squares += parts[w];
    float norm = sqrt(squares);
    norms[blockIdx.x] = norm < LARGEST_FACTOR ? norm + SMALLEST_FACTOR : __int_as_float(0x7f800000);
  }
}

// Replaces every score that could reach its row's floor. A thread screens one id for 8 rows of x, and the block
// then multiplies only the tiles that hold a survivor. Likely tokens have neighbouring ids, so a block's tiles
// lie far apart.
extern "C" __global__ void __launch_bounds__(WARPS * 32)
    rescore(WEIGHT_PARAMETERS, const char* x, i64 rows, float* scores, const float* floors, const float* norms,
            const float* slack) {
  constexpr int SCREENED_TILES = WARPS * 2;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const i64 first_row = blockIdx.y * 8;
  const int count = min(8, (int)(rows - first_row));
  scores = fenced(scores) + first_row * OUT, floors = fenced(floors), norms = fenced(norms);

  const int id = (blockIdx.x + threadIdx.x / 16 * gridDim.x) * 16 + threadIdx.x % 16;
  u32 survivors = 0;
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    if (n >= count || id >= OUT) continue;
    float best_case = scores[(i64)n * OUT + id];
    if (slack) best_case = __fmaf_ru(norms[first_row + n], slack[id], best_case);
    survivors |= u32(!(best_case < floors[first_row + n])) << n;
  }
  __shared__ u32 rows_of_id[SCREENED_TILES][16], ids_of_warp[WARPS];
  rows_of_id[threadIdx.x / 16][threadIdx.x % 16] = survivors;
  u32 ids = __ballot_sync(~0u, survivors);
  if (lane() == 0) ids_of_warp[warp()] = ids;
  if (!__syncthreads_or(survivors)) return;

  for (int i = 0; i < SCREENED_TILES; ++i) {
    if (!(ids_of_warp[i / 2] >> i % 2 * 16 & 0xffff)) continue;
    Activations rows_of_block{x + first_row * PADDED_IN * 2, nullptr, count};
    multiply_tiles(WEIGHTS, blockIdx.x + i * gridDim.x, rows_of_block, [&](int tile, int n, int g, float upper, float lower) {
      // Only a row's own survivors: a neighbour's would change its bits.
      if (rows_of_id[i][g] >> n & 1) scores[(i64)n * OUT + tile * 16 + g] = upper;
      if (rows_of_id[i][g + 8] >> n & 1) scores[(i64)n * OUT + tile * 16 + g + 8] = lower;
    });
    __syncthreads();
  }
}
