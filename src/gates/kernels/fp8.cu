// Products of FP8 weights and FP8 rows on the tensor cores of sm_90a. fp8_rows.py lays the rows out.
//
// Only `wgmma` multiplies FP8 there, so every batch takes this kernel. It keeps fewer bits of a sum than fp32 has, so
// each block of 128 columns starts from zero, and the blocks are scaled and added in order, in fp32. The SPLITS thread
// blocks of a cluster each take a range of columns, and that is the one choice that changes bits.
//
// A job is TILES tiles by ROWS rows of x. WARPS warps multiply. One more loads the weights into a ring in shared memory,
// and another loads x.
//
// A prefill of the 8B shape on an H200 reaches 1,160 TFLOP/s, and cuBLAS 1,470 when it skips those sums in fp32. A block's
// two sets of sums fill the registers at 256 x 128 outputs, and the tensor cores idle while it stores them.

using Sums = float[ROWS / 2];  // four for each 8 rows of x, as `mma` has them

constexpr int OWN_TILES = TILES / WARPS, GROUPS = ROWS / 8;
constexpr int RANGE = (SCALE_BLOCKS + SPLITS - 1) / SPLITS;
constexpr int TILE_BLOCKS = (TILE_COUNT + TILES - 1) / TILES;

constexpr int X_BYTES = ROWS * 128, TILE_BYTES = 2 * FORMAT::BYTES, SLOT_BYTES = X_BYTES + TILES * TILE_BYTES;
constexpr int OWN_GROUPS = (GROUPS + SPLITS - 1) / SPLITS;
constexpr int INBOX_BYTES = SPLITS > 1 ? SPLITS * WARPS * OWN_GROUPS * 512 : 0;
constexpr int NOTE_BYTES = ROWS * 4 + 16;  // of each slot: the scales of x, and two barriers
constexpr int SLOTS = (SHARED_BYTES - INBOX_BYTES - 16) / (SLOT_BYTES + NOTE_BYTES);

// Twelve warps start with 168 registers each. Where that is too few, the last four hand theirs over.
constexpr bool MOVE_REGISTERS = WARPS == 8 && OWN_TILES * ROWS >= 128;
constexpr int THREADS = 32 * (WARPS + (MOVE_REGISTERS ? 4 : 2));

static_assert(WARPS % 4 == 0 && WARPS % SPLITS == 0 && (SPLITS == 1 || OWN_TILES == 1) && SLOTS >= 2 && SLOTS <= THREADS);

// Whether a format has one scale for a whole row, which is then applied once, at the end.
template <class>
constexpr bool SCALED_BY_ROW = false;
template <>
constexpr bool SCALED_BY_ROW<RowFp8> = true;

struct Job {
  int expert, first_tile, first_row, rows;
  const int* choices;

  INLINE int tile(int index) const { return min(first_tile + index, TILE_COUNT - 1); }
  INLINE auto stored() const {
    if constexpr (ROUTED) return ChosenRows{choices, rows};
    else return PassRows{first_row, first_row + rows};
  }
};

// If ROUTED, each group of an expert's choices is a pass. Jobs that share the larger operand are neighbours.
struct Jobs {
  int rows;
  const int* choices;
  const int4* spans;

  INLINE int passes() const { return ROUTED ? spans->w : (rows + ROWS - 1) / ROWS; }
  INLINE Job job(int index) const {
    const int pass = ROUTED ? index / TILE_BLOCKS : index % passes();
    if (!ROUTED) return {0, index / passes() * TILES, pass * ROWS, min(ROWS, rows - pass * ROWS), nullptr};
    return {spans[pass].x, index % TILE_BLOCKS * TILES, pass * ROWS, spans[pass].z, choices + spans[pass].y};
  }
  template <class Work>
  INLINE void each(Work work) const {
#pragma unroll 1
    for (int index = blockIdx.x / SPLITS; index < TILE_BLOCKS * passes(); index += gridDim.x / SPLITS) work(job(index));
  }
};

INLINE int split() { return blockIdx.x % SPLITS; }
INLINE int first_block() { return split() * RANGE; }
INLINE int end_block() { return min(first_block() + RANGE, SCALE_BLOCKS); }
INLINE bool is_half(int block) { return UNITS % 2 && block == SCALE_BLOCKS - 1; }

// A place in the ring. A slot holds one block of columns: of x, then of each tile.
struct Slot {
  u32 ring;
  int index = 0, lap = 0;

