// How a lane's bytes become bf16 operands, format by format. Every code is exact in bf16, so no format needs
// an fp8 instruction, and activations never pass through fp16's narrow range.
//
// A format is a reader of one tile. A weight is the sum, over TERMS, of operand x scale.
//   fetch(unit)                     starts the lane's loads
//   finish(raw, unit)               starts loads that depend on others
//   operand(raw, term, lower, half) 8 weights of the lane's upper or lower row, in one half of the unit
//   scale(raw, term)                for its upper and lower row, if SCALED

template <int UNIT_BYTES, bool ROW_VALUES>
struct PackedTile {
  static constexpr int TERMS = 1;
  static constexpr bool SCALED = true;
  Weights weights;
  int tile;
  float2 row_values;

  INLINE void open(const Weights& all, int index) {
    weights = all, tile = index;
    if (ROW_VALUES) row_values = load_pair(weights.row_values + tile * 8 + lane_row());
  }
  INLINE const char* start(int unit) const { return weights.data + ((i64)tile * UNITS + unit) * UNIT_BYTES; }
  INLINE uint4 chunk(int unit, int index) const { return load_weights(start(unit) + index * 512 + lane() * 16); }
  INLINE float2 block_scale(int unit) const {
    return load_pair(weights.block_values + ((i64)tile * SCALE_BLOCKS + unit / 2) * 8 + lane_row());
  }
  template <class Raw>
  INLINE void finish(Raw&, int) {}
};

// Two E4M3 bytes, moved into a bf16's sign, low exponent bits and mantissa, are their value times 2^-120.
INLINE u32 widen_e4m3(u32 bytes, int pair) {
  return fma_pair((permute(bytes, 0, pair ? 0xb3a2 : 0x9180) << 4) & 0x87f087f0, 0x7b807b80);
}

INLINE uint4 e4m3_operand(const uint4& chunk, int half) {
  u32 a = word(chunk, 2 * half), b = word(chunk, 2 * half + 1);
  return {widen_e4m3(a, 0), widen_e4m3(a, 1), widen_e4m3(b, 0), widen_e4m3(b, 1)};
}

struct Bf16 {
  static constexpr int TERMS = 1;
  static constexpr bool SCALED = false;
  struct Raw { uint4 values[2][2]; };
  const char* rows[2];

  INLINE void open(const Weights& weights, int tile) {
    for (int lower = 0; lower < 2; ++lower) {
      i64 row = max(matrix_row(tile, lower, lane_row()), 0);
      rows[lower] = weights.data + (row * PADDED_IN + lane_column()) * 2;
    }
  }
  INLINE Raw fetch(int unit) const {
    Raw raw;
    for (int lower = 0; lower < 2; ++lower)
      for (int half = 0; half < 2; ++half) raw.values[lower][half] = load_weights(rows[lower] + unit * 128 + half * 64);
    return raw;
  }
  INLINE void finish(Raw&, int) {}
  INLINE uint4 operand(const Raw& raw, int, int lower, int half) const { return raw.values[lower][half]; }
  INLINE float2 scale(const Raw&, int) const { return {1, 1}; }
};

template <bool ROW_VALUES>
struct Fp8 : PackedTile<1024, ROW_VALUES> {
  struct Raw { uint4 codes[2]; float2 scale; };
  INLINE uint4 operand(const Raw& raw, int, int lower, int half) const { return e4m3_operand(raw.codes[lower], half); }
  INLINE float2 scale(const Raw& raw, int) const { return raw.scale; }
};

struct RowFp8 : Fp8<true> {
  INLINE Raw fetch(int unit) const { return {{chunk(unit, 0), chunk(unit, 1)}, row_values}; }
};

struct BlockFp8 : Fp8<false> {
  INLINE Raw fetch(int unit) const { return {{chunk(unit, 0), chunk(unit, 1)}, block_scale(unit)}; }
};

struct TileFp8 : Fp8<false> {
  INLINE Raw fetch(int unit) const {
    return {{chunk(unit, 0), chunk(unit, 1)}, load_pair(weights.block_values + (i64)tile * SCALE_BLOCKS + unit / 2)};
  }
};

struct Fp8Int4 : PackedTile<1536, true> {
  static constexpr int TERMS = 2;
  struct Raw { uint4 codes[2], residual; float2 scale; };

