// The readers of formats/integers.py and formats/mxfp4.py, with the interface of operands.cuh.

// (bits & mask) | set, in one instruction. The compiler takes two where both are constants.
INLINE u32 masked_onto(u32 bits, u32 mask, u32 set) {
  u32 v;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(v) : "r"(bits), "r"(mask), "r"(set));
  return v;
}

// A group's scales for a lane's upper and lower row, in the checkpoint's type.
struct Bf16Scales {
  using Stored = u32;
  static INLINE float2 widen(u32 pair) { return {first_of(pair), second_of(pair)}; }
};

struct Fp16Scales : Bf16Scales {
  static INLINE float2 widen(u32 pair) {
    float2 v;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }" : "=f"(v.x), "=f"(v.y) : "r"(pair));
    return v;
  }
};

struct Fp32Scales {
  using Stored = float2;
  static INLINE float2 widen(float2 pair) { return pair; }
};

template <int WIDTH, int TERMS, class Scales, bool CODES_ONLY>
struct IntegerRaw {
  uint4 codes[WIDTH / 4];
  typename Scales::Stored scales[TERMS];
  u32 addends[TERMS];
};

template <int WIDTH, int TERMS, class Scales>
struct IntegerRaw<WIDTH, TERMS, Scales, true> {
  uint4 codes[WIDTH / 4];
};

// An operand is code - zero point, which is exact in bf16. A GROUP of 0 is the whole row. Groups of 32 give a unit
// two scales, so each half is a term of its own, whose operands are zero in the other half.
template <int WIDTH, int GROUP, class Scales, bool ZERO_POINTS>
struct Integers : PackedTile<WIDTH * 128, GROUP == 0> {
  static constexpr int TERMS = GROUP == 32 ? 2 : 1;
  static constexpr int SPAN = GROUP ? GROUP : PADDED_IN, SPANS = (PADDED_IN + SPAN - 1) / SPAN;
  static constexpr u32 ONE = 0x3f803f80, MINUS_ONE = 0xbf80bf80, PLUS_128 = 0x43004300, MINUS_136 = 0xc308c308;
  using Raw = IntegerRaw<WIDTH, TERMS, Scales, !GROUP && !ZERO_POINTS>;

  template <class Load>
  INLINE void fetch(Raw& raw, int unit, Load load) const {
#pragma unroll
    for (int i = 0; i < WIDTH / 4; ++i) load(raw.codes[i], this->chunk(unit, i), true);
#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
      const i64 place = ((i64)this->tile * SPANS + (u32)unit * UNIT / SPAN + term) * 8 + lane_row();
      if constexpr (GROUP > 0) load(raw.scales[term], (const typename Scales::Stored*)this->weights.block_values + place, true);
      if constexpr (ZERO_POINTS) load(raw.addends[term], (const u32*)this->weights.side + place, true);
    }
  }
  // The low bits of each half of `codes`, as a pair of operands.
  static INLINE u32 widen(u32 codes, u32 addend) {
    // A nibble in the mantissa of 128 is 128 + code.
    if (WIDTH == 4) return fma_pair(masked_onto(codes, 0x000f000f, PLUS_128), ONE, addend);
    // A signed byte is (128 + its low bits) - (128 or 256, by its top bit).
    u32 centred = fma_pair(masked_onto(codes, 0x00800080, PLUS_128), MINUS_ONE, masked_onto(codes, 0x007f007f, PLUS_128));
    return ZERO_POINTS ? fma_pair(centred, ONE, addend) : centred;
  }
  INLINE uint4 operand(const Raw& raw, int term, int lower, int half) const {
    if (TERMS == 2 && term != half) return {0, 0, 0, 0};
    u32 addend = MINUS_136;
    if constexpr (ZERO_POINTS) addend = permute(raw.addends[term], 0, lower ? 0x3232 : 0x1010);
    if constexpr (WIDTH == 4) {
      u32 v = word(raw.codes[0], 2 * lower + half);
      return {widen(v, addend), widen(v >> 4, addend), widen(v >> 8, addend), widen(v >> 12, addend)};
    } else {
      u32 a = word(raw.codes[lower], 2 * half), b = word(raw.codes[lower], 2 * half + 1);
      return {widen(a, addend), widen(a >> 8, addend), widen(b, addend), widen(b >> 8, addend)};
    }
  }
  INLINE float2 scale(const Raw& raw, int term) const {
    if constexpr (GROUP > 0) return Scales::widen(raw.scales[term]);
    else return this->row_values;
  }
};

// A byte holds the exponent of 2^126 times the group's scale over the row's largest, which goes into the operand.
// So no scale, however large, overflows there.
struct Mxfp4 : PackedTile<544, true> {
  struct Raw { uint4 codes; u32 exponents; };

  template <class Load>
  INLINE void fetch(Raw& raw, int unit, Load load) const {
    load(raw.codes, chunk(unit, 0), true), load(raw.exponents, start(unit) + 512 + lane_row() * 4, true);
  }
  INLINE uint4 operand(const Raw& raw, int, int lower, int half) const {
    u32 scales = permute(raw.exponents, 0, lower ? 0x4341 : 0x4240) << 7;
    return e2m1_operand(word(raw.codes, 2 * lower + half), doubled(scales, half));
  }
  INLINE float2 scale(const Raw&, int) const { return row_values; }
};
