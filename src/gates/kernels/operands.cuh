// How a lane's bytes become bf16 operands, format by format. Every code is exact in bf16, so no format needs
// an fp8 instruction, and activations never pass through fp16's narrow range.
//
// A format is a reader of one tile. A weight is the sum, over TERMS, of operand x scale.
//   open(weights, tile, walk)       before all else
//   fetch(raw, unit, load)          starts the lane's loads, each by load(field of raw, address, present)
//   finish(raw, step, load)         starts loads that depend on others, for each step of the walk in turn
//   operand(raw, term, lower, half) 8 weights of the lane's upper or lower row, in one half of the unit
//   scale(raw, term)                for its upper and lower row, if SCALED

template <int UNIT_BYTES, bool ROW_VALUES>
struct PackedTile {
  static constexpr int TERMS = 1, BYTES = UNIT_BYTES;
  static constexpr bool SCALED = true;
  Weights weights;
  int tile;
  float2 row_values;

  INLINE void open(const Weights& all, int index, Walk) {
    weights = all, tile = all.expert * TILE_COUNT + index;
    if (ROW_VALUES) row_values = load_pair(weights.row_values + tile * 8 + lane_row());
  }
  INLINE const char* start(int unit) const { return weights.data + ((i64)tile * UNITS + unit) * UNIT_BYTES; }
  INLINE const char* chunk(int unit, int index) const { return start(unit) + index * 512 + lane() * 16; }
  INLINE const float2* block_scale(int unit) const {
    return weights.block_values + ((i64)tile * SCALE_BLOCKS + (u32)unit / 2) * 8 + lane_row();
  }
  template <class Raw, class Load>
  INLINE void finish(Raw&, int, Load) {}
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

  INLINE void open(const Weights& weights, int tile, Walk) {
    for (int lower = 0; lower < 2; ++lower) {
      i64 row = weights.expert * OUT + max(matrix_row(tile, lower, lane_row()), 0);
      rows[lower] = weights.data + (row * PADDED_IN + lane_column()) * 2;
    }
  }
  template <class Load>
  INLINE void fetch(Raw& raw, int unit, Load load) const {
    for (int lower = 0; lower < 2; ++lower)
      for (int half = 0; half < 2; ++half) load(raw.values[lower][half], rows[lower] + unit * 128 + half * 64, true);
  }
  template <class Load>
  INLINE void finish(Raw&, int, Load) {}
  INLINE uint4 operand(const Raw& raw, int, int lower, int half) const { return raw.values[lower][half]; }
  INLINE float2 scale(const Raw&, int) const { return {1, 1}; }
};

// Any values, in Bf16's layout. Three bf16 terms hold all 24 bits of each.
struct Fp32 {
  static constexpr int TERMS = 3;
  static constexpr bool SCALED = false;
  struct Raw { uint4 values[2][2][2]; };
  const char* rows[2];

  INLINE void open(const Weights& weights, int tile, Walk) {
    for (int lower = 0; lower < 2; ++lower) {
      i64 row = weights.expert * OUT + max(matrix_row(tile, lower, lane_row()), 0);
      rows[lower] = weights.data + (row * PADDED_IN + lane_column()) * 4;
    }
  }
  template <class Load>
  INLINE void fetch(Raw& raw, int unit, Load load) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) load(raw.values[i / 4][i / 2 % 2][i % 2], rows[i / 4] + unit * 256 + i / 2 % 2 * 128 + i % 2 * 16, true);
  }
  template <class Load>
  INLINE void finish(Raw&, int, Load) {}
  static INLINE u32 rest(u32 value, int term) {
    for (int i = 0; i < term; ++i) value = __float_as_uint(__uint_as_float(value) - second_of(value));
    return value;
  }
  static INLINE u32 pair(u32 first, u32 second, int term) { return permute(rest(first, term), rest(second, term), 0x7632); }
  INLINE uint4 operand(const Raw& raw, int term, int lower, int half) const {
    const uint4 a = raw.values[lower][half][0], b = raw.values[lower][half][1];
    return {pair(a.x, a.y, term), pair(a.z, a.w, term), pair(b.x, b.y, term), pair(b.z, b.w, term)};
  }
  INLINE float2 scale(const Raw&, int) const { return {1, 1}; }
};

struct RowFp8 : PackedTile<1024, true> {
  struct Raw { uint4 codes[2]; };

  template <class Load>
  INLINE void fetch(Raw& raw, int unit, Load load) const {
    load(raw.codes[0], chunk(unit, 0), true), load(raw.codes[1], chunk(unit, 1), true);
  }
  INLINE uint4 operand(const Raw& raw, int, int lower, int half) const { return e4m3_operand(raw.codes[lower], half); }
  INLINE float2 scale(const Raw&, int) const { return row_values; }
};

