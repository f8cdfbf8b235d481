// attention.py's `_attend_split` over an fp8 cache, from sm_89 on. Triton takes the values through shared memory byte by
// byte, which costs more time than their halved size saves. Here the codes go straight into a lane's operands.
//
// A block takes one split for up to 8 query heads of a KV head, which are an `mma`'s columns. Each warp has two pages.
// Lane 4 g + t holds the keys of a page's tokens g and g + 8, and an eighth of the values of tokens 2 t, 2 t + 1, 2 t + 8
// and 2 t + 9. Dimensions are in whichever order the loads give, as a sum does not mind.

constexpr int WARPS = 4, PAGES = 2, PAGE = 16, HEADS = 8;
constexpr int KEY_WORDS = DIM / 16, VALUE_WORDS = DIM / 32;  // of one token, in a lane
constexpr int HEAD_BLOCKS = (GROUP + HEADS - 1) / HEADS, MOST_HEADS = GROUP < HEADS ? GROUP : HEADS;
static_assert(SPLIT == WARPS * PAGES * PAGE && DIM % 64 == 0);

INLINE u32 widened(u32 codes, int pair) {
  u32 v;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(v) : "h"((unsigned short)(codes >> 16 * pair)));
  return v;
}

INLINE u32 encoded(float first, float second) {
  unsigned short v;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(v) : "f"(second), "f"(first));
  return v;
}

INLINE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

INLINE void mma_fp16(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Past L1, which could keep a line from before the new token was written.
template <int WORDS>
INLINE void load_if(bool wanted, u32* words, const char* source) {
  if constexpr (WORDS == 4)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cg.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) : "l"(source), "r"((u32)wanted));
  else
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.cg.L2::128B.v2.u32 {%0, %1}, [%2]; }"
                 : "+r"(words[0]), "+r"(words[1]) : "l"(source), "r"((u32)wanted));
}

// A lane's share of one page. What is not loaded stays zero, since a page may hold anything there.
struct Page {
  u32 keys[2][KEY_WORDS] = {}, values[4][VALUE_WORDS] = {};
  int first_token;
  const char *first_key, *first_value;

  INLINE int key_token(int i) const { return first_token + lane() / 4 + 8 * i; }
  INLINE void load(int from, int to) {
    constexpr int PIECE = VALUE_WORDS % 4 ? 2 : 4;
    auto wanted = [&](int token) { return (u32)(token - from) < (u32)(to - from); };
#pragma unroll
    for (int i = 0; i < KEY_WORDS / 2; ++i)
      load_if<4>(wanted(key_token(i % 2)), keys[i % 2] + i / 2 * 4, first_key + (i % 2 * 8 * DIM + i / 2 * 64));
#pragma unroll
    for (int i = 0; i < 4 * VALUE_WORDS / PIECE; ++i) {
      const int later = i % 2 + i / 2 % 2 * 8, word = i / 4 * PIECE;
      load_if<PIECE>(wanted(first_token + lane() % 4 * 2 + later), values[i % 4] + word, first_value + (later * DIM + word * 4));
    }
  }
};

// Over the lanes that hold the same heads.
template <class Combine>
INLINE float over_tokens(float value, Combine combine) {
#pragma unroll
  for (int apart = 4; apart < 32; apart *= 2) value = combine(value, __shfl_xor_sync(~0u, value, apart));
  return value;
}

