// For test_faults.py. Each kernel is correct with `fault` 0, and has a mistake for each other value. Needs the prelude.

KERNEL exchange(int fault, int* out) {
#line 10 "user.py"
  view<int>()[TID] = TID;
  if (fault != 1) __syncthreads();
  const int other = view<int>()[63 - TID];
  if (fault != 2) __syncthreads();
  view<int>()[TID] = other;
  out[TID] = other;
#line 12 "faults.cu"
}

KERNEL within_warp(int fault, int* out) {
  view<int>()[TID] = TID;
  if (fault != 1) __syncwarp();
  out[TID] = view<int>()[TID ^ 16];
  if (fault != 2) __syncwarp();
  view<int>()[TID] = -1;
}

// Bytes and halves of one word come from different warps, and are read as words.
KERNEL narrow(int fault, int* out) {
  const int warp = TID / 32, lane = TID % 32;
  if (warp < 2) view<u8>()[4 * lane + warp] = warp + 1;
  else view<u16>()[2 * lane + (fault != 1)] = 0x0403;
  if (fault != 2) __syncthreads();
  out[TID] = view<int>()[lane];
}

// Every thread stores the same value and reads it back, with no barrier.
KERNEL replicated(int fault, int* out) {
  view<int>()[0] = fault == 1 ? TID / 32 : fault == 2 ? TID % 2 : 7;
  PTX("");
  out[TID] = view<int>()[0];
}

KERNEL through_global(int fault, int* out) {
  out[TID] = TID;
  if (fault != 1) __syncthreads();
  out[64 + TID] = out[63 - TID];
}

KERNEL counted(int fault, int* out) {
  if (TID == 0) *view<int>() = 0;
  if (fault != 1) __syncthreads();
  atomicAdd(view<int>(), 1);
  if (fault != 2) __syncthreads();
  out[TID] = *view<int>();
}

// The lanes of warp 1 write, and one of them tells warp 0.
KERNEL signalled(int fault, int* out) {
  const u32 bar = shared(128);
  if (TID == 0 && fault != 4) bar_init(bar, fault == 2 ? 2 : 1);
  if (fault != 3) __syncthreads();
  if (TID >= 32) {
    view<int>()[TID - 32 + (fault == 5)] = TID;
    if (fault != 1) __syncwarp();
    if (TID == 32) bar_arrive(bar);
  } else {
    bar_wait(bar, 0);
    out[TID] = view<int>()[TID];
  }
}

KERNEL copied(int fault, int* out) {
  copy16(shared(16 * TID), out + 4 * TID);
  PTX("cp.async.commit_group;");
  if (fault == 1) PTX("cp.async.wait_group 1;");
  else if (fault != 3) PTX("cp.async.wait_group 0;");
  if (fault == 3) return;
  out[256 + TID] = view<int>()[4 * TID];
  if (fault != 2) __syncwarp();
  out[320 + TID] = view<int>()[4 * (TID ^ 1)];
}

KERNEL bulk(int fault, int* out) {
  const u32 bar = shared(256);
  if (TID == 0) {
    bar_init(bar, 1);
    bar_expect(bar, fault == 1 ? 256 : 128);
    if (fault == 5) bar_arrive(bar);
    bulk_load(shared(fault == 6 ? 8 : 0), out, 128, bar);
  }
  __syncthreads();
  if (fault == 4) return;
  bar_wait(bar, 0);
  if (TID < 32) view<int>()[TID] += 1;
  if (fault != 2) proxy_fence();
  __syncthreads();
  if (TID == 0) bulk_store(out + 32, shared(0), 128);
  if (TID == (fault == 3)) PTX("cp.async.bulk.wait_group.read 0;");
  __syncthreads();
  view<int>()[TID] = -5;
}

KERNEL remote(int fault, int* out) {
  view<int>()[TID] = TID;
  if (fault != 1) cluster_sync();
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(out[64 * blockIdx.x + TID])
               : "r"(in_block(shared(4 * TID), blockIdx.x ^ 1)) : "memory");
  if (fault != 2) cluster_sync();
}

KERNEL barriers(int fault, int* out) {
  if (TID < 32) asm volatile("bar.sync %0, 64;" :: "r"(fault == 1 ? 2 : 1));
  else asm volatile("bar.sync 1, %0;" :: "r"(fault == 2 ? 96 : 64));
  if (fault == 3) while (!*(volatile int*)out) {}
  out[64 + TID] = __shfl_sync(fault == 4 ? 0xFFFF : ~0u, TID, 0);
  if (fault == 5 && TID == 3) __trap();
}

KERNEL addressed(int fault, int* out) {
  int own[4] = {};
  own[TID % 4] = 1;
  view<int>()[TID + 1000 * (fault == 1)] = own[fault == 5 ? 1000 : TID / 16];
  *(int*)((char*)(out + TID) + (fault == 2 ? 2 : fault == 3 ? 1796 : fault == 4 ? -4 : 0)) = view<int>()[TID];
}

KERNEL __launch_bounds__(384, 1) budgets(int fault, int* out) {
  if (TID >= 256) PTX("setmaxnreg.dec.sync.aligned.u32 40;");
  else if (fault) PTX("setmaxnreg.inc.sync.aligned.u32 240;");
  else PTX("setmaxnreg.inc.sync.aligned.u32 232;");
  __syncthreads();
  out[TID] = TID;
}

DEV void wgmma(float (&d)[4], const u32 (&a)[4]) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, 1, 1, 1, 0;"
               "wgmma.commit_group.sync.aligned;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(0x1000080000ull + shared(0) / 16) : "memory");
}

template <int FAULT> DEV void multiply(int trips, float* out) {
  view<u16>()[TID] = 0x3C00;
  proxy_fence();
  __syncthreads();
  if (FAULT == 3 && TID >= 96) return;
  float d[4] = {};
  _Pragma("unroll 1") for (int trip = 0; trip < trips; ++trip) {
    u32 a[4];
    for (int i = 0; i < 4; ++i) a[i] = 0x3C003C00 + (trip << 10) * 0x10001;
    if (FAULT == 1) d[1] *= 2;
    PTX("wgmma.fence.sync.aligned;");
    wgmma(d, a);
    if (FAULT == 1 || FAULT == 2) PTX("wgmma.wait_group.sync.aligned 1;");
    else PTX("wgmma.wait_group.sync.aligned 0;");
  }
  PTX("wgmma.wait_group.sync.aligned 0;");
  for (int i = 0; i < 4; ++i) asm volatile("" : "+f"(d[i]) :: "memory");
  out[TID] = d[0] + d[1] + d[2] + d[3];
}

KERNEL owned(int fault, float* out) {
  const int trips = blockDim.x / 64;
  if (fault == 0) multiply<0>(trips, out);
  if (fault == 1) multiply<1>(trips, out);
  if (fault == 2) multiply<2>(trips, out);
  if (fault == 3) multiply<3>(trips, out);
}

// Loads a box of 128 bytes and stores it again.
KERNEL boxed(MAP map, int x, int y, u32 offset) {
  const u32 bar = shared(896);
  if (TID != 0) return;
  bar_init(bar, 1);
  bar_expect(bar, 128);
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :: "r"(shared(offset)), "l"(&map), "r"(x), "r"(y), "r"(bar) : "memory");
  bar_wait(bar, 0);
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
               :: "l"(&map), "r"(x), "r"(y), "r"(shared(offset)) : "memory");
}

KERNEL strided(int stride, int* out) {
#line 30 "user.py"
  view<int>()[TID * stride] = TID;
  __syncwarp();
  const int value = view<int>()[TID];
  out[TID * stride] = value;
}
