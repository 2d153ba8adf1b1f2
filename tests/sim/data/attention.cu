#define REMOTE_ARRIVE ""
#define STORE_HINT ""
#define STORE_POLICY ""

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
constexpr int CAUSAL = 0;
constexpr int DIM = 128;
constexpr int CONSUMERS = 2;
constexpr int BN = 128;
constexpr int STAGES = 2;
constexpr int LONGEST_FIRST = 1;
constexpr int SECTION_MB = 16;
constexpr int ROTATE = 1;
constexpr int OVERLAP = 1;
constexpr int HOLD_WAIT = 0;
constexpr int LATE_RESCALE = 1;
constexpr int PINGPONG = 0;
constexpr int Q_IN_REGS = 1;
constexpr int MASK_ALL = 0;
constexpr int SKIP_ONES = 0;
constexpr int PDL = 1;
constexpr int FOLD_SCALE = 1;
constexpr int LAZY_RESCALE = 1;
constexpr int LATE_SUM = 1;
constexpr int BACKWARDS = 1;
constexpr int Q_BUFS = 1;
constexpr int STORE_BUFS = 2;
constexpr int SMEM_BYTES = 196864;
constexpr int DYNAMIC = 1;
#define Q_OPERAND(k) q + 4 * k

DEV void mma_qk(float (&d)[64], const u32* a, u32 b, int accumulate) {
  asm volatile("{.reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %69, 0;"
    "mov.b64 b, {%68, 1073741888};"
    "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, {%64, %65, %66, %67}, b, p, 1, 1, 0;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]), "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63])
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(accumulate));
}

DEV void mma_pv(float (&d)[64], const u32* a, u32 b, int accumulate) {
  asm volatile("{.reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %69, 0;"
    "mov.b64 b, {%68, 1073741888};"
    "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, {%64, %65, %66, %67}, b, p, 1, 1, 1;}"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]), "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63])
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(accumulate));
}

