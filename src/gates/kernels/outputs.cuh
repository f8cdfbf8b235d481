// What becomes of a finished sum: a bias is added, and a gated matrix can also give SiLU(gate) x up.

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
      biases[i] = outputs.bias && rows[i] >= 0 ? outputs.bias[rows[i]] : -0.f;  // which keeps a zero's sign
    }
  }
  // Each takes the two rows' sums for row n of x.
  INLINE void store_products(i64 n, float upper, float lower) const {
    if (rows[0] >= 0) outputs.products[n * OUT + rows[0]] = upper + biases[0];
    if (rows[1] >= 0) outputs.products[n * OUT + rows[1]] = lower + biases[1];
  }
  INLINE void store_activated(i64 n, float upper, float lower) const {
    const float gate = upper + biases[0], silu = gate / (1 + expf(-gate));
    if (rows[0] >= 0) outputs.activated[n * (OUT / 2) + rows[0]] = round_pair(__fmul_rn(silu, lower + biases[1]), 0);
  }
};
