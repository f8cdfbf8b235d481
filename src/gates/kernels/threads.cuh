// A thread's place in its block, and a kernel's place in its stream.

using u32 = unsigned int;
using i64 = long long;

#define INLINE __device__ __forceinline__

INLINE int warp() { return threadIdx.x / 32; }
INLINE int lane() { return threadIdx.x % 32; }

// Programmatic dependent launch: a kernel starts under the one before it, loads weights, and only then waits.
// Every block must wait before it reads an input, writes anything, or ends.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same pointer, but the compiler cannot move a load through it above this point.
template <class T>
INLINE T* fenced(T* pointer) {
  asm volatile("" : "+l"(pointer)::"memory");
  return pointer;
}
