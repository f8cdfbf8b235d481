// Products of many rows on sm_90a, with `linear`'s bits: each instruction adds the same 16 terms, each range of
// units is summed from zero, and the ranges are added in order.
//
// A job is TILES tiles by ROWS rows of x. A block has a warp to multiply each tile, and four more that load weights
// and x into a ring in shared memory, a unit to a slot. The SPLITS blocks of a cluster take a job's ranges in turn.

using Raw = FORMAT::Raw;
using Sums = float[ROWS / 2];  // four for each 8 rows of x, as `mma` has them

constexpr int MULTIPLIERS = TILES * 32, LOADERS = 128;  // threads
constexpr int ROUNDS = WARPS / SPLITS;
constexpr int OWN_GROUPS = ROWS / 8 / SPLITS;  // of 8 rows of x, whose totals this block keeps
using Totals = float[OWN_GROUPS * 4];

constexpr int X_BYTES = ROWS * UNIT * 2 + X_SCALED * 1024;  // the swizzle needs slots of whole KB
constexpr int SLOT_BYTES = X_BYTES + MULTIPLIERS * sizeof(Raw);
constexpr int INBOX_BYTES = SPLITS > 1 ? MULTIPLIERS * sizeof(Sums) : 0;
constexpr int SLOTS = (SHARED_BYTES - INBOX_BYTES - 1024) / SLOT_BYTES;  // the last KB is for barriers

// Twelve warps start with 168 registers each, and the loaders hand some over. Eight have all that they can use.
constexpr bool MOVE_REGISTERS = TILES == 8;
constexpr int LOADER_REGISTERS = ROWS < 128 ? 56 : 40, MULTIPLIER_REGISTERS = (3 * 168 - LOADER_REGISTERS) / 2;

static_assert((TILES == 4 || TILES == 8) && SPLITS <= 2 && WARPS % SPLITS == 0);
static_assert(sizeof(Raw) % 16 == 0 && SLOTS >= 2 && SLOTS < 64);
static_assert(FORMAT::SCALED || !X_SCALED, "activation scales join the weights' own");

// x as [passes, UNITS, X_BYTES], ready to be copied into a slot. A lane holds 8 neighbouring weights, of which each
// instruction takes four. So each 32 columns, as 4 x 4 pairs, are transposed. A thread moves one pair of each four.
INLINE void arrange_row(const char* x, const float* x_scales, i64 source, i64 n, char* arranged) {
  constexpr int ARRANGED_UNITS = EAGER ? 8 : 1;  // by one block
  const int chunk = threadIdx.x % 8, first = blockIdx.y * ARRANGED_UNITS;
  uint4 moved[ARRANGED_UNITS];
#pragma unroll
  for (int i = 0; i < ARRANGED_UNITS; ++i) {
    const u32* pairs = (const u32*)(x + (source * PADDED_IN + (first + i) * UNIT) * 2) + chunk / 4 * 16 + chunk % 4;
    if (first + i < UNITS) moved[i] = {pairs[0], pairs[4], pairs[8], pairs[12]};
  }
#pragma unroll
  for (int i = 0; i < ARRANGED_UNITS; ++i) {
    if (first + i >= UNITS) break;
    char* slot = arranged + (n / ROWS * UNITS + first + i) * X_BYTES;
    *(uint4*)(slot + n % ROWS * 128 + (chunk ^ n % 8) * 16) = moved[i];
    if (X_SCALED && chunk == i) ((float*)(slot + ROWS * 128))[n % ROWS] = x_scales[source * SCALE_BLOCKS + (first + i) / 2];
  }
}

constexpr int TILE_BLOCKS = (TILE_COUNT + TILES - 1) / TILES;

// This block's share of the work. A kernel adds what its jobs are:
//   jobs()                                  their number
//   expert(job), first_tile(job), pass(job) the weights, and the rows of the arranged x
//   rows(job)                               for `store_totals`
//   halved(job)                             whether it has four tiles in place of eight, as only a block's last may
struct Share {
  INLINE int first_job() const { return blockIdx.x / SPLITS; }
  INLINE int next_job(int job) const { return job + gridDim.x / SPLITS; }
  INLINE int split() const { return blockIdx.x % SPLITS; }
  INLINE Walk walk() const { return {split(), ROUNDS, SPLITS}; }
  INLINE int steps() const { return ROUNDS * STEPS - (split() == SPLITS - 1 ? WARPS * STEPS - UNITS : 0); }
};

// A place in the ring. A slot holds x, then each multiplier's Raw in chunks of 16 bytes.
struct Cursor {
  u32 ring, barriers;
  int slot = 0, lap = 0;

  INLINE u32 x() const { return ring + slot * SLOT_BYTES; }
  INLINE u32 chunk(int thread, int index) const { return x() + X_BYTES + (index * MULTIPLIERS + thread) * 16; }
  INLINE Barrier full() const { return {barriers + slot * 16}; }
  INLINE Barrier empty() const { return {barriers + slot * 16 + 8}; }
  INLINE void advance() {
    if (++slot == SLOTS) slot = 0, ++lap;
  }
};