// Each Q, K or V buffer is made of swizzled slabs, [rows][64 head dims].
constexpr int BM = 64 * CONSUMERS, SLABS = DIM / 64, Q_BYTES = BM * DIM * 2, KV_BYTES = BN * DIM * 2;
struct __align__(16) Tile { int row, head, batch, blocks; };  // blocks == 0: no more work
DEV int first_key(const Tile& t, int j) { return BN * (BACKWARDS ? j : t.blocks - 1 - j); }  // j counts down
DEV float ex2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEV float rcp(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEV float quad_max(float x) { x = fmaxf(x, __shfl_xor_sync(~0u, x, 1)); return fmaxf(x, __shfl_xor_sync(~0u, x, 2)); }
DEV float quad_sum(float x) { x += __shfl_xor_sync(~0u, x, 1); return x + __shfl_xor_sync(~0u, x, 2); }

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
kernel(MAP map_q, MAP map_k, MAP map_v, MAP map_o, u32* counter, int S, u32 H, u32 tiles, u32 section, float scale_log2) {
  const u32 q_smem = smem_base(), k_smem = q_smem + Q_BUFS * Q_BYTES, v_smem = k_smem + STAGES * KV_BYTES;
  const u32 o_smem = v_smem + STAGES * KV_BYTES, q_full = q_smem + SMEM_BYTES - 256, q_empty = q_full + 16;
  const u32 k_full = q_full + 32, k_empty = q_full + 64, v_full = q_full + 96, v_empty = q_full + 128;
  Tile* const mailbox = (Tile*)(smem + SMEM_BYTES - 64);  // travels with Q, under Q's barriers
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;

  if (warp == 0 && elect()) { prefetch_map(map_q); prefetch_map(map_k); prefetch_map(map_v); prefetch_map(map_o); }
  if (warp == 1 && elect()) {
    FOR(s, Q_BUFS) { mbar_init(q_full + 8 * s, 1); mbar_init(q_empty + 8 * s, 4 * CONSUMERS); }
    FOR(s, STAGES) {
      mbar_init(k_full + 8 * s, 1); mbar_init(k_empty + 8 * s, 4 * CONSUMERS);
      mbar_init(v_full + 8 * s, 1); mbar_init(v_empty + 8 * s, 4 * CONSUMERS);
    }
    fence_barrier_init();
  }
  publish_barriers<1>();

  if (warp < 4) {  // ---------------------------------------------------------------- producer
    regs_shrink<CONSUMERS == 2 ? 40 : 32>();
    if (warp == 0 && elect()) {
      Ring<Q_BUFS> q_ring{Q_BUFS};
      Ring<STAGES> k_ring{STAGES}, v_ring{STAGES};
      auto load = [&](const TensorMap& map, u32 buf, u32 full, u32 empty, Ring<STAGES>& ring, int head, int row, int batch) {
        const u32 dst = buf + ring.slot() * KV_BYTES, bar = full + 8 * ring.slot();
        mbar_wait_bounded(empty + 8 * ring.slot(), ring.phase());
        mbar_expect(bar, KV_BYTES);
        FOR(i, SLABS) tma_load(dst + i * BN * 128, map, bar, 64 * i, head, row, batch);
        ring.next();
      };
      auto send_q = [&](Tile t) {
        const u32 dst = q_smem + q_ring.slot() * Q_BYTES, bar = q_full + 8 * q_ring.slot();
        mbar_wait_bounded(q_empty + 8 * q_ring.slot(), q_ring.phase());
        mailbox[q_ring.slot()] = t;
        mbar_expect(bar, t.blocks ? Q_BYTES : 0);
        if (t.blocks) FOR(i, SLABS) tma_load(dst + i * BM * 128, map_q, bar, 64 * i, t.head, t.row, t.batch);
        q_ring.next();
      };
      // Loads go out in the order in which their buffers come free: V runs one block behind K.
      int v_head, v_row = -1, v_batch;
      auto load_v = [&] { if (v_row >= 0) load(map_v, v_smem, v_full, v_empty, v_ring, v_head, v_row, v_batch); };
      const u32 q_tiles = (S + BM - 1u) / BM;
      if constexpr (PDL) pdl();
      // The counter is bumped exactly `tiles` times, so atomicInc leaves it at 0 for the next launch.
      for (u32 n = blockIdx.x; n < tiles; n = gridDim.x + (DYNAMIC ? atomicInc(counter, tiles - 1) : n)) {
        const u32 i = n % (section * q_tiles), bh = n / (section * q_tiles) * section + i % section;
        const int row = BM * (CAUSAL && LONGEST_FIRST ? q_tiles - 1 - i / section : i / section);
        const Tile t{row, int(bh % H), int(bh / H), int(((CAUSAL ? min(row + BM, S) : S) + BN - 1u) / BN)};
        #pragma unroll 1
        for (int j = t.blocks - 1; j >= 0; --j) {
          load(map_k, k_smem, k_full, k_empty, k_ring, t.head, first_key(t, j), t.batch);
          load_v();
          v_head = t.head, v_row = first_key(t, j), v_batch = t.batch;
          if (j == t.blocks - 1) send_q(t);
        }
      }
      load_v();
      send_q(Tile{});
      // Outlive the consumers' loops, so that a deadlock in them traps.
      FOR(s, STAGES) { mbar_wait_bounded(v_empty + 8 * v_ring.slot(), v_ring.phase()); v_ring.next(); }
    }
  } else {  // ----------------------------------------------------------------------- consumers
    regs_grow<CONSUMERS == 2 ? 232 : 160>();
    const int wg = warp / 4 - 1, warp_row = (warp - 4) * 16;
    const float c = FOLD_SCALE ? scale_log2 : 1.44269504f;
    float o[DIM / 2], s[BN / 2];        // element i lies in the thread's row i / 2 % 2
    float top[2], sum[2], alpha[2];  // running maximum, this thread's part of the running sum, O's correction
    u32 p[BN / 4], q[DIM / 4], desc_q;
    bool grew;
    Ring<Q_BUFS> q_ring{~0u};
    Ring<STAGES> k_ring{0}, v_ring{0};
    WarpStore<STORE_BUFS> store{o_smem + (warp - 4) * STORE_BUFS * 2048, {0}};
    Tile tile;

    auto release_q = [&](bool now) { mbar_release<1>(q_empty + 8 * q_ring.slot(), now ? lane : 1); };
    auto next_tile = [&] {
      q_ring.next();
      mbar_wait(q_full + 8 * q_ring.slot(), q_ring.phase());
      tile = mailbox[q_ring.slot()];
      tile.blocks = uniform(tile.blocks);
      const u32 buf = q_smem + q_ring.slot() * Q_BYTES;
      if constexpr (Q_IN_REGS) {
        FOR(k, DIM / 16) ldmatrix(q + 4 * k, buf + k / 4 * BM * 128 + warp_row * 128 + swizzled(lane, k % 4));
        pin(q);
        __syncwarp();
        release_q(true);
      } else desc_q = desc(buf + wg * 64 * 128);
    };
    auto issue_qk = [&] {
      const u32 desc_k = desc(k_smem) + k_ring.slot() * (KV_BYTES / 16);
      mbar_wait(k_full + 8 * k_ring.slot(), k_ring.phase());
      if constexpr (PINGPONG) turn_wait(wg);
      wgmma_fence();
      FOR(k, DIM / 16) mma_qk(s, Q_OPERAND(k), desc_k + k / 4 * BN * 8 + k % 4 * 2, k > 0);
      wgmma_commit();
    };
    auto issue_pv = [&](bool accumulate) {  // V is read transposed; the leading offset spans its slabs
      const u32 desc_v = desc(v_smem, BN * 128) + v_ring.slot() * (KV_BYTES / 16);
      mbar_wait(v_full + 8 * v_ring.slot(), v_ring.phase());
      wgmma_fence();
      FOR(k, BN / 16) mma_pv(o, p + 4 * k, desc_v + k * 128, k > 0 || accumulate);
      wgmma_commit();
    };
    auto pass_turn = [&] { if constexpr (PINGPONG) turn_pass<CONSUMERS>(wg); };
    auto qk_done = [&](int j) {
      pin(s);
      mbar_release<1>(k_empty + 8 * k_ring.slot(), lane);
      k_ring.next();
      if constexpr (!Q_IN_REGS) release_q(j == 0);
    };
    auto pv_done = [&] {
      // ptxas hoists the wgmma wait to the top of its basic block, above the exponentials. A barrier
      // wait that is already satisfied ends the block.
      if constexpr (ROTATE && OVERLAP && HOLD_WAIT) mbar_wait(v_full + 8 * v_ring.slot(), v_ring.phase());
      wgmma_wait<0>();
      pin(o);
      mbar_release<1>(v_empty + 8 * v_ring.slot(), lane);
      v_ring.next();
    };
    auto softmax = [&](int j, bool is_first) {
      if constexpr (!FOLD_SCALE) FOR(i, BN / 2) s[i] = __fmul_rn(s[i], scale_log2 * 0.69314718f);
      const bool may_cross = is_first || !BACKWARDS || (CAUSAL && BN != BM);
      const int key = first_key(tile, j);
      if (MASK_ALL || (may_cross && key + BN > (CAUSAL ? uniform(tile.row) : S))) {
        const int limit = (CAUSAL ? tile.row + warp_row + lane / 4 + 1 : S) - key - lane % 4 * 2;
        FOR(i, BN / 2) if (i / 4 * 8 + i % 2 - (CAUSAL ? i / 2 % 2 * 8 : 0) >= limit) s[i] = __int_as_float(0xff800000);
      }
      float part[4];
      FOR(i, BN / 2) part[i % 4] = i < 4 ? s[i] : fmaxf(part[i % 4], s[i]);
      const float seen[2] = {fmaxf(part[0], part[1]), fmaxf(part[2], part[3])};
      if (is_first) {
        FOR(r, 2) top[r] = fmaxf(quad_max(seen[r]), -1e30f), sum[r] = 0;  // finite, should a row be all masked
        if constexpr (LATE_RESCALE) alpha[0] = alpha[1] = 1, grew = !LAZY_RESCALE && !SKIP_ONES;
      } else {
        grew = !LAZY_RESCALE || __any_sync(~0u, fmaxf(seen[0] - top[0], seen[1] - top[1]) * c > 8);
        if (grew) FOR(r, 2) {
          const float now = fmaxf(top[r], quad_max(seen[r]));
          alpha[r] = ex2((top[r] - now) * c);
          top[r] = now, sum[r] *= alpha[r];
        }
        if constexpr (SKIP_ONES && !LAZY_RESCALE) grew = __any_sync(~0u, alpha[0] != 1 || alpha[1] != 1);
      }
      float mass[2];
      FOR(i, BN / 2) {
        const float m = top[i / 2 % 2];
        s[i] = ex2(FOLD_SCALE ? fmaf(s[i], c, -m * c) : (s[i] - m) * c);
        if constexpr (LATE_SUM) sum[i / 2 % 2] += s[i];
        else mass[i / 2 % 2] = i == 0 || i == 2 ? s[i] : mass[i / 2 % 2] + s[i];
      }
      if constexpr (!LATE_SUM) FOR(r, 2) sum[r] += quad_sum(mass[r]);
      pin(s);
    };
    auto make_p = [&] { FOR(i, BN / 4) p[i] = pack(s[2 * i], s[2 * i + 1]); pin(p); };
    auto rescale = [&] { if (grew) FOR(i, DIM / 2) o[i] *= alpha[i / 2 % 2]; pin(o); };
    auto write_o = [&] {
      float inverse[2];
      FOR(r, 2) inverse[r] = rcp(LATE_SUM ? quad_sum(sum[r]) : sum[r]);
      FOR(slab, SLABS) {
        u32 out[16];
        FOR(i, 16) out[i] = pack(o[32 * slab + 2 * i] * inverse[i % 2], o[32 * slab + 2 * i + 1] * inverse[i % 2]);
        store.put(out, lane, map_o, 64 * slab, tile.head, tile.row + warp_row, tile.batch);
      }
    };

    if (wg == CONSUMERS - 1) pass_turn();
    next_tile();
    do {
      issue_qk();  // the first step is peeled: it has nothing to rescale
      pass_turn();
      wgmma_wait<0>();
      qk_done(tile.blocks - 1);
      softmax(tile.blocks - 1, true);
      make_p();
      if constexpr (!ROTATE) { issue_pv(false); pv_done(); }
      #pragma unroll 1
      for (int j = tile.blocks - 2; j >= 0; --j) {
        issue_qk();
        if constexpr (ROTATE && LATE_RESCALE) rescale();
        if constexpr (ROTATE) issue_pv(j != tile.blocks - 2);
        pass_turn();
        wgmma_wait<ROTATE && OVERLAP>();
        qk_done(j);
        softmax(j, false);
        if constexpr (ROTATE) pv_done();
        make_p();
        if constexpr (!ROTATE || !LATE_RESCALE) rescale();
        if constexpr (!ROTATE) { issue_pv(true); pv_done(); }
      }
      if constexpr (ROTATE && LATE_RESCALE) rescale();
      if constexpr (ROTATE) { issue_pv(tile.blocks > 1); pv_done(); }
      write_o();
      next_tile();
    } while (tile.blocks);
    tma_store_wait<0>();
  }
}
