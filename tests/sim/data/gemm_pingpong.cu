#define REMOTE_ARRIVE ""
#define STORE_HINT ".L2::cache_hint"
#define STORE_POLICY ", 0x12F0000000000000"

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
constexpr int BM = 64;
constexpr int BN = 128;
constexpr int CONSUMERS = 2;
constexpr int PINGPONG = 1;
constexpr int MAX_STAGES = 3;
constexpr int CM = 1;
constexpr int CN = 1;
constexpr int PERSISTENT = 1;
constexpr int BALANCED = 1;
constexpr int GROUP = 8;
constexpr int ZIGZAG = 1;
constexpr int DEFERRED_WAIT = 1;
constexpr int SETMAXNREG = 1;
constexpr int STORE_BUFS = 2;
constexpr int EVICT_FIRST = 1;
constexpr int STREAM_B = 0;
constexpr int PDL = 1;
constexpr int CLUSTER_SCOPE_ARRIVE = 0;
constexpr int STAGES = 3;
constexpr int SMEM_BYTES = 106752;
constexpr int WM = 64;
constexpr int DIRECT = 0;
constexpr int DEFER = 0;

DEV void mma(float (&d)[64], u32 a, u32 b, int accumulate) {
  asm volatile("{.reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %66, 0;"
    "mov.b64 b, {%65, 1073741888}; mov.b64 a, {%64, 1073741888};"
    "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, a, b, p, 1, 1, 0, 0;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]), "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63])
    : "r"(a), "r"(b), "r"(accumulate));
}

