// One thread block multiplies TILES tiles of weights by up to 8 x GROUPS rows of activations.
// TILES, GROUPS and DEPTH change the speed alone. Each output's terms are added in the same order
// whatever they are: unit by unit within a warp, then warp by warp.

using Raw = FORMAT::Raw;
using Sums = float[GROUPS][4];

struct Activations {
  const char* values;   // [rows, PADDED_IN] bf16
  const float* scales;  // [rows, SCALE_BLOCKS], if X_SCALED
  int rows;

  INLINE i64 row(int n) const { return min(n, rows - 1); }  // spare columns repeat the last row
};

INLINE void multiply_unit(const FORMAT& reader, const Raw& raw, const uint4 (&x)[GROUPS][2],
                          const float2 (&x_scales)[GROUPS], Sums& sums) {
#pragma unroll
  for (int term = 0; term < FORMAT::TERMS; ++term) {
    Sums unscaled = {};
    Sums& target = FORMAT::SCALED ? unscaled : sums;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4 upper = reader.operand(raw, term, 0, half), lower = reader.operand(raw, term, 1, half);
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        mma(target[group], upper.x, lower.x, upper.y, lower.y, x[group][half].x, x[group][half].y);
        mma(target[group], upper.z, lower.z, upper.w, lower.w, x[group][half].z, x[group][half].w);
      }
    }
    if constexpr (FORMAT::SCALED) {
      float2 scale = reader.scale(raw, term);
#pragma unroll
      for (int i = 0; i < GROUPS * 4; ++i) {
        float factor = i % 4 < 2 ? scale.x : scale.y;
        if (X_SCALED) factor = __fmul_rn(factor, i % 2 ? x_scales[i / 4].y : x_scales[i / 4].x);
        sums[i / 4][i % 4] = __fmaf_rn(unscaled[i / 4][i % 4], factor, sums[i / 4][i % 4]);
      }
    }
  }
}

// Calls emit(tile, x's row, g, product of the tile's row g, product of its row g + 8) once for each.
// A block of several TEAMS, of WARPS warps each, makes as many products side by side.
template <int TEAMS = 1, class Rows = Activations, class Emit>
INLINE void multiply_tiles(const Weights& weights, int first_tile, Rows x, Emit emit) {
  static_assert(FORMAT::SCALED || !X_SCALED, "activation scales join the weights' own");
  constexpr bool EVEN = UNITS == WARPS * STEPS && STEPS % DEPTH == 0;
  const int team = TEAMS > 1 ? warp() / WARPS : 0, range = warp() - team * WARPS;
  const int first = range * STEPS, end = min(first + STEPS, UNITS);

  FORMAT readers[TILES];
  Raw raw[DEPTH][TILES];
  auto fetch = [&](int unit) {
#pragma unroll
    for (int i = 0; i < DEPTH * TILES; ++i)
      if (EVEN || unit + i / TILES < end)
        readers[i % TILES].fetch(raw[i / TILES][i % TILES], unit + i / TILES, ToRegisters{});
    __syncwarp();  // keeps the assembler from putting a first use between these loads
#pragma unroll
    for (int i = 0; i < DEPTH * TILES; ++i)
      if (EVEN || unit + i / TILES < end)
        readers[i % TILES].finish(raw[i / TILES][i % TILES], unit - first + i / TILES, ToRegisters{});
  };
#pragma unroll
  for (int t = 0; t < TILES; ++t) readers[t].open(weights, min(first_tile + t, TILE_COUNT - 1), Walk{range, 1, 1});
  fetch(first);

  wait_for_previous_kernel();
  x.values = fenced(x.values), x.scales = fenced(x.scales);

  Sums sums[TILES] = {};
#pragma unroll 1
  for (int unit = first;;) {
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      if (!EVEN && unit + d >= end) break;
      uint4 values[GROUPS][2];
      float2 scales[GROUPS] = {};
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        const char* row = x.values + (x.row(group * 8 + lane_row()) * PADDED_IN + lane_column()) * 2;
        for (int half = 0; half < 2; ++half) values[group][half] = load_activations(row + (unit + d) * 128 + half * 64);
        auto scale = [&](int i) { return x.scales[x.row(group * 8 + lane() % 4 * 2 + i) * SCALE_BLOCKS + (unit + d) / 2]; };
        if (X_SCALED) scales[group] = {scale(0), scale(1)};
      }
#pragma unroll
      for (int t = 0; t < TILES; ++t) multiply_unit(readers[t], raw[d][t], values, scales, sums[t]);
    }
    if (DEPTH >= STEPS || (unit += DEPTH) >= end) break;
    fetch(unit);
  }

  __shared__ float2 all_parts[TEAMS][WARPS][GROUPS * 8][8];
  auto& parts = all_parts[team];
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
    if (t > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < GROUPS * 2; ++i)
      parts[range][i / 2 * 8 + lane() % 4 * 2 + i % 2][lane_row()] = {sums[t][i / 2][i % 2], sums[t][i / 2][i % 2 + 2]};
    __syncthreads();
    for (int i = threadIdx.x - team * WARPS * 32; i < x.rows * 8 && first_tile + t < TILE_COUNT; i += WARPS * 32) {
      float2 total = parts[0][i / 8][i % 8];
#pragma unroll
      for (int w = 1; w < WARPS; ++w) total.x += parts[w][i / 8][i % 8].x, total.y += parts[w][i / 8][i % 8].y;
      emit(first_tile + t, i / 8, i % 8, total.x, total.y);
    }
  }
}