  INLINE u32 x() const { return ring + index * SLOT_BYTES; }
  INLINE u32 tile(int tile) const { return x() + X_BYTES + tile * TILE_BYTES; }
  INLINE u32 x_scales() const { return ring + SLOTS * SLOT_BYTES + index * NOTE_BYTES; }
  INLINE Barrier full() const { return {x_scales() + ROWS * 4}; }
  INLINE Barrier empty() const { return {x_scales() + ROWS * 4 + 8}; }
  INLINE void advance() {
    if (++index == SLOTS) index = 0, ++lap;
  }
};

// Where the blocks of a cluster leave their sums. Each adds up every SPLITS-th group of 8 rows of a warp.
struct Inbox {
  u32 start;

  INLINE Barrier delivered() const { return {start + INBOX_BYTES}; }
  INLINE u32 place(int sender, int own) const { return start + ((sender * WARPS + warp()) * OWN_GROUPS + own) * 512 + lane() * 16; }
};

// Calls load(job, block, slot) as slots come free.
template <class Load>
INLINE void fill_ring(const Jobs& jobs, Slot slot, Load load) {
  jobs.each([&](const Job& job) {
#pragma unroll 1
    for (int block = first_block(); block < end_block(); ++block, slot.advance()) {
      slot.empty().await(slot.lap - 1);  // a new barrier counts phase -1 as over
      load(job, block, slot);
    }
  });
}

// Calls scale(sum's index, its factor) for the weights' `scale`, times that of the sum's row of x if WITH_X.
template <bool WITH_X, class Scale>
INLINE void each_factor(float2 weights, const Slot& slot, Scale scale) {
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    const float2 x = WITH_X ? load_shared_pair(slot.x_scales() + group * 32 + lane() % 4 * 8) : float2{1, 1};
#pragma unroll
    for (int i = 0; i < 4; ++i) scale(group * 4 + i, (i < 2 ? weights.x : weights.y) * (i % 2 ? x.y : x.x));
  }
}

// A lane's 8 weights in each 32 columns are its operands as they lie, since x is transposed to match.
INLINE void multiply_block(const Slot& slot, int tile, int block, float2 scale, Sums& sums) {
  u32 a[4][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int unit = i / 2, lower = i % 2;
    const uint4 codes = unit && is_half(block) ? uint4{} : load_shared(slot.tile(tile) + i * 512 + lane() * 16);
#pragma unroll
    for (int j = 0; j < 4; ++j) a[2 * unit + j / 2][j % 2 * 2 + lower] = word(codes, j);
  }
  Sums unscaled;
  pin(a), pin(unscaled);
  open_products();
  wgmma<false, true>(unscaled, a[0], slot.x(), 0);
#pragma unroll
  for (int i = 1; i < 4; ++i) wgmma<true, true>(unscaled, a[i], slot.x(), i);
  close_products();
  await_products();
  pin(a), pin(unscaled);
  each_factor<X_SCALED>(SCALED_BY_ROW<FORMAT> ? float2{1, 1} : scale, slot,
                        [&](int i, float factor) { sums[i] = __fmaf_rn(unscaled[i], factor, sums[i]); });
}

// Adds up the cluster's sums, in the order of their ranges.
INLINE void store_shared_sums(const Outputs& outputs, int tile, const Job& job, const Inbox& inbox, const Sums& sums) {
#pragma unroll
  for (int group = 0; group < GROUPS; ++group)
    send((warp() + group) % SPLITS, inbox.place(split(), group / SPLITS), sums + group * 4, inbox.delivered());
  inbox.delivered().await(0);
  float totals[OWN_GROUPS * 4] = {};
#pragma unroll
  for (int own = 0; own < OWN_GROUPS; ++own) {
#pragma unroll
    for (int sender = 0; sender < SPLITS; ++sender) {
      const uint4 part = load_shared(inbox.place(sender, own));
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[own * 4 + i] = __fadd_rn(totals[own * 4 + i], __uint_as_float(word(part, i)));
    }
  }
  store_totals<8 * SPLITS, true>(outputs, tile, (split() + WARPS - warp()) % SPLITS * 8, job.stored(), totals);
}

