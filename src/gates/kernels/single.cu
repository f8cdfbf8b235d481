// The experts of a single row in two kernels, with the bits that `route`, `grouped` and `combine` give it in five.
// Each block ranks the scores for itself, which takes less time than waiting for another kernel would.

#if GATED
// A block for each rank and tile.
extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT_BLOCKS)
    single_gate_up(WEIGHT_PARAMETERS, const float* scores, const char* x, unsigned short* activated) {
  __shared__ int expert;
  wait_for_previous_kernel();
  let_next_kernel_start();  // only now, so that it may read the scores before its own wait
  const int rank = blockIdx.x / TILE_COUNT;
  if (warp() == 0) {
    const Ranking ranking(fenced(scores), rank + 1);
    if (lane() == rank) expert = ranking.expert;
  }
  __syncthreads();
  multiply_tiles(WEIGHTS_OF(expert), blockIdx.x % TILE_COUNT, Activations{x, nullptr, 1}, [&](int tile, int, int g, float gate, float up) {
    RowPair({nullptr, nullptr, activated}, tile, g).store_activated(rank, gate, up);
  });
}
#else
// A block for each tile, with a team for each rank. The first block also leaves the route.
extern "C" __global__ void __launch_bounds__(CHOSEN * WARPS * 32, RESIDENT_BLOCKS)
    single_down(WEIGHT_PARAMETERS, const float* scores, const float* gains, const char* activated, float* sums, int* route_experts,
                float* route_weights) {
  __shared__ int experts[CHOSEN];
  __shared__ float weights[CHOSEN], products[CHOSEN][16];
  let_next_kernel_start();
  if (warp() == 0) {
    const Ranking ranking(scores, CHOSEN);
    const float weight = ranking.weight(gains);
    if (lane() < CHOSEN) experts[lane()] = ranking.expert, weights[lane()] = weight;
  }
  __syncthreads();
  const int rank = warp() / WARPS;
  const Activations row{activated + rank * PADDED_IN * 2, nullptr, 1};
  multiply_tiles<CHOSEN>(WEIGHTS_OF(experts[rank]), blockIdx.x, row, [&](int, int, int g, float upper, float lower) {
    products[rank][g] = upper, products[rank][g + 8] = lower;
  });
  __syncthreads();
  const int own = threadIdx.x, column = blockIdx.x * 16 + own;
  if (own < 16 && column < OUT) sums[column] = weighted_sum(weights, &products[0][own], 16);
  if (blockIdx.x == 0 && own < CHOSEN) route_experts[own] = experts[own], route_weights[own] = weights[own];
}
#endif
