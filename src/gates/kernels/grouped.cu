// products[choice] = x times the transpose of that choice's expert, with `linear`'s arithmetic. A block takes some
// tiles of one group's expert, for all the group's rows. An expert's groups are neighbours, so they meet in L2.

struct GatheredRows : Activations {
  int source;  // lane n has the row of x that the group's choice n takes

  INLINE i64 row(int n) const { return __shfl_sync(~0u, source, n); }
};

// `sharing` choices in turn take the same row of x.
extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT_BLOCKS)
    grouped(WEIGHT_PARAMETERS, const int* choices, const int4* spans, const char* x, const float* x_scales, i64 sharing,
            float* products, unsigned short* activated) {
  let_next_kernel_start();
  wait_for_previous_kernel();  // no weight can be loaded before the route is known
  constexpr int BLOCKS = (TILE_COUNT + TILES - 1) / TILES;
  const int4 span = fenced(spans)[blockIdx.x / BLOCKS];
  if (span.z == 0) return;
  choices = fenced(choices) + span.y;
  const GatheredRows rows{{x, x_scales, span.z}, choices[min(lane(), span.z - 1)] / (int)sharing};

  multiply_tiles(WEIGHTS_OF(span.x), blockIdx.x % BLOCKS * TILES, rows, [&](int tile, int n, int g, float upper, float lower) {
    const RowPair pair({nullptr, products, activated}, tile, g);
    if (products) pair.store_products(choices[n], upper, lower);
    if (GATED && activated) pair.store_activated(choices[n], upper, lower);
  });
}