// The grid is (splits, KV_HEADS x HEAD_BLOCKS, rows).
extern "C" __global__ void __launch_bounds__(WARPS * 32, DIM <= 128 ? 5 : 2)
    fp8_split(const u32* rotated, const char* keys, const char* values, const float* scales, const int* positions,
              const int* tables, i64 width, float* means, float* log_weights) {
  __shared__ __align__(16) unsigned short queries[HEADS][DIM / 2 + 32];
  __shared__ float2 peaks[WARPS][HEADS / 2], totals[WARPS][HEADS / 2];
  __shared__ float4 parts[WARPS][MOST_HEADS][DIM / 4 + 1];
  let_next_kernel_start();
  const i64 row = blockIdx.z;
  const int kv_head = blockIdx.y / HEAD_BLOCKS, member = blockIdx.y % HEAD_BLOCKS * HEADS;
  const int first_head = kv_head * GROUP + member, heads = min(HEADS, GROUP - member), g = lane() / 4, t = lane() % 4;
  const int position = positions[row], oldest = position - WINDOW + 1, first_token = blockIdx.x * SPLIT;
  if (first_token > position || first_token + SPLIT <= oldest) return wait_for_previous_kernel();

  // Earlier passes wrote all tokens but the last, so those load under the previous kernel.
  Page pages[PAGES];
#pragma unroll
  for (int p = 0; p < PAGES; ++p) {
    pages[p].first_token = first_token + (warp() * PAGES + p) * PAGE;
    const i64 number = tables[row * width + min(pages[p].first_token / PAGE, (int)width - 1)];
    const i64 start = (number * KV_HEADS + kv_head) * PAGE * DIM;
    pages[p].first_key = fenced(keys + start + g * DIM + t * 16);
    pages[p].first_value = fenced(values + start + 2 * t * DIM + g * (DIM / 8));
  }
#pragma unroll
  for (Page& page : pages) page.load(oldest, position);
  const float q_scale = scales[kv_head], v_scale = scales[2 * KV_HEADS + kv_head] / PEAK_WEIGHT;
  const float score_scale = q_scale * scales[KV_HEADS + kv_head] * SCALE;
  wait_for_previous_kernel();

  constexpr int PAIRS = (MOST_HEADS * DIM / 2 + WARPS * 32 - 1) / (WARPS * 32);
  const u32* own_queries = fenced(rotated) + (row * (GROUP + 1) * KV_HEADS + first_head) * (DIM / 2);
  u32 pairs[PAIRS];
#pragma unroll
  for (int i = 0; i < PAIRS; ++i) pairs[i] = own_queries[min(i * WARPS * 32 + (int)threadIdx.x, heads * DIM / 2 - 1)];
  if (position < first_token + SPLIT) {
#pragma unroll
    for (Page& page : pages) page.load(position, position + 1);
  }
#pragma unroll
  for (int i = 0; i < PAIRS; ++i) {
    const int place = i * WARPS * 32 + threadIdx.x;
    const float first = __uint_as_float(pairs[i] << 16), second = __uint_as_float(pairs[i] & 0xffff0000);
    queries[place / (DIM / 2)][place % (DIM / 2)] = encoded(__fdiv_rn(first, q_scale), __fdiv_rn(second, q_scale));
  }
  __syncthreads();

  // A lane gets the scores of its tokens for heads 2 t and 2 t + 1. Spare columns repeat the last head.
  float scores[PAGES][4] = {};
#pragma unroll
  for (int piece = 0; piece < KEY_WORDS / 4; ++piece) {
    const uint4 codes = *(const uint4*)&queries[min(g, heads - 1)][piece * 32 + t * 8];
    const u32 q[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int i = 0; i < 4 * PAGES; ++i) {
      const int word = i / PAGES, p = i % PAGES;
      const u32 upper = pages[p].keys[0][piece * 4 + word], lower = pages[p].keys[1][piece * 4 + word];
      mma_fp16(scores[p], widened(upper, 0), widened(lower, 0), widened(upper, 1), widened(lower, 1), widened(q[word], 0), widened(q[word], 1));
    }
  }
  const float hidden = __int_as_float(0xff800000);
  float peak[2] = {hidden, hidden}, total[2] = {};
#pragma unroll
  for (int i = 0; i < 4 * PAGES; ++i) {
    const int token = pages[i / 4].key_token(i / 2 % 2);
    float& score = scores[i / 4][i % 4];
    score = oldest <= token && token <= position ? __fmul_rn(score, score_scale) : hidden;
    peak[i % 2] = fmaxf(peak[i % 2], score);
  }
  for (float& each : peak) each = over_tokens(each, [](float a, float b) { return fmaxf(a, b); });
  if (g == 0) peaks[warp()][t] = {peak[0], peak[1]};
  __syncthreads();
#pragma unroll
  for (int w = 0; w < WARPS; ++w) peak[0] = fmaxf(peak[0], peaks[w][t].x), peak[1] = fmaxf(peak[1], peaks[w][t].y);

  // Each holds two neighbouring dimensions of the same two heads.
  float mixed[2 * VALUE_WORDS][4] = {};
#pragma unroll
  for (int p = 0; p < PAGES; ++p) {
    u32 weights[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float first = exp2f(scores[p][2 * i] - peak[0]), second = exp2f(scores[p][2 * i + 1] - peak[1]);
      total[0] += first, total[1] += second;
      weights[i] = transposed(widened(encoded(first * PEAK_WEIGHT, second * PEAK_WEIGHT), 0));
    }
#pragma unroll
    for (int i = 0; i < 2 * VALUE_WORDS; ++i) {
      const u32 interleave = i % 2 ? 0x7362 : 0x5140;
      const u32 early = __byte_perm(pages[p].values[0][i / 2], pages[p].values[1][i / 2], interleave);
      const u32 late = __byte_perm(pages[p].values[2][i / 2], pages[p].values[3][i / 2], interleave);
      mma_fp16(mixed[i], widened(early, 0), widened(early, 1), widened(late, 0), widened(late, 1), weights[0], weights[1]);
    }
  }
  for (float& each : total) each = over_tokens(each, [](float a, float b) { return a + b; });
  if (g == 0) totals[warp()][t] = {total[0], total[1]};
#pragma unroll
  for (int i = 0; i < 2 * VALUE_WORDS; ++i) {
    const int h = i % 2, word = i / 2;
    const float(&low)[4] = mixed[2 * word], (&high)[4] = mixed[2 * word + 1];
    if (2 * t + h < MOST_HEADS) parts[warp()][2 * t + h][word * 8 + g] = {low[h], low[h + 2], high[h], high[h + 2]};
  }
  __syncthreads();

  for (int i = threadIdx.x; i < heads * DIM / 4; i += WARPS * 32) {
    const int head = i / (DIM / 4), place = i % (DIM / 4);
    float4 sum = {};
    float weight = 0, highest = hidden;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) {
      const float4 part = parts[w][head][place];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      weight += ((float*)totals[w])[head], highest = fmaxf(highest, ((float*)peaks[w])[head]);
    }
    const i64 part = (row * GROUP * KV_HEADS + first_head + head) * gridDim.x + blockIdx.x;
    const float factor = v_scale / weight;
    ((float4*)means)[part * (DIM / 4) + place % 8 * VALUE_WORDS + place / 8] = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
    if (place == 0) log_weights[part] = highest + log2f(weight);
  }
}
