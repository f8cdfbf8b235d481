// `linear` for a single row of x in a scaled format, with its bits, on sm_90.
//
// One row would leave seven of an `mma`'s eight columns idle. Here column c holds x's part of every eighth unit from
// the c-th, so one load of x serves eight units. A scaled format starts each unit from zero, so only the running sum
// must follow the columns from lane to lane.
//
// Prefetching weights into L2 was slower. A ring of them in shared memory helps here on some matrices, and slows
// `linear`. At widths of 5,120 and 8,192 some tilings lost to `linear`, which keeps those matrices.

static_assert(FORMAT::SCALED);
constexpr int COLUMNS = 8;
constexpr int RING = DEPTH * STAGES;  // the units that a warp has in flight
constexpr int BLOCK_WARPS = WARPS / RANGES;
constexpr bool EVEN = UNITS == WARPS * STEPS;
static_assert(COLUMNS % RING == 0 && (RANGES == 1 || EVEN && WARPS % RANGES == 0 && STEPS % COLUMNS == 0));

// The half of a reader's `load` that `LoadScales` leaves.
struct LoadBytes {
  template <class Field>
  INLINE void operator()(Field& field, const char* address, bool) const {
    if (STAGED) field = *(const Field*)address;
    else ToRegisters{}(field, address, true);
  }
  template <class Field>
  INLINE void operator()(Field&, const Field*, bool) const {}
};

// A warp's units in turn. Their bytes wait in registers, or in shared memory if STAGED.
struct Stream {
  FORMAT reader, bytes;  // `bytes` counts units from the warp's first, or from the start of its ring
  FORMAT::Raw raw[RING];
  u32 first, steps, barriers;

  INLINE Stream(const Weights& weights, u32 own) : first(own * RANGES * STEPS) {
    extern __shared__ __align__(128) char rings[];
    __shared__ i64 all_barriers[BLOCK_WARPS][STAGES];
    steps = EVEN ? RANGES * STEPS : min(STEPS, UNITS - first);
    reader.open(weights, blockIdx.x, own_range());
    bytes.tile = 0, bytes.weights.data = STAGED ? rings + own * RING * FORMAT::BYTES : reader.start(first);
    if (STAGED) {
      barriers = shared_address(all_barriers[own]);
      if (lane() < STAGES) barrier(lane()).start(1);
      publish_barriers();
    }
#pragma unroll
    for (int slot = 0; slot < RING; slot += DEPTH) fetch(slot, slot);
  }
  INLINE Barrier barrier(int stage) const { return {barriers + stage * 8}; }

  // Starts the loads of a stage.
  INLINE void fetch(int slot, u32 step) {
    // gridDim.y is 1. A branch that the assembler cannot foresee keeps it from scattering these loads, and spilling.
    if (step >= (!STAGED && STAGES > 1 ? steps * gridDim.y : steps)) return;
    __syncwarp();  // every lane has read what was there
    if (STAGED && lane() == 0)
      copy_bulk(shared_address(bytes.start(slot)), reader.start(first + step), min(DEPTH, steps - step) * FORMAT::BYTES,
                barrier(slot / DEPTH));
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      if (!(EVEN && STEPS % DEPTH == 0) && step + d >= steps) break;
      reader.fetch(raw[slot + d], first + step + d, LoadScales{});
      if (!STAGED) bytes.fetch(raw[slot + d], step + d, LoadBytes{});
    }
  }
  INLINE const FORMAT::Raw& take(int slot, u32 step) {
    if (STAGED && slot % DEPTH == 0) barrier(slot / DEPTH).await(step / RING);
    if (STAGED) bytes.fetch(raw[slot], slot, LoadBytes{});
    return raw[slot];
  }
  INLINE void release(int slot, u32 step) {
    if (slot % DEPTH == DEPTH - 1) fetch(slot + 1 - DEPTH, step + 1 - DEPTH + RING);
  }
};

// An `mma` leaves column c in lane c / 2 of each four, so after an odd column that lane hands its sums on.
INLINE float2 add_unit(const FORMAT& reader, const FORMAT::Raw& raw, const uint4 (&x)[2], int column, float2 sums) {
#pragma unroll
  for (int term = 0; term < FORMAT::TERMS; ++term) {
    float unscaled[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 upper = reader.operand(raw, term, 0, half), lower = reader.operand(raw, term, 1, half);
      mma(unscaled, upper.x, lower.x, upper.y, lower.y, x[half].x, x[half].y);
      mma(unscaled, upper.z, lower.z, upper.w, lower.w, x[half].z, x[half].w);
    }
    const float2 scale = reader.scale(raw, term);
    sums = {__fmaf_rn(unscaled[column % 2], scale.x, sums.x), __fmaf_rn(unscaled[column % 2 + 2], scale.y, sums.y)};
  }
  if (column % 2 == 0) return sums;
  return {__shfl_sync(~0u, sums.x, column / 2, 4), __shfl_sync(~0u, sums.y, column / 2, 4)};
}

// A block for each tile.
extern "C" __global__ void __launch_bounds__(BLOCK_WARPS * 32, RESIDENT_BLOCKS)
    one_row(WEIGHT_PARAMETERS, const float* bias, const char* x, float* products, unsigned short* activated) {
  __shared__ float2 parts[WARPS][8];
  if (!LATE) let_next_kernel_start();
  const u32 own = __shfl_sync(~0u, warp(), 0) % 32;  // which tells the compiler that all lanes agree
  Stream stream(WEIGHTS, own);
  wait_for_previous_kernel();
  if (LATE) let_next_kernel_start();

  x = fenced(x) + (stream.first * UNIT + lane_column()) * 2;
  uint4 next[2];
  auto load_x = [&](u32 step) {
    for (int half = 0; half < 2; ++half) next[half] = load_activations(x + min(step + lane_row(), stream.steps - 1) * 128 + half * 64);
  };
  load_x(0);
#pragma unroll 1
  for (u32 range = 0; range < RANGES; ++range) {
    float2 sums = {};
#pragma unroll 1
    for (u32 round = 0; round < (STEPS + COLUMNS - 1) / COLUMNS; ++round) {
      const u32 start = (range * (STEPS / COLUMNS) + round) * COLUMNS;
      const uint4 values[2] = {next[0], next[1]};
      if (start + COLUMNS < stream.steps) load_x(start + COLUMNS);
#pragma unroll
      for (int column = 0; column < COLUMNS; ++column) {
        const u32 step = start + column;
        if ((!EVEN || column > 0 && column == STEPS % COLUMNS) && step >= stream.steps) break;
        sums = add_unit(stream.reader, stream.take(column % RING, step), values, column, sums);
        stream.release(column % RING, step);
      }
    }
    if (lane() % 4 == (stream.steps - 1) % COLUMNS / 2) parts[own * RANGES + range][lane_row()] = sums;
  }

  __syncthreads();
  if (threadIdx.x >= 8) return;
  float2 total = parts[0][lane()];
#pragma unroll
  for (int w = 1; w < WARPS; ++w) total.x += parts[w][lane()].x, total.y += parts[w][lane()].y;
  const RowPair pair({bias, products, activated}, blockIdx.x, lane());
  if (products) pair.store_products(0, total.x, total.y);
  if (GATED && activated) pair.store_activated(0, total.x, total.y);
}
