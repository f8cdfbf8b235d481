// Random weights from a hash of each position, with the bits of checkpoint/random_weights.py.

__device__ unsigned int mix(unsigned int value) {
  value = (value ^ value >> 16) * 0x21F0AAADu;
  value = (value ^ value >> 16) * 0x735A2D97u;
  return value ^ value >> 15;
}

__device__ unsigned int word_at(long long index, long long seed) {
  return mix((unsigned int)index * 0x61C88647u + (unsigned int)seed);
}

extern "C" __global__ void words(unsigned int* out, long long count, long long seed) {
  const long long step = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step) {
    out[i] = word_at(i, seed);
  }
}

extern "C" __global__ void bell(unsigned short* out, long long count, long long seed, long long unit_bits) {
  const long long step = (long long)gridDim.x * blockDim.x;
  const float unit = __uint_as_float((unsigned int)unit_bits);
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step) {
    const unsigned int first = word_at(i, seed), second = mix(first + (unsigned int)seed);
    const int total = (int)((first & 0xFFFF) + (first >> 16) + (second & 0xFFFF) + (second >> 16)) - 2 * 0xFFFF;
    const unsigned int bits = __float_as_uint((float)total * unit);
    out[i] = (unsigned short)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);  // to bf16, ties to even
  }
}
