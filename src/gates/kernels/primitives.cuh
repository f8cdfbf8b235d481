// Single instructions, and the shape of a matrix. The launcher defines the names in capitals that are not
// defined here. packing.py describes tiles, units and lanes.

constexpr int UNIT = 64;
constexpr int UNITS = (IN + UNIT - 1) / UNIT;
constexpr int PADDED_IN = UNITS * UNIT;
constexpr int SCALE_BLOCKS = (UNITS + 1) / 2;
constexpr int TILE_COUNT = GATED ? (OUT / 2 + 7) / 8 : (OUT + 15) / 16;

// `in` is split into WARPS ranges of STEPS units. That split, and so the order of every sum, depends on the shape alone.
constexpr int STEPS = (UNITS + WARPS - 1) / WARPS;

struct Weights {
  const char* data;
  const float2* row_values;
  const float2* block_values;
  const uint4* side;
  int expert;  // in a stack of matrices of this shape
};

#define WEIGHT_PARAMETERS \
  const char *data, const float2 *row_values, const float2 *block_values, const uint4 *side
#define WEIGHTS_OF(expert) Weights{data, row_values, block_values, side, expert}
#define WEIGHTS WEIGHTS_OF(0)

INLINE int lane_row() { return lane() / 4; }
INLINE int lane_column() { return lane() % 4 * 8; }

// The units that one warp reads, step by step: `ranges` ranges, which lie `stride` ranges apart.
struct Walk {
  int first_range, ranges, stride;
  INLINE int unit(int step) const { return (first_range + (ranges > 1 ? step / STEPS * (stride - 1) : 0)) * STEPS + step; }
};

INLINE Walk own_range() { return {warp(), 1, 1}; }

// The matrix's row for row g of a tile's upper (0) or lower (1) half, or -1 for padding.
INLINE int matrix_row(int tile, int lower, int g) {
  int row = GATED ? tile * 8 + g : tile * 16 + lower * 8 + g;
  if (row >= (GATED ? OUT / 2 : OUT)) return -1;
  return GATED ? row + lower * (OUT / 2) : row;
}

// Weights are read once, so they stay out of L1, which holds the activations. None of their loads is
// marked read-only (.nc): the assembler would be free to move it below the wait, and does.
INLINE uint4 load_weights(const void* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

INLINE float2 load_pair(const float2* address) {
  float2 v;
  asm volatile("ld.global.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "l"(address));
  return v;
}

INLINE u32 load_word(const void* address) {
  u32 v;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(v) : "l"(address));
  return v;
}

// A reader's `load`, straight into registers. What is not `present` reads as zeros.
struct ToRegisters {
  INLINE void operator()(uint4& field, const void* address, bool present) const {
    field = {};
    if (present) field = load_weights(address);
  }
  INLINE void operator()(float2& field, const float2* address, bool) const { field = load_pair(address); }
  INLINE void operator()(u32& field, const void* address, bool) const { field = load_word(address); }
};

// A reader's `load` of its scales alone. It addresses those by their type, and a unit's own bytes as such.
struct LoadScales {
  template <class Field>
  INLINE void operator()(Field&, const char*, bool) const {}
  template <class Field>
  INLINE void operator()(Field& field, const Field* address, bool) const { field = *address; }
};

INLINE uint4 load_activations(const void* address) {
  uint4 v;
  asm("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address));
  return v;
}

// A selector's nibbles pick bytes of (a, b). With its top bit set, a nibble spreads that byte's sign instead.
INLINE u32 permute(u32 a, u32 b, u32 selector) {
  u32 v;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(v) : "r"(a), "r"(b), "r"(selector));
  return v;
}

// a * b + c on pairs of bf16, subnormals included. The default addend is -0, which keeps a zero's sign.
INLINE u32 fma_pair(u32 a, u32 b, u32 c = 0x80008000) {
  u32 v;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(v) : "r"(a), "r"(b), "r"(c));
  return v;
}

INLINE u32 round_pair(float first, float second) {
  u32 v;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(v) : "f"(second), "f"(first));
  return v;
}

// A pair's first or second value, twice. It costs nothing as an operand of `fma_pair`.
INLINE u32 doubled(u32 pair, int second) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[second]));
  return pair;
}

INLINE float first_of(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float second_of(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
INLINE u32 word(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// sums += weights (16 x 16) times activations (16 x 8). No column's result depends on another column.
INLINE void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
