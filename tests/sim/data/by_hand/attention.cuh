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
