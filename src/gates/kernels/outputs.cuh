// What becomes of a finished sum: a bias is added, and a gated matrix can also give ACTIVATION(gate) x up.

// x times the sigmoid of u. QUICK is a few bits coarser, far below bf16's rounding, and has no branch.
template <bool QUICK>
INLINE float opened(float x, float u) { return QUICK ? __fdividef(x, 1 + __expf(-u)) : x / (1 + expf(-u)); }

template <bool QUICK>
INLINE float silu(float x) { return opened<QUICK>(x, x); }

// (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for a negative x.
template <bool QUICK>
INLINE float gelu_tanh(float x) {
  return opened<QUICK>(x, __fmul_rn(x, __fmaf_rn(__fmul_rn(x, x), 0.0713548162726f, 1.5957691216057f)));
}

// Biases and products are fp32, but with ALL_BF16 these pointers lead to bf16 values.
INLINE float load_value(const float* values, int place) {
  return ALL_BF16 ? first_of(((const unsigned short*)values)[place]) : values[place];
}

// Given an `if`, the compiler would branch around each store and its address, and so run them one by one.
INLINE void store_if(bool present, unsigned short* target, float value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2; }"
               ::"r"((u32)present), "l"(target), "h"((unsigned short)round_pair(value, 0)));
}

INLINE void store_if(bool present, float* target, float value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"((u32)present), "l"(target), "f"(value));
}

INLINE void store_value(bool present, float* values, i64 place, float value) {
  if (ALL_BF16) store_if(present, (unsigned short*)values + place, value);
  else store_if(present, values + place, value);
}

struct Outputs {  // each may be null
  const float* bias;
  float* products;
  unsigned short* activated;
};

// Rows g and g + 8 of a tile.
struct RowPair {
  Outputs outputs;
  int rows[2];
  float biases[2];

  INLINE RowPair(const Outputs& all, int tile, int g) : outputs(all) {
    for (int i = 0; i < 2; ++i) {
      rows[i] = matrix_row(tile, i, g);
      biases[i] = outputs.bias && rows[i] >= 0 ? load_value(outputs.bias, rows[i]) : -0.f;  // which keeps a zero's sign
    }
  }
  // Each takes the two rows' sums for row n of x.
  INLINE void store_products(i64 n, float upper, float lower, bool present = true) const {
    store_value(present && rows[0] >= 0, outputs.products, n * OUT + rows[0], upper + biases[0]);
    store_value(present && rows[1] >= 0, outputs.products, n * OUT + rows[1], lower + biases[1]);
  }
  template <bool QUICK = false>
  INLINE void store_activated(i64 n, float upper, float lower, bool present = true) const {
    const float value = __fmul_rn(ACTIVATION<QUICK>(upper + biases[0]), lower + biases[1]);
    store_if(present && rows[0] >= 0, outputs.activated + (n * (OUT / 2) + rows[0]), value);
  }
};

// A warp's totals, as `wgmma` has them: four for each 8 rows of x, from `first_row` on and APART rows apart.
// has(n) and place(n) of `rows` say if and where row n is stored.
template <int APART = 8, bool QUICK = false, class Rows, int COUNT>
INLINE void store_totals(const Outputs& outputs, int tile, int first_row, Rows rows, const float (&totals)[COUNT]) {
  const RowPair pair(outputs, tile, lane_row());
#pragma unroll
  for (int activate = 0; activate <= GATED; ++activate) {
    if (activate ? !outputs.activated : !outputs.products) continue;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
      const int n = first_row + i / 2 * APART + lane() % 4 * 2 + i % 2, upper = i / 2 * 4 + i % 2;
      if (activate) pair.store_activated<QUICK>(rows.place(n), totals[upper], totals[upper + 2], rows.has(n));
      else pair.store_products(rows.place(n), totals[upper], totals[upper + 2], rows.has(n));
    }
  }
}

// Consecutive rows of x, up to the last.
struct PassRows {
  int first, end;
  INLINE bool has(int n) const { return first + n < end; }
  INLINE i64 place(int n) const { return (i64)first + n; }
};

// The choices of one group of an expert.
struct ChosenRows {
  const int* choices;
  int count;
  INLINE bool has(int n) const { return n < count; }
  INLINE i64 place(int n) const { return choices[min(n, count - 1)]; }
};
