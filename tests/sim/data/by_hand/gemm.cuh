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
