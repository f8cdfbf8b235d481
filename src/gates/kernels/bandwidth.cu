// Reads a buffer once, and as good as never writes.

extern "C" __global__ void read_all(const uint4* buffer, unsigned int* sink) {
  const uint4* own = buffer + (long long)blockIdx.x * blockDim.x * LOADS + threadIdx.x;
  unsigned int mixed = 0;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    uint4 v = __ldcs(own + i * blockDim.x);
    mixed ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (mixed == 0x9e3779b9) *sink = mixed;
}
