// Turns packed weights back into bf16 values.

// Calls emit(lower, column, 8 values from that column on, the same before their rounding) for the lane's share of a range.
template <class Emit>
INLINE void read_tile(const Weights& weights, int tile, int range, Emit emit) {
  FORMAT reader;
  reader.open(weights, tile, Walk{range, 1, 1});
#pragma unroll 2
  for (int unit = range * STEPS; unit < min((range + 1) * STEPS, UNITS); ++unit) {
    FORMAT::Raw raw;
    reader.fetch(raw, unit, ToRegisters{});
    reader.finish(raw, unit - range * STEPS, ToRegisters{});
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lower = i / 2, half = i % 2;
      float exact[8];
      auto pair = [&](int j) {
        float &first = exact[2 * j], &second = exact[2 * j + 1];
        if (!FORMAT::SCALED) {
          u32 values = word(reader.operand(raw, 0, lower, half), j);
          first = first_of(values), second = second_of(values);
          return values;
        }
        first = second = 0;
#pragma unroll
        for (int term = 0; term < FORMAT::TERMS; ++term) {
          u32 codes = word(reader.operand(raw, term, lower, half), j);
          float scale = lower ? reader.scale(raw, term).y : reader.scale(raw, term).x;
          first += __fmul_rn(first_of(codes), scale), second += __fmul_rn(second_of(codes), scale);
        }
        return round_pair(first, second);
      };
      emit(lower, unit * UNIT + half * 32 + lane_column(), uint4{pair(0), pair(1), pair(2), pair(3)}, exact);
    }
  }
}

// Whole matrices as [experts, OUT, PADDED_IN] bf16, for cuBLAS. A warp for each short range, so that neighbours write
// along the same rows. The grid's second axis is the expert.
extern "C" __global__ void __launch_bounds__(256) unpack(WEIGHT_PARAMETERS, i64 first_expert, char* matrix) {
  const int index = blockIdx.x * (blockDim.x / 32) + warp(), tile = index / WARPS;
  if (tile >= TILE_COUNT) return;
  matrix += (i64)blockIdx.y * OUT * PADDED_IN * 2;
  read_tile(WEIGHTS_OF((int)(first_expert + blockIdx.y)), tile, index % WARPS, [&](int lower, int column, uint4 values, const float*) {
    i64 row = matrix_row(tile, lower, lane_row());
    if (row >= 0) *(uint4*)(matrix + (row * PADDED_IN + column) * 2) = values;
  });
}

// Rows of an embedding as [ids, IN] fp32. One block for each id.
extern "C" __global__ void __launch_bounds__(WARPS * 32) gather(WEIGHT_PARAMETERS, const i64* ids, float* rows) {
  const int id = max((int)ids[blockIdx.x], 0);
  read_tile(WEIGHTS, id / 16, warp(), [&](int lower, int column, uint4, const float* exact) {
    if (lower * 8 + lane_row() != id % 16) return;
#pragma unroll
    for (int j = 0; j < 8; ++j)
      if (column + j < IN) rows[(i64)blockIdx.x * IN + column + j] = exact[j];
  });
}