INLINE void multiply_job(Weights weights, const Outputs& outputs, const Job& job, Slot& slot, const Inbox& inbox) {
  weights.expert = job.expert;
  FORMAT readers[OWN_TILES];
  FORMAT::Raw next[OWN_TILES];  // only its scales are used
#pragma unroll
  for (int t = 0; t < OWN_TILES; ++t) {
    readers[t].open(weights, job.tile(t * WARPS + warp()), Walk{});
    readers[t].fetch(next[t], 2 * first_block(), LoadScales{});
  }
  wait_for_previous_kernel();

  Sums sums[OWN_TILES] = {};
#pragma unroll 1
  for (int block = first_block(); block < end_block(); ++block, slot.advance()) {
    const bool last = block + 1 == end_block();
    slot.full().await(slot.lap);
#pragma unroll
    for (int t = 0; t < OWN_TILES; ++t) {
      const float2 scale = readers[t].scale(next[t], 0);
      if (!last) readers[t].fetch(next[t], 2 * block + 2, LoadScales{});
      multiply_block(slot, t * WARPS + warp(), block, scale, sums[t]);
      if (last)
        each_factor<!X_SCALED>(SCALED_BY_ROW<FORMAT> ? scale : float2{1, 1}, slot,
                               [&](int i, float factor) { sums[t][i] = __fmul_rn(sums[t][i], factor); });
    }
    __syncwarp();
    if (lane() == 0) slot.empty().arrive();
  }
  if (LATE) let_next_kernel_start();
#pragma unroll
  for (int t = 0; t < OWN_TILES; ++t) {
    const int tile = job.first_tile + t * WARPS + warp();
    if constexpr (SPLITS > 1) store_shared_sums(outputs, tile, job, inbox, sums[t]);
    else store_totals<8, true>(outputs, tile, 0, job.stored(), sums[t]);
  }
}

// With SPLITS, each cluster has one job. `places` is the number of rows that `codes` and `x_scales` have room for.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
#if SPLITS > 1
    __cluster_dims__(SPLITS, 1, 1)
#endif
    fp8(WEIGHT_PARAMETERS, const float* bias, const char* codes, const float* x_scales, i64 places, i64 rows,
        const int* choices, const int4* spans, float* products, unsigned short* activated) {
  extern __shared__ __align__(1024) char shared[];
  Slot slot{shared_address(shared)};
  const Inbox inbox{slot.ring + SLOTS * (SLOT_BYTES + NOTE_BYTES)};
  if (!LATE) let_next_kernel_start();
  if (threadIdx.x < SLOTS) {
    const Slot own{slot.ring, (int)threadIdx.x};
    own.full().start(2), own.empty().start(WARPS);
  }
  if (SPLITS > 1 && threadIdx.x == 0) inbox.delivered().start(1), inbox.delivered().announce(WARPS * GROUPS * 512);
  publish_barriers();
  if (SPLITS > 1) meet_cluster();
  if (ROUTED) wait_for_previous_kernel();  // no weight can be loaded before the route is known
  const Jobs jobs{(int)rows, fenced(choices), fenced(spans)};

  const int role = __shfl_sync(~0u, warp(), 0) - WARPS;
  if (role < 0) {
    if constexpr (MOVE_REGISTERS) raise_registers<232>();
    jobs.each([&](const Job& job) { multiply_job(WEIGHTS, {bias, products, activated}, job, slot, inbox); });
    return;
  }
  if constexpr (MOVE_REGISTERS) lower_registers<40>();
  if (role == 0 && lane() == 0) {
    fill_ring(jobs, slot, [&](const Job& job, int block, const Slot& free) {
      const int bytes = is_half(block) ? FORMAT::BYTES : TILE_BYTES;
      free.full().announce(TILES * bytes);
#pragma unroll
      for (int t = 0; t < TILES; ++t) {
        const i64 unit = (i64)(job.expert * TILE_COUNT + job.tile(t)) * UNITS + 2 * block;
        copy_once(free.tile(t), data + unit * FORMAT::BYTES, bytes, free.full());
      }
    });
  } else if (role == 1 && lane() == 0) {
    wait_for_previous_kernel();
    // The spare rows of a slot are left as they are: no other row's result depends on them.
    fill_ring(jobs, slot, [&](const Job& job, int block, const Slot& free) {
      const int bytes = job.rows * 128, scale_bytes = (job.rows + 3) / 4 * 16;
      free.full().announce(bytes + scale_bytes);
      copy_announced(free.x(), codes + (block * places + job.first_row) * 128, bytes, free.full());
      copy_announced(free.x_scales(), x_scales + X_SCALED * block * places + job.first_row, scale_bytes, free.full());
    });
  }
}
