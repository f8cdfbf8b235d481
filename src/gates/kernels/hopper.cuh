// The instructions of `wide` and `fp8`, many of which only sm_90a has. Shared memory goes by 32-bit addresses.

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE uint4 load_shared(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address));
  return v;
}

INLINE float2 load_shared_pair(u32 address) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(address));
  return v;
}

// A lane's copy into shared memory. What is not `present` arrives as zeros.
template <int BYTES>
INLINE void copy_async(u32 target, const void* source, bool present) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 ::"r"(target), "l"(source), "r"(present ? 16 : 0));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 ::"r"(target), "l"(source), "n"(BYTES), "r"(present ? BYTES : 0));
}

INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A reader's `load`, into a copy of `layout` in shared memory whose chunks of 16 bytes lie `stride` apart.
struct ToShared {
  const void* layout;
  u32 start, stride;

  template <class Field>
  INLINE void operator()(Field& field, const void* source, bool present) const {
    const int offset = (const char*)&field - (const char*)layout;
    copy_async<sizeof(Field)>(start + offset / 16 * stride + offset % 16, source, present);
  }
};

// The same place in another block of the cluster.
INLINE u32 in_block(int block, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

// A phase ends when all its arrivals, and all the bytes that they announced, are in.
struct Barrier {
  u32 address;

  INLINE void start(int arrivals) const { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals)); }
  INLINE void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }
  INLINE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }
  INLINE void announce(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  INLINE void await(int phase) const {
    asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra again; }"
                 ::"r"(address), "r"(phase & 1) : "memory");
  }
};

INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}

INLINE void copy_announced(u32 target, const void* source, int bytes, Barrier barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier.address) : "memory");
}

// The same, for bytes that L2 should drop first.
INLINE void copy_once(u32 target, const void* source, int bytes, Barrier barrier) {
  asm volatile("{ .reg .b64 first; createpolicy.fractional.L2::evict_first.b64 first;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], first; }"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier.address) : "memory");
}

INLINE void copy_bulk(u32 target, const void* source, int bytes, Barrier barrier) {
  barrier.announce(bytes);
  copy_announced(target, source, bytes, barrier);
}

// Four values to another block of the cluster. Both addresses are given as this block's own.
INLINE void send(int block, u32 target, const float* values, Barrier barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(in_block(block, target)), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
               "r"(in_block(block, barrier.address)) : "memory");
}

INLINE void meet_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Four warps at a time give registers up, or take those that others gave up.
template <int COUNT>
INLINE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
INLINE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// The compiler does not know that `wgmma` works on after it is issued. This pins a register's uses to one side.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int COUNT>
INLINE void pin(T (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

// Puts operands in registers of their own. A plain copy would be optimized away, so this flips no bits by a zero
// that the compiler cannot know: the grid has one row.
INLINE void detach(u32 (&a)[4][4]) {
#pragma unroll
  for (int i = 0; i < 16; ++i) asm volatile("xor.b32 %0, %0, %1;" : "+r"(a[i / 4][i % 4]) : "r"(gridDim.y - 1));
}

INLINE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define FIRST_4 "%0, %1, %2, %3"
#define FIRST_8 FIRST_4 ", %4, %5, %6, %7"
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_48 FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FIRST_64 FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define INSTRUCTION(text, ...) \
  asm volatile("wgmma.mma_async.sync.aligned." text : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int(ADD)))
#define WGMMA(rows, results, operands, ...)                                                                        \
  if constexpr (2 * COUNT == rows && FP8)                                                                          \
    INSTRUCTION("m64n" #rows "k32.f32.e4m3.e4m3 {" results "}, " operands ", 1, 1;", __VA_ARGS__);                 \
  else if constexpr (2 * COUNT == rows)                                                                            \
    INSTRUCTION("m64n" #rows "k16.f32.bf16.bf16 {" results "}, " operands ", 1, 1, 0;", __VA_ARGS__)

// `mma` for four warps' tiles and 2 x COUNT rows of x at once, in bf16 with the same bits. Without ADD it starts from
// zero. `x` is the address of rows of 128 bytes under the 128-byte swizzle, and `part` picks 32 of the bytes.
template <bool ADD, bool FP8 = false, int COUNT>
INLINE void wgmma(float (&sums)[COUNT], const u32 (&a)[4], u32 x, int part) {
  static_assert(COUNT == 4 || COUNT == 8 || COUNT % 16 == 0 && COUNT <= 64, "no instruction below has that many rows");
  const i64 descriptor = 1ll << 62 | 1024ll / 16 << 32 | (x & 0x3ffff) / 16 + part * 2 + (1 << 16);
  WGMMA(8, FIRST_4, "{%4, %5, %6, %7}, %8, %9", SUMS_4(0));
  WGMMA(16, FIRST_8, "{%8, %9, %10, %11}, %12, %13", SUMS_4(0), SUMS_4(4));
  WGMMA(32, FIRST_16, "{%16, %17, %18, %19}, %20, %21", SUMS_16(0));
  WGMMA(64, FIRST_32, "{%32, %33, %34, %35}, %36, %37", SUMS_16(0), SUMS_16(16));
  WGMMA(96, FIRST_48, "{%48, %49, %50, %51}, %52, %53", SUMS_16(0), SUMS_16(16), SUMS_16(32));
  WGMMA(128, FIRST_64, "{%64, %65, %66, %67}, %68, %69", SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48));
}
