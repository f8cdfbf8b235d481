// One warp turns a row's scores into its CHOSEN best of EXPERTS, and their weights. No sum runs in the order of the
// ids, so renumbering the experts changes no bit.

constexpr int HELD = (EXPERTS + 31) / 32;  // scores in each lane
static_assert(CHOSEN <= 32 && CHOSEN <= EXPERTS, "a lane holds each choice");

// An integer in the order of the scores, and never 0. A NaN is the highest, so that it spoils every weight.
INLINE u32 key_of(float score) {
  const u32 bits = __float_as_uint(__fadd_rn(score, 0.f));  // -0 ties with 0
  return score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

INLINE float score_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

struct Ranking {
  u32 keys[HELD];
  int expert = 0;  // lane r has the one of rank r
  u32 key = 0;

  // It stops after the best `ranks`.
  INLINE Ranking(const float* scores, int ranks) {
    u32 left[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) left[i] = keys[i] = id(i) < EXPERTS ? key_of(__ldcg(scores + id(i))) : 0;
#pragma unroll 1
    for (int rank = 0; rank < ranks; ++rank) {
      u32 own = 0, own_id = 0;
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        if (left[i] > own) own = left[i], own_id = id(i);
      const u32 best = __reduce_max_sync(~0u, own);
      const int lowest = __reduce_min_sync(~0u, own == best ? own_id : EXPERTS);
#pragma unroll
      for (int i = 0; i < HELD; ++i) left[i] = id(i) == lowest ? 0 : left[i];
      if (lane() == rank) expert = lowest, key = best;
    }
  }
  static INLINE int id(int i) { return i * 32 + lane(); }

  // That of the lane's expert, once all CHOSEN are ranked. `gains` may be null.
  INLINE float weight(const float* gains) const {
    const float peak = score_of(__shfl_sync(~0u, key, 0)), own = expf(score_of(key) - peak);
    float total = 0;
    if (NORMALIZED) {
#pragma unroll
      for (int rank = 0; rank < CHOSEN; ++rank) total = __fadd_rn(total, __shfl_sync(~0u, own, rank));
    } else {  // in fixed point, where the order is nothing to a sum
      unsigned long long fixed = 0;
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        if (id(i) < EXPERTS) fixed += __float2ull_rn(__fmul_rn(expf(score_of(keys[i]) - peak), 0x1p44f));
#pragma unroll
      for (int apart = 1; apart < 32; apart *= 2) fixed += __shfl_xor_sync(~0u, fixed, apart);
      total = __fmul_rn(__ull2float_rn(fixed), 0x1p-44f);
    }
    return __fmul_rn(__fdiv_rn(own, total), gains ? gains[expert] : 1.f);
  }
};

// One column of the experts' products, `stride` apart, weighted and added in order of rank.
INLINE float weighted_sum(const float* weights, const float* products, i64 stride) {
  float total = 0;
#pragma unroll
  for (int rank = 0; rank < CHOSEN; ++rank) total = __fmaf_rn(weights[rank], products[rank * stride], total);
  return total;
}
