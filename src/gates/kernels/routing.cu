// The steps around the experts' products. contract.py describes a route and its groups.

// A warp for each row.
extern "C" __global__ void __launch_bounds__(32) route(const float* scores, const float* gains, int* experts, float* weights) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const i64 row = blockIdx.x;
  const Ranking ranking(fenced(scores) + row * EXPERTS, CHOSEN);
  const float weight = ranking.weight(gains);
  if (lane() < CHOSEN) experts[row * CHOSEN + lane()] = ranking.expert, weights[row * CHOSEN + lane()] = weight;
}

// The sum of the lanes before this one.
INLINE int sum_before(int own) {
  int sum = own;
#pragma unroll
  for (int apart = 1; apart < 32; apart *= 2) {
    const int other = __shfl_up_sync(~0u, sum, apart);
    if (lane() >= apart) sum += other;
  }
  return sum - own;
}

// A counting sort, by one block. The order of an expert's choices is left to chance, as no product depends on it.
extern "C" __global__ void __launch_bounds__(1024)
    group(const int* experts, i64 count, i64 size, i64 room, int* choices, int4* spans) {
  __shared__ int counts[HELD * 32], places[HELD * 32], first_spans[HELD * 32], span_count;
  let_next_kernel_start();
  for (int i = threadIdx.x; i < HELD * 32; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  experts = fenced(experts);
  for (int i = threadIdx.x; i < count; i += blockDim.x) atomicAdd(&counts[experts[i]], 1);
  __syncthreads();

  const int most = size;
  if (warp() == 0) {
    int own_choices = 0, own_spans = 0;
    for (int i = lane() * HELD; i < (lane() + 1) * HELD; ++i) own_choices += counts[i], own_spans += (counts[i] + most - 1) / most;
    int place = sum_before(own_choices), span = sum_before(own_spans);
    for (int i = lane() * HELD; i < (lane() + 1) * HELD; ++i) {
      places[i] = place, first_spans[i] = span;
      place += counts[i], span += (counts[i] + most - 1) / most;
    }
    if (lane() == 31) span_count = span;
  }
  __syncthreads();

  for (int i = threadIdx.x; i < EXPERTS; i += blockDim.x)
    for (int done = 0, span = first_spans[i]; done < counts[i]; done += most)
      spans[span++] = {i, places[i] + done, min(most, counts[i] - done), span_count};
  for (int i = span_count + threadIdx.x; i < room; i += blockDim.x) spans[i] = {};
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) choices[atomicAdd(&places[experts[i]], 1)] = i;
}

// products: [rows, CHOSEN, width]. A thread for each row and column.
extern "C" __global__ void __launch_bounds__(256) combine(const float* products, const float* weights, i64 width, float* sums) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const i64 row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  sums[row * width + column] = weighted_sum(fenced(weights) + row * CHOSEN, fenced(products) + row * CHOSEN * width + column, width);
}