struct BlockFp8 : PackedTile<1024, false> {
  struct Raw { uint4 codes[2]; float2 scale; };

  template <class Load>
  INLINE void fetch(Raw& raw, int unit, Load load) const {
    load(raw.codes[0], chunk(unit, 0), true), load(raw.codes[1], chunk(unit, 1), true), load(raw.scale, block_scale(unit), true);
  }
  INLINE uint4 operand(const Raw& raw, int, int lower, int half) const { return e4m3_operand(raw.codes[lower], half); }
  INLINE float2 scale(const Raw& raw, int) const { return raw.scale; }
};

struct TileFp8 : BlockFp8 {
  template <class Load>
  INLINE void fetch(Raw& raw, int unit, Load load) const {
    load(raw.codes[0], chunk(unit, 0), true), load(raw.codes[1], chunk(unit, 1), true);
    load(raw.scale, weights.block_values + (i64)tile * SCALE_BLOCKS + (u32)unit / 2, true);
  }
};

struct Fp8Int4 : PackedTile<1536, true> {
  static constexpr int TERMS = 2;
  struct Raw { uint4 codes[2], residual; float2 scale; };

  template <class Load>
  INLINE void fetch(Raw& raw, int unit, Load load) const {
    load(raw.codes[0], chunk(unit, 0), true), load(raw.codes[1], chunk(unit, 1), true), load(raw.residual, chunk(unit, 2), true);
    load(raw.scale, block_scale(unit), true);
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

// A code in a bf16's bits is its value times 2^-126, which `scale` then multiplies. formats/nvfp4.py lays three
// pairs where a rotation puts them in place. A product gathers the fourth's bits.
INLINE uint4 e2m1_operand(u32 codes, u32 scale) {
  auto widen = [&](u32 placed) { return fma_pair(placed & 0x81c081c0, scale); };
  return {widen(codes), widen(__funnelshift_r(codes, codes, 3)), widen(__funnelshift_r(codes, codes, 6)),
          widen((codes & 0x001b001b) * 0x4108)};
}

// The group's scale, times 2^118, goes into the operand
// (2 and 4 significant bits multiply exactly), and the 2^8 that is left joins the tensor's scale.
struct Nvfp4 : PackedTile<576, true> {
  struct Raw { uint4 codes; u32 group_scales; };

  template <class Load>
  INLINE void fetch(Raw& raw, int unit, Load load) const {
    load(raw.codes, chunk(unit, 0), true), load(raw.group_scales, start(unit) + 512 + lane() / 2 * 4, true);
  }
  INLINE uint4 operand(const Raw& raw, int, int lower, int half) const {
    u32 both = fma_pair(widen_e4m3(raw.group_scales, lower), 0x7a807a80);
    return e2m1_operand(word(raw.codes, 2 * lower + half), doubled(both, half));
  }
  INLINE float2 scale(const Raw&, int) const { return {row_values.x * 256, row_values.y * 256}; }
};

// Rebuilds the bf16 values themselves, so it feeds the same MMAs as Bf16 in the same order.
struct Lossless12 : PackedTile<1536, true> {
  static constexpr bool SCALED = false;
  struct Raw { uint4 low[2], nibbles, drops; };
  Walk walk;
  float2 header;  // of one of the walk's next 32 units: which lanes have drops, and where those start

  INLINE void open(const Weights& all, int index, Walk units) {
    PackedTile::open(all, index, walk = units);
    load_headers(0);
  }
  INLINE void load_headers(int step) {
    header = load_pair(weights.block_values + (i64)tile * UNITS + min(walk.unit(step + lane()), UNITS - 1));
  }
  template <class Load>
  INLINE void fetch(Raw& raw, int unit, Load load) const {
    load(raw.low[0], chunk(unit, 0), true), load(raw.low[1], chunk(unit, 1), true), load(raw.nibbles, chunk(unit, 2), true);
  }
  template <class Load>
  INLINE void finish(Raw& raw, int step, Load load) {
    u32 listed = __shfl_sync(~0u, __float_as_uint(header.x), step % 32);
    u32 first = __shfl_sync(~0u, __float_as_uint(header.y), step % 32);
    load(raw.drops, weights.side + first + __popc(listed & ((1u << lane()) - 1)), listed >> lane() & 1);
    if (walk.ranges * STEPS > 32 && step % 32 == 31) load_headers(step + 1);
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
