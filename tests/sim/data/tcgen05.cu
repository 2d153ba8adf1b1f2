// Kernels that keep every rule of tcgen05, unless `fault` makes them break one. All operands are ones.
#define BEFORE PTX("tcgen05.fence::before_thread_sync;")
#define AFTER PTX("tcgen05.fence::after_thread_sync;")
#define ALLOC(group, slot, columns) \
  asm volatile("tcgen05.alloc.cta_group::" #group ".sync.aligned.shared::cta.b32 [%0], %1;" :: "r"(slot), "r"(columns) : "memory")
#define FREE(group, address, columns) \
  asm volatile("tcgen05.dealloc.cta_group::" #group ".sync.aligned.b32 %0, %1;" :: "r"(address), "r"(columns) : "memory")
#define MMA(group, d, a, b, shape, keep) \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::" #group ".kind::f16 [%0], %1, %2, %3, p;}" \
               :: "r"(d), "l"(a), "l"(b), "r"(shape), "r"((u32)(keep)) : "memory")
#define MMA_FROM_TMEM(d, a, b, shape) \
  asm volatile("tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, 1;" :: "r"(d), "r"(a), "l"(b), "r"(shape) : "memory")
#define COPY(to, from) asm volatile("tcgen05.cp.cta_group::1.128x256b [%0], %1;" :: "r"(to), "l"(from) : "memory")
#define COMMIT(bar) \
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" :: "r"(bar) : "memory")
#define LOAD(value, address) asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];" : "=f"(value) : "r"(address))
#define AWAIT_LOAD(value) asm volatile("tcgen05.wait::ld.sync.aligned;" : "+f"(value) :: "memory")
#define STORE(address, value) asm volatile("tcgen05.st.sync.aligned.32x32b.x1.b32 [%0], {%1};" :: "r"(address), "f"(value))
#define AWAIT_STORE PTX("tcgen05.wait::st.sync.aligned;")

enum { TILE_BYTES = 4096, DONE = 4096, SPARE = 4104, SLOT = 4112, ONES = 0x3C003C00 };
DEV u64 tile() { return (shared(0) & 0x3FFFF) >> 4 | 8ull << 16 | 16ull << 32 | 1ull << 46; }
DEV u32 shape(u32 m, u32 n) { return 1 << 4 | n >> 3 << 17 | m >> 4 << 24; }
DEV u32 own_lanes() { return TID / 32 * 32 << 16; }
DEV void prepare() {
  for (u32 i = TID; i < TILE_BYTES / 4; i += 128) view<u32>()[i] = ONES;
  if (TID == 0) bar_init(shared(DONE), 1), bar_init(shared(SPARE), 1);
}

KERNEL allocations(int fault, float* out) {
#line 101 "user.py"
  ALLOC(1, shared(SLOT), fault == 1 ? 48 : 256);
  if (fault == 2) PTX("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
  ALLOC(1, shared(SLOT + 4), fault == 3 ? 512 : 256);
  if (fault == 4) ALLOC(1, shared(SLOT + 8), 32);
  u32 first = *view<u32>(SLOT), second = *view<u32>(SLOT + 4);
  float value = 0;
  if (fault != 9) STORE(fault == 5 ? first + 256 : first, 7.0f);
  AWAIT_STORE;
  if (fault == 6) FREE(1, first, 256);
  LOAD(value, first);
  AWAIT_LOAD(value);
  out[TID] = value;
  FREE(1, first, fault == 7 ? 128 : 256);
  if (fault != 8) FREE(1, second, 256);
}

// Threads fill the accumulator, two MMAs add to it, and threads read it.
KERNEL handovers(int fault, float* out) {
#line 201 "user.py"
  prepare();
  if (TID < 32) ALLOC(1, shared(SLOT), 32);
  if (fault != 1) proxy_fence();
  __syncthreads();
  u32 sums = *view<u32>(SLOT);
  for (u32 column = 0; column < 16; ++column) STORE(sums + own_lanes() + column, 1.0f);
  if (fault != 2) AWAIT_STORE;
  if (fault != 3) BEFORE;
  __syncthreads();
  if (fault != 4) AFTER;
  if (TID < 1 + (fault == 5)) {
    MMA(1, sums, tile(), tile(), shape(128, 16), 1);
    MMA(1, sums, tile(), tile(), shape(128, fault == 6 ? 8 : 16), 1);
  }
  __syncwarp();
  if (TID == (fault == 7)) { if (fault == 8) bar_arrive(shared(DONE)); else COMMIT(shared(DONE)); }
  if (fault == 9 && TID == 0) *view<u32>() = 0;
  if (fault == 10 && TID == 0) COMMIT(shared(SPARE));
  if (fault != 11) bar_wait(shared(DONE), 0);
  if (fault != 12) AFTER;
  float value;
  LOAD(value, sums + (fault == 13 ? 0 : own_lanes()) + (fault == 14) * TID);
  if (fault == 15) out[128 + TID] = value;
  if (fault == 16) STORE(sums + own_lanes(), 2.0f);
  AWAIT_LOAD(value);
  out[TID] = value;
  if (fault != 17) BEFORE;
  if (fault != 18) __syncthreads();
  AFTER;
  if (TID < 32) FREE(1, sums, 32);
}

// Warp 0 copies A into tensor memory, and warp 1 multiplies by it with no wait between the two.
KERNEL pipelined(int fault, float* out) {
#line 301 "user.py"
  prepare();
  if (TID < 32) ALLOC(1, shared(SLOT), 32);
  proxy_fence();
  __syncthreads();
  u32 sums = *view<u32>(SLOT), a = sums + 16;
  if (TID == 0) { COPY(a, tile()); if (fault != 1) BEFORE; }
  __syncthreads();
  if (TID == 32) {
    if (fault != 2) AFTER;
    MMA(1, sums, tile(), tile(), shape(128, 16), 0);
    MMA_FROM_TMEM(sums, a, tile(), shape(128, 16));
    if (fault == 3) COPY(a, tile());
    if (fault == 4) MMA(1, a, tile(), tile(), shape(128, 16), 0);
    COMMIT(shared(DONE));
  }
  if (TID == 0) COMMIT(shared(SPARE));
  bar_wait(shared(DONE), 0), bar_wait(shared(SPARE), 0);
  AFTER;
  float value;
  LOAD(value, sums + own_lanes());
  AWAIT_LOAD(value);
  out[TID] = value;
  BEFORE; __syncthreads(); AFTER;
  if (TID < 32) FREE(1, sums, 32);
}

KERNEL pair(int fault, float* out) {
#line 401 "user.py"
  prepare();
  if (TID < 32 && !(fault == 1 && blockIdx.x)) ALLOC(2, shared(SLOT), 32);
  proxy_fence();
  cluster_sync();
  if (fault == 2 && blockIdx.x && TID == 0) *view<u32>() = 0;
  u32 sums = *view<u32>(SLOT);
  if (TID == 0 && blockIdx.x == 0) {
    MMA(2, sums, tile(), tile(), shape(256, 32), 0);
    asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
                 :: "r"(shared(DONE)), "h"((u16)(fault == 3 ? 1 : 3)) : "memory");
  }
  bar_wait(shared(DONE), 0);
  AFTER;
  float value;
  LOAD(value, sums + own_lanes() + 31);
  AWAIT_LOAD(value);
  out[128 * blockIdx.x + TID] = value;
  BEFORE;
  if (fault == 4) __syncthreads(); else cluster_sync();
  AFTER;
  if (fault == 5 && blockIdx.x) cluster_sync();
  if (TID < 32) FREE(2, sums, 32);
  if (fault == 5 && !blockIdx.x) cluster_sync();
}