// Where the other block leaves its sums. Two boxes take turns: a block sends a round only once it has received the
// one before, which the other sent after emptying that box.
struct Inbox {
  u32 start, barriers;
  int round = 0;

  INLINE Barrier delivered() const { return {barriers + round % 2 * 8}; }
  INLINE u32 place(int group) const { return start + ((round % 2 * OWN_GROUPS + group) * MULTIPLIERS + threadIdx.x) * 16; }
};

template <class Jobs>
INLINE void load_jobs(Weights weights, const char* arranged, Jobs share, Cursor cursor) {
  const int thread = threadIdx.x - MULTIPLIERS;
  FORMAT readers[TILES / 4];
  auto load_weights = [&](int step, Cursor at, bool halved) {
#pragma unroll
    for (int i = 0; i < TILES / 4; ++i) {
      if (i > 0 && halved) break;
      Raw layout;
      const ToShared load{&layout, at.chunk(i * LOADERS + thread, 0), MULTIPLIERS * 16};
      readers[i].fetch(layout, share.walk().unit(step), load);
      readers[i].finish(layout, step, load);
    }
    at.full().arrive_after_copies();
  };

  for (int job = share.first_job(); job < share.jobs(); job = share.next_job(job)) {
    weights.expert = share.expert(job);
#pragma unroll
    for (int i = 0; i < TILES / 4; ++i)
      readers[i].open(weights, min(share.first_tile(job) + i * 4 + thread / 32, TILE_COUNT - 1), share.walk());
    // These steps' weights load under the previous kernel. They must not wait for `empty` either: a slow warp could
    // find it a whole phase further on.
    int early = 0;
    if (job == share.first_job()) {
#pragma unroll 1
      for (Cursor at = cursor; early < min(SLOTS, share.steps()); at.advance()) load_weights(early++, at, share.halved(job));
      wait_for_previous_kernel();
    }
    const char* x = arranged + (i64)share.pass(job) * UNITS * X_BYTES;
#pragma unroll 1
    for (int step = 0; step < share.steps(); ++step, cursor.advance()) {
      if (step >= early) cursor.empty().await(cursor.lap - 1);  // a new barrier counts phase -1 as over
      if (thread == 0) copy_bulk(cursor.x(), x + share.walk().unit(step) * X_BYTES, X_BYTES, cursor.full());
      __syncwarp();
      if (step >= early) load_weights(step, cursor, share.halved(job));
    }
  }
  await_copies();
}

INLINE Raw read_raw(const Cursor& cursor) {
  cursor.full().await(cursor.lap);
  union { Raw raw; uint4 chunks[sizeof(Raw) / 16]; };
#pragma unroll
  for (int i = 0; i < sizeof(Raw) / 16; ++i) chunks[i] = load_shared(cursor.chunk(threadIdx.x, i));
  return raw;
}

// Whether a format's operands are its raw words. The next unit's are read while `wgmma` still needs these.
template <class>
constexpr bool PASSES_RAW = false;
template <>
constexpr bool PASSES_RAW<Bf16> = true;

// Adds one unit to the sums. It calls meanwhile() while the tensor cores work, once it has done with `raw`.
template <class Meanwhile>
INLINE void multiply_unit(const FORMAT& reader, const Raw& raw, u32 x, Sums& sums, Meanwhile meanwhile) {
#pragma unroll
  for (int term = 0; term < FORMAT::TERMS; ++term) {
    u32 a[4][4];
#pragma unroll
    for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = word(reader.operand(raw, term, i % 2, i / 8), i / 2 % 4);
    if constexpr (PASSES_RAW<FORMAT>) detach(a);
    const float2 scale = reader.scale(raw, term);
    Sums unscaled;
    Sums& target = FORMAT::SCALED ? unscaled : sums;
    pin(a), pin(target);
    open_products();
    wgmma<!FORMAT::SCALED>(target, a[0], x, 0);
#pragma unroll
    for (int i = 1; i < 4; ++i) wgmma<true>(target, a[i], x, i);
    close_products();
    if (term == FORMAT::TERMS - 1) meanwhile();
    await_products();
    pin(a), pin(target);
    if constexpr (FORMAT::SCALED) {
#pragma unroll
      for (int group = 0; group < ROWS / 8; ++group) {
        const float2 x_scales = X_SCALED ? load_shared_pair(x + ROWS * 128 + group * 32 + lane() % 4 * 8) : float2{};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float factor = i < 2 ? scale.x : scale.y;
          if (X_SCALED) factor = __fmul_rn(factor, i % 2 ? x_scales.y : x_scales.x);
          sums[group * 4 + i] = __fmaf_rn(unscaled[group * 4 + i], factor, sums[group * 4 + i]);
        }
      }
    }
  }
}

