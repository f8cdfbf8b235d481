// Writes a packed matrix out as [OUT, PADDED_IN] bf16, for cuBLAS. One block for each tile.

extern "C" __global__ void __launch_bounds__(WARPS * 32) unpack(WEIGHT_PARAMETERS, char* matrix) {
  FORMAT reader;
  reader.open(WEIGHTS, blockIdx.x);
#pragma unroll 2
  for (int unit = warp() * STEPS; unit < min((warp() + 1) * STEPS, UNITS); ++unit) {
    FORMAT::Raw raw = reader.fetch(unit);
    reader.finish(raw, unit);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lower = i / 2, half = i % 2;
      auto pair = [&](int j) {
        if (!FORMAT::SCALED) return word(reader.operand(raw, 0, lower, half), j);
        float first = 0, second = 0;
#pragma unroll
        for (int term = 0; term < FORMAT::TERMS; ++term) {
          u32 codes = word(reader.operand(raw, term, lower, half), j);
          float scale = lower ? reader.scale(raw, term).y : reader.scale(raw, term).x;
          first += __fmul_rn(first_of(codes), scale), second += __fmul_rn(second_of(codes), scale);
        }
        return round_pair(first, second);
      };
      i64 row = matrix_row(blockIdx.x, lower, lane_row());
      if (row >= 0)
        *(uint4*)(matrix + (row * PADDED_IN + unit * UNIT + half * 32 + lane_column()) * 2) = {pair(0), pair(1), pair(2), pair(3)};
    }
  }
}