  INLINE Raw fetch(int unit) const {
    return {{chunk(unit, 0), chunk(unit, 1)}, chunk(unit, 2), block_scale(unit)};
  }
  // A nibble in the mantissa of 128 is 128 + code + 8.
  static INLINE u32 widen(u32 nibbles) { return fma_pair((nibbles & 0x000f000f) | 0x43004300, 0x3f803f80, 0xc308c308); }
  INLINE uint4 operand(const Raw& raw, int term, int lower, int half) const {
    if (term == 0) return e4m3_operand(raw.codes[lower], half);
    u32 nibbles = word(raw.residual, 2 * lower + half);
    return {widen(nibbles), widen(nibbles >> 4), widen(nibbles >> 8), widen(nibbles >> 12)};
  }
  INLINE float2 scale(const Raw& raw, int term) const { return term ? raw.scale : row_values; }
};

// A code in a bf16's bits is its value times 2^-126. The group's scale, times 2^118, goes into the operand
// (2 and 4 significant bits multiply exactly), and the 2^8 that is left joins the tensor's scale.
struct Nvfp4 : PackedTile<576, true> {
  struct Raw { uint4 codes; u32 group_scales; };

  INLINE Raw fetch(int unit) const {
    return {chunk(unit, 0), load_word(start(unit) + 512 + lane() / 2 * 4)};
  }
  INLINE uint4 operand(const Raw& raw, int, int lower, int half) const {
    u32 both = fma_pair(widen_e4m3(raw.group_scales, lower), 0x7a807a80);
    u32 scale = permute(both, 0, half ? 0x3232 : 0x1010);
    u32 codes = word(raw.codes, 2 * lower + half);
    // One product makes two shifted copies of each nibble: the mask takes one's sign and the other's size.
    auto even = [&](u32 v) { return fma_pair(((v & 0x000f000f) * 0x1040) & 0x81c081c0, scale); };
    auto odd = [&](u32 v) { return fma_pair(((v & 0x00f000f0) * 0x104) & 0x81c081c0, scale); };
    return {even(codes), odd(codes), even(codes >> 8), odd(codes >> 8)};
  }
  INLINE float2 scale(const Raw&, int) const { return {row_values.x * 256, row_values.y * 256}; }
};

// Rebuilds the bf16 values themselves, so it feeds the same MMAs as Bf16 in the same order.
struct Lossless12 : PackedTile<1536, true> {
  static constexpr bool SCALED = false;
  struct Raw { uint4 low[2], nibbles, drops; };
  float2 header;  // of one of the warp's next 32 units: which lanes have drops, and where those start

  INLINE void open(const Weights& all, int index) {
    PackedTile::open(all, index);
    load_headers(warp() * STEPS);
  }
  INLINE void load_headers(int unit) {
    header = load_pair(weights.block_values + (i64)tile * UNITS + min(unit + lane(), UNITS - 1));
  }
  INLINE Raw fetch(int unit) const { return {{chunk(unit, 0), chunk(unit, 1)}, chunk(unit, 2), {0, 0, 0, 0}}; }
  INLINE void finish(Raw& raw, int unit) {
    int step = unit - warp() * STEPS;
    if (STEPS > 32 && step > 0 && step % 32 == 0) load_headers(unit);
    u32 listed = __shfl_sync(~0u, __float_as_uint(header.x), step % 32);
    u32 first = __shfl_sync(~0u, __float_as_uint(header.y), step % 32);
    if (listed >> lane() & 1) raw.drops = load_weights(weights.side + first + __popc(listed & ((1u << lane()) - 1)));
  }
  INLINE uint4 operand(const Raw& raw, int, int lower, int half) const {
    u32 base = (u32)(lower ? row_values.y : row_values.x) * 0x01010101;
    u32 nibbles = word(raw.nibbles, 2 * lower + half), drops = word(raw.drops, 2 * lower + half);
    u32 high_a = (nibbles & 0x87878787) + base - (drops << 3 & 0x78787878);
    u32 high_b = (__funnelshift_l(nibbles, nibbles, 4) & 0x87878787) + base - (drops >> 1 & 0x78787878);
    u32 low_a = word(raw.low[lower], 2 * half), low_b = word(raw.low[lower], 2 * half + 1);
    return {permute(low_a, high_a, 0x5140), permute(low_a, high_a, 0x7362), permute(low_b, high_b, 0x5140),
            permute(low_b, high_b, 0x7362)};
  }
  INLINE float2 scale(const Raw&, int) const { return {1, 1}; }
};