// Keeps a range's sums for this block's half of the rows, and sends the rest to the thread's twin in the other block.
INLINE void swap_halves(const Sums& sums, int split, const Inbox& inbox, Totals& kept) {
  if (threadIdx.x == 0) inbox.delivered().announce(INBOX_BYTES / 2);
#pragma unroll
  for (int group = 0; group < OWN_GROUPS; ++group) {
    float sent[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float low = sums[group * 4 + i], high = sums[ROWS / 4 + group * 4 + i];
      kept[group * 4 + i] = split ? high : low, sent[i] = split ? low : high;
    }
    send(1 - split, inbox.place(group), sent, inbox.delivered());
  }
}

// Adds both blocks' ranges of a round, in order.
INLINE void add_halves(const Totals& kept, int split, Inbox& inbox, Totals& totals) {
  inbox.delivered().await(inbox.round / 2);
#pragma unroll
  for (int group = 0; group < OWN_GROUPS; ++group) {
    const uint4 received = load_shared(inbox.place(group));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float own = kept[group * 4 + i], other = __uint_as_float(word(received, i));
      totals[group * 4 + i] = __fadd_rn(__fadd_rn(totals[group * 4 + i], split ? other : own), split ? own : other);
    }
  }
  pin(totals);
  ++inbox.round;
}

// All that the four spare warps do in a halved job.
INLINE void release_slots(Cursor cursor, int steps) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    cursor.full().await(cursor.lap);
    __syncwarp();
    if (lane() == 0) cursor.empty().arrive();
  }
}

template <class Jobs>
INLINE void multiply_jobs(Weights weights, const Outputs& outputs, Jobs share, Cursor cursor, Inbox inbox) {
  for (int job = share.first_job(); job < share.jobs(); job = share.next_job(job)) {
    const int tile = share.first_tile(job) + warp();
    weights.expert = share.expert(job);
    FORMAT reader;
    reader.open(weights, min(tile, TILE_COUNT - 1), share.walk());
    wait_for_previous_kernel();
    if (share.halved(job) && __shfl_sync(~0u, warp(), 0) >= 4) return release_slots(cursor, share.steps());

    Totals totals, kept;
#pragma unroll
    for (float& total : totals) total = -0.f;  // adding to it keeps a zero's sign
    Raw raw = read_raw(cursor);
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      Sums sums = {};
#pragma unroll 1
      for (int step = round * STEPS; step < min((round + 1) * STEPS, share.steps()); ++step) {
        const Barrier empty = cursor.empty();
        multiply_unit(reader, raw, cursor.x(), sums, [&] {
          cursor.advance();
          if (step + 1 < share.steps()) raw = read_raw(cursor);
        });
        __syncwarp();
        if (lane() == 0) empty.arrive();
      }
      if constexpr (SPLITS == 1) {
#pragma unroll
        for (int i = 0; i < ROWS / 2; ++i) totals[i] = __fadd_rn(totals[i], sums[i]);
      } else {
        if (round > 0) add_halves(kept, share.split(), inbox, totals);  // a round late, so that it never waits
        swap_halves(sums, share.split(), inbox, kept);
      }
    }
    if constexpr (SPLITS > 1) add_halves(kept, share.split(), inbox, totals);

    // No sooner, or the next kernel's blocks would crowd onto the few multiprocessors that are free.
    if (EAGER && share.next_job(job) >= share.jobs()) let_next_kernel_start();
    store_totals(outputs, tile, share.split() * OWN_GROUPS * 8, share.rows(job), totals);
  }
}

// All that a block does.
template <class Jobs>
INLINE void run_jobs(const Weights& weights, const Outputs& outputs, const char* arranged, Jobs share) {
  extern __shared__ __align__(1024) char shared[];
  const u32 ring = shared_address(shared), barriers = ring + SLOTS * SLOT_BYTES + INBOX_BYTES;
  const Cursor cursor{ring, barriers + 16};
  const Inbox inbox{barriers - INBOX_BYTES, barriers};

  if (threadIdx.x < SLOTS) {
    const Cursor own{ring, cursor.barriers, (int)threadIdx.x};
    own.full().start(LOADERS + 1), own.empty().start(TILES);
  }
  if (threadIdx.x < 2) Barrier{barriers + threadIdx.x * 8}.start(1);
  publish_barriers();
  if (SPLITS > 1) meet_cluster();

  if (__shfl_sync(~0u, warp(), 0) >= TILES) {
    if constexpr (MOVE_REGISTERS) lower_registers<LOADER_REGISTERS>();
    load_jobs(weights, arranged, share, cursor);
  } else {
    if constexpr (MOVE_REGISTERS) raise_registers<MULTIPLIER_REGISTERS>();
    multiply_jobs(weights, outputs, share, cursor, inbox);
  }
}