constexpr int CTAS = CM * CN, A_BYTES = BM * 128, STAGE_BYTES = (BM + BN) * 128;
constexpr int MR = WM / 64, NP = (BN + 63) / 64, PIECES = MR * NP;   // per warp: wgmma rows, and 16x64 output pieces

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
kernel(MAP map_a, MAP map_b, MAP map_c, unsigned short* c, int M, int N, int K) {
  const u32 base = smem_base(), full = base + SMEM_BYTES - 256, empty = full + 128;
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  const u32 rank = blockIdx.x % CTAS, rm = rank % CM, rn = rank / CM;
  const u32 tiles_m = (M + BM * CM - 1u) / (BM * CM), tiles_n = (N + BN * CN - 1u) / (BN * CN);
  const u32 tiles = tiles_m * tiles_n, first = blockIdx.x / CTAS, stride = gridDim.x / CTAS;
  const int steps = (K + 63u) / 64;
  auto locate = [&](u32 t, int& m0, int& n0) {
    u32 band = t / (GROUP * tiles_n), i = t % (GROUP * tiles_n), rows = min(GROUP, tiles_m - band * GROUP);
    u32 n = GROUP > 1 && (band & 1) ? tiles_n - 1 - i / rows : i / rows;
    m0 = ((band * GROUP + i % rows) * CM + rm) * BM;
    n0 = (n * CN + rn) * BN;
  };

  if (warp == 0 && elect()) { prefetch_map(map_a); prefetch_map(map_b); prefetch_map(map_c); }
  if (warp == 1 && elect()) {
    FOR(s, STAGES) { mbar_init(full + 8 * s, 1); mbar_init(empty + 8 * s, CTAS * 4 * (PINGPONG ? 1 : CONSUMERS)); }
    fence_barrier_init();
  }
  publish_barriers<CTAS>();

  if (warp < 4) {  // ---------------------------------------------------------------- producer
    if constexpr (SETMAXNREG && CONSUMERS > 1) regs_shrink<40>();
    if (warp == 0 && elect()) {
      const unsigned short mask_a = CN == 1 ? 0 : (1 | 1 << CM) << rm, mask_b = CM == 1 ? 0 : ((1 << CM) - 1) << rn * CM;
      Ring<STAGES> ring{STAGES};
      bool backwards = false;
      for (u32 t = first; t < tiles; t += stride, backwards ^= ZIGZAG) {
        int m0, n0;
        locate(t, m0, n0);
        if (PDL && t == first) pdl();
        #pragma unroll 1
        for (int i = 0; i < steps; ++i, ring.next()) {
          const u32 dst = base + ring.slot() * STAGE_BYTES, bar = full + 8 * ring.slot();
          const int k0 = 64 * (backwards ? steps - 1 - i : i);
          mbar_wait_bounded(empty + 8 * ring.slot(), ring.phase());
          mbar_expect(bar, STAGE_BYTES);  // the whole stage, with the parts that other blocks send
          tma_load<false>(dst + rn * (BM / CN) * 128, map_a, bar, mask_a, k0, m0 + rn * (BM / CN));
          tma_load<STREAM_B>(dst + A_BYTES + rm * (BN / CM) * 128, map_b, bar, mask_b, k0, n0 + rm * (BN / CM));
        }
      }
      // A block must not exit while another may still arrive on its barriers.
      FOR(s, STAGES) { mbar_wait_bounded(empty + 8 * ring.slot(), ring.phase()); ring.next(); }
    }
  } else {  // ----------------------------------------------------------------------- consumers
    if constexpr (SETMAXNREG && CONSUMERS > 1) regs_grow<232>();
    const int wg = warp / 4 - 1, wg_row = PINGPONG ? 0 : wg * WM, warp_row = wg_row + warp % 4 * 16;
    const u32 desc_a = desc(base + wg_row * 128), desc_b = desc(base + A_BYTES);
    float acc[MR][BN / 2];
    u32 out[MR][BN / 4];  // a finished tile as bf16
    WarpStore<STORE_BUFS> store{base + STAGES * STAGE_BYTES + (warp - 4) * STORE_BUFS * 2048, {0}};
    Ring<STAGES> ring{0};
    u32 last_slot;
    int m0, n0;
    bool pending = false;

    auto k_step = [&](bool is_first) {
      const u32 offset = ring.slot() * (STAGE_BYTES / 16);
      mbar_wait(full + 8 * ring.slot(), ring.phase());
      wgmma_fence();
      FOR(k, 4) FOR(r, MR) mma(acc[r], desc_a + offset + r * 512 + 2 * k, desc_b + offset + 2 * k, k || !is_first);
      wgmma_commit();
      if constexpr (DEFERRED_WAIT) {
        if (!is_first) { wgmma_wait<1>(); mbar_release<CTAS>(empty + 8 * last_slot, lane); }
      } else {
        wgmma_wait<0>();
        mbar_release<CTAS>(empty + 8 * ring.slot(), lane);
      }
      last_slot = ring.slot();
      ring.next();
    };
    auto convert = [&](int p) {
      const int r = p / NP;
      FOR(i, BN / 4) if (i / 16 == p % NP) out[r][i] = pack(acc[r][2 * i], acc[r][2 * i + 1]);
    };
    auto write = [&](int p) {
      const int left = p % NP == NP - 1 ? BN - 64 : p % NP * 64;  // the last piece may overlap its neighbour
      const int row = m0 + warp_row + p / NP * 64, col = n0 + left;
      const u32* piece = &out[p / NP][left / 4];
      if (BM < 64 && warp_row >= BM) return;  // wgmma always computes 64 rows; these came from beyond the A tile
      if constexpr (DIRECT) {
        FOR(i, 16) {
          const int y = row + lane / 4 + i % 2 * 8, x = col + i / 2 * 8 + lane % 4 * 2;
          if (y < M && x < N) *(u32*)(c + (u64)y * N + x) = piece[i];
        }
      } else store.put(piece, lane, map_c, col, row);
    };

    if (PINGPONG && wg == 1) { turn_pass<2>(wg); ring.skip(steps); }
    for (u32 t = first + (PINGPONG ? wg * stride : 0); t < tiles; t += PINGPONG ? 2 * stride : stride) {
      if constexpr (PINGPONG) turn_wait(wg);
      constexpr int PEELED = DEFER ? PIECES : 1;  // each peeled step writes one piece of the last tile
      FOR(p, PEELED) { k_step(p == 0); if (DEFER && pending) write(p); }
      locate(t, m0, n0);  // divisions, hidden under the wgmmas in flight
      #pragma unroll 1
      for (int i = PEELED; i < steps; ++i) k_step(false);
      if constexpr (PINGPONG) { turn_pass<2>(wg); ring.skip(steps); }
      wgmma_wait<0>();
      FOR(r, MR) pin(acc[r]);
      if constexpr (DEFERRED_WAIT) mbar_release<CTAS>(empty + 8 * last_slot, lane);
      FOR(p, PIECES) { convert(p); if constexpr (!DEFER) write(p); }
      if constexpr (DEFER) FOR(r, MR) pin(out[r]);
      pending = true;
    }
    if (DEFER && pending) FOR(p, PIECES) write(p);
    tma_store_wait<0>();
  }
}
