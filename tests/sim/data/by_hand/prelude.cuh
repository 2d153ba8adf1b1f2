typedef unsigned u32;
typedef unsigned long long u64;
struct __align__(64) TensorMap { u64 opaque[16]; };
#define DEV static __device__ __forceinline__
#define MAP const __grid_constant__ TensorMap
#define FOR(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)
extern __shared__ __align__(1024) unsigned char smem[];

// A position in a ring of N buffers, over two laps. A producer starts at N, so its first lap never waits.
template <int N> struct Ring {
  u32 n;
  static constexpr bool POW2 = (N & (N - 1)) == 0;
  __device__ u32 slot() const { return POW2 ? n % N : n < N ? n : n - N; }
  __device__ u32 phase() const { return POW2 ? n / N % 2 : n >= N; }
  __device__ void next() { if (++n == 2 * N && !POW2) n = 0; }
  __device__ void skip(u32 k) { n = (n + k) % (2 * N); }
};

DEV u32 smem_base() { return (u32)__cvta_generic_to_shared(smem); }
// The shuffle tells ptxas that the value is warp-uniform: descriptors then stay in uniform registers.
DEV int uniform(int x) { return __shfl_sync(~0u, x, 0); }
DEV bool elect() {
  u32 p; asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(p)); return p;
}
template <int N> DEV void regs_shrink() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(N)); }
template <int N> DEV void regs_grow() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(N)); }

// ---- barriers
DEV void mbar_init(u32 bar, u32 n) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(bar), "r"(n)); }
DEV void mbar_expect(u32 bar, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(bar), "r"(bytes) : "memory");
}
DEV void mbar_wait(u32 bar, u32 phase) {
  asm volatile("{.reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra W;}"
               :: "r"(bar), "r"(phase) : "memory");
}
// The producer's wait traps after about 2 s. The producer outlives the main loops, so this turns a
// pipeline deadlock into a launch error and adds nothing to the consumers.
DEV void mbar_wait_bounded(u32 bar, u32 phase) {
  asm volatile("{.reg .pred p; .reg .u32 t0, t;\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra D; mov.u32 t0, %%clock_hi;\n"
               "W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra D;\n"
               "mov.u32 t, %%clock_hi; sub.u32 t, t, t0; setp.lt.u32 p, t, 2; @p bra W; trap; D: }"
               :: "r"(bar), "r"(phase) : "memory");
}
// One arrival per warp on this barrier in each of the cluster's CTAS blocks.
template <int CTAS> DEV void mbar_release(u32 bar, int lane) {
  if constexpr (CTAS == 1)
    asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
                 :: "r"(bar), "r"(lane) : "memory");
  else
    asm volatile("{.reg .pred p; .reg .u32 a; setp.lt.u32 p, %1, %2; @p mapa.shared::cluster.u32 a, %0, %1;\n"
                 "@p mbarrier.arrive" REMOTE_ARRIVE ".shared::cluster.b64 _, [a];}"
                 :: "r"(bar), "r"(lane), "n"(CTAS) : "memory");
}
template <int CTAS> DEV void publish_barriers() {
  if constexpr (CTAS == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
DEV void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
// N warpgroups take turns through named barriers 1 to N.
DEV void turn_wait(int wg) { asm volatile("bar.sync %0, 256;" :: "r"(1 + wg) : "memory"); }
template <int N> DEV void turn_pass(int wg) { asm volatile("bar.arrive %0, 256;" :: "r"(wg == N - 1 ? 1 : 2 + wg) : "memory"); }
// Programmatic dependent launch: let the next kernel start its prologue; wait for the last one's writes.
DEV void pdl() { asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory"); }

// ---- TMA; coordinates run innermost first. mask names the receiving blocks of a multicast, 0 for none.
DEV void prefetch_map(const TensorMap& m) { asm volatile("prefetch.tensormap [%0];" :: "l"(&m)); }
#define TMA_LOAD(d) "cp.async.bulk.tensor." d ".shared::cluster.global.mbarrier::complete_tx::bytes"
constexpr u64 EVICT[2] = {0x1000000000000000, 0x12F0000000000000};  // L2 policies: normal, evict first
template <bool ONCE> DEV void tma_load(u32 dst, const TensorMap& m, u32 bar, unsigned short mask, int x, int y) {
  constexpr u64 policy = EVICT[ONCE];
  if (mask) asm volatile(TMA_LOAD("2d") ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4}], [%2], %5, %6;"
                         :: "r"(dst), "l"(&m), "r"(bar), "r"(x), "r"(y), "h"(mask), "l"(policy) : "memory");
  else asm volatile(TMA_LOAD("2d") ".L2::cache_hint [%0], [%1, {%3, %4}], [%2], %5;"
                    :: "r"(dst), "l"(&m), "r"(bar), "r"(x), "r"(y), "l"(policy) : "memory");
}
DEV void tma_load(u32 dst, const TensorMap& m, u32 bar, int x, int y, int z, int w) {
  asm volatile(TMA_LOAD("4d") " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               :: "r"(dst), "l"(&m), "r"(bar), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}
DEV void tma_store(u32 src, const TensorMap& m, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group" STORE_HINT " [%1, {%2, %3}], [%0]" STORE_POLICY ";"
               :: "r"(src), "l"(&m), "r"(x), "r"(y) : "memory");
}
DEV void tma_store(u32 src, const TensorMap& m, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
               :: "r"(src), "l"(&m), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}
template <int N> DEV void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(N) : "memory"); }

// ---- fragments. pack(acc[2i], acc[2i+1]) for i = 4q .. 4q+3 is at once the wgmma A operand and the
// ldmatrix/stmatrix x4 operand of a warp's 16 rows by columns 16q .. 16q+15.
DEV u32 pack(float lo, float hi) { u32 r; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo)); return r; }
DEV u32 swizzled(int lane, int q) { return (lane & 15) * 128 + (((2 * q + (lane >> 4)) ^ (lane & 7)) << 4); }
DEV void ldmatrix(u32* r, u32 addr) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(addr) : "memory");
}
// Each warp stores its own 16x64 pieces through its own ring of 2 KB buffers: no barrier between warps.
template <int BUFS> struct WarpStore {
  u32 base; Ring<BUFS> ring;
  template <class... Coord> __device__ __forceinline__ void put(const u32* r, int lane, const TensorMap& m, Coord... c) {
    u32 buf = base + ring.slot() * 2048;
    ring.next();
    tma_store_wait<BUFS - 1>();
    __syncwarp();
    FOR(q, 4) asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
        :: "r"(buf + swizzled(lane, q)), "r"(r[4 * q]), "r"(r[4 * q + 1]), "r"(r[4 * q + 2]), "r"(r[4 * q + 3]) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (elect()) { tma_store(buf, m, c...); asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
  }
};

// ---- wgmma. Only a descriptor's low word varies (address and leading offset, both in units of 16 bytes).
DEV u32 desc(u32 addr, u32 leading = 16) { return ((addr & 0x3FFFF) >> 4) | (leading >> 4 << 16); }
DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> DEV void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(N) : "memory"); }
// Emits nothing; keeps the C++ compiler from moving register reads and writes across a fence or a wait.
template <int N> DEV void pin(float (&r)[N]) { FOR(i, N) asm volatile("" : "+f"(r[i]) :: "memory"); }
template <int N> DEV void pin(u32 (&r)[N]) { FOR(i, N) asm volatile("" : "+r"(r[i]) :: "memory"); }
