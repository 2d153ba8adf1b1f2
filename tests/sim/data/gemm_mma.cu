// C[M, N] = A[M, K] B[N, K]^T from bfloat16 to float, by cp.async, ldmatrix and mma.sync. Needs the prelude.
// A block of four warps makes a 128 x 128 tile through three stages of 32 k. K is a multiple of 8, and N of 2.
constexpr int STAGES = 3, TILE_BYTES = 128 * 64, STAGE_BYTES = 2 * TILE_BYTES;

DEV u32 chunk_at(int row, int chunk) { return row * 64 + (chunk ^ row / 2 % 4) * 16; }

DEV void load_tile(u32 tile, const u16* matrix, int first_row, int rows, int first_k, int K) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const int row = 32 * i + TID / 4, k = first_k + TID % 4 * 8;
    const bool inside = first_row + row < rows && k < K;
    copy16(tile + chunk_at(row, TID % 4), matrix + (u64)(first_row + row) * K + k, inside ? 16 : 0);
  }
}

DEV void load_matrices(u32 (&r)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}

DEV void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
               "{%0, %1, %2, %3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

KERNEL __launch_bounds__(128) gemm(const u16* A, const u16* B, float* C, int M, int N, int K) {
  const int m0 = 128 * blockIdx.x, n0 = 128 * blockIdx.y, steps = (K + 31) / 32;
  const int lane = TID % 32, warp_m = TID / 64 * 64, warp_n = TID / 32 % 2 * 64;
  float sums[4][8][4] = {};
  for (int step = 1 - STAGES; step < steps; ++step) {
    if (step >= 0) {
      PTX("cp.async.wait_group 1;");
      __syncthreads();
    }
    if (const int ahead = step + STAGES - 1; ahead < steps) {
      load_tile(shared(ahead % STAGES * STAGE_BYTES), A, m0, M, 32 * ahead, K);
      load_tile(shared(ahead % STAGES * STAGE_BYTES + TILE_BYTES), B, n0, N, 32 * ahead, K);
    }
    PTX("cp.async.commit_group;");
    if (step < 0) continue;
    const u32 stage = shared(step % STAGES * STAGE_BYTES);
    UNROLL for (int half = 0; half < 2; ++half) {
      u32 a[4][4], b[4][4];
      UNROLL for (int i = 0; i < 4; ++i) {
        load_matrices(a[i], stage + chunk_at(warp_m + 16 * i + lane % 16, 2 * half + lane / 16));
        load_matrices(b[i], stage + TILE_BYTES + chunk_at(warp_n + 16 * i + lane % 16, 2 * half + lane / 16));
      }
      UNROLL for (int i = 0; i < 4; ++i)
        UNROLL for (int j = 0; j < 8; ++j) mma(sums[i][j], a[i], b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
    }
  }
  UNROLL for (int i = 0; i < 8; ++i)
    UNROLL for (int j = 0; j < 8; ++j) {
      const int row = m0 + warp_m + 8 * i + lane / 4, column = n0 + warp_n + 8 * j + lane % 4 * 2;
      const float* pair = &sums[i / 2][j][i % 2 * 2];
      if (row < M && column < N) *(float2*)(C + (u64)row * N + column) = {pair[0], pair[1]};
    }
}
