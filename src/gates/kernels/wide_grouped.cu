// `grouped` for groups of ROWS rows on sm_90a, with the same bits. Each group is a pass.

// The spare rows of a group are left as they are: no other row's result depends on them.
extern "C" __global__ void __launch_bounds__(256)
    arrange_groups(const int* choices, const int4* spans, const char* x, const float* x_scales, i64 sharing, char* arranged) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int n = blockIdx.x * 32 + threadIdx.x / 8;
  const int4 span = fenced(spans)[n / ROWS];
  if (n % ROWS >= span.z) return;
  arrange_row(x, x_scales, choices[span.y + n % ROWS] / (int)sharing, n, arranged);
}

struct GroupedJobs : Share {
  const int* choices;
  const int4* spans;
  int groups;

  INLINE int jobs() const { return TILE_BLOCKS * groups; }
  INLINE bool halved(int) const { return false; }
  INLINE int expert(int job) const { return spans[pass(job)].x; }
  INLINE int first_tile(int job) const { return job % TILE_BLOCKS * TILES; }
  INLINE int pass(int job) const { return job / TILE_BLOCKS; }
  INLINE ChosenRows rows(int job) const { return {choices + spans[pass(job)].y, spans[pass(job)].z}; }
};

extern "C" __global__ void __launch_bounds__(MULTIPLIERS + LOADERS, 1)
    wide_grouped(WEIGHT_PARAMETERS, const int* choices, const int4* spans, const char* arranged, float* products,
                 unsigned short* activated) {
  static_assert(SPLITS == 1);
  wait_for_previous_kernel();
  spans = fenced(spans);
  run_jobs(WEIGHTS, {nullptr, products, activated}, arranged, GroupedJobs{{}, choices, spans, spans->w});
}
