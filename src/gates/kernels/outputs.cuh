// What becomes of a finished sum: a bias is added, and a gated matrix can also give ACTIVATION(gate) x up.

INLINE float silu(float x) { return x / (1 + expf(-x)); }

// (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for a negative x.
INLINE float gelu_tanh(float x) {
  const float doubled = __fmul_rn(x, __fmaf_rn(__fmul_rn(x, x), 0.0713548162726f, 1.5957691216057f));
  return x / (1 + expf(-doubled));
}

// Biases and products are fp32, but with ALL_BF16 these pointers lead to bf16 values.
INLINE float load_value(const float* values, int place) {
  return ALL_BF16 ? first_of(((const unsigned short*)values)[place]) : values[place];
}

INLINE void store_value(float* values, i64 place, float value) {
  if (ALL_BF16) ((unsigned short*)values)[place] = round_pair(value, 0);
  else values[place] = value;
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
  INLINE void store_products(i64 n, float upper, float lower) const {
    if (rows[0] >= 0) store_value(outputs.products, n * OUT + rows[0], upper + biases[0]);
    if (rows[1] >= 0) store_value(outputs.products, n * OUT + rows[1], lower + biases[1]);
  }
  INLINE void store_activated(i64 n, float upper, float lower) const {
    const float gate = ACTIVATION(upper + biases[0]);
    if (rows[0] >= 0) outputs.activated[n * (OUT / 2) + rows[0]] = round_pair(__fmul_rn(gate, lower + biases[1]), 0);
  }
};
