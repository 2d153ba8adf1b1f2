// Correct kernels, for test_cuda_programs.py. Needs the prelude.

template <class T> DEV void math(const T* xs, const T* ys, T* out) {
  const T x = xs[TID], y = ys[TID];
  const T results[] = {exp(y), log(x), pow(x, y), erf(y), sin(x), cos(x), fmod(x, y), tanh(y),
                       atan2(y, x), log1p(x), y * rsqrt(x), cbrt(y)};
  for (int i = 0; i < 12; ++i) out[12 * TID + i] = results[i];
}
KERNEL math_float32(const float* x, const float* y, float* out) { math(x, y, out); }
KERNEL math_float64(const double* x, const double* y, double* out) { math(x, y, out); }

struct Walk { int n, steps; };
__device__ __noinline__ Walk advance(Walk w) { return {w.n % 2 ? 3 * w.n + 1 : w.n / 2, w.steps + 1}; }

KERNEL walks(const int* starts, int count, int* out) {
  const int i = blockIdx.x * blockDim.x + TID;
  if (i >= count) return;
  int total = 0;
  for (Walk w{starts[i], 0}; w.n != 1;) {
    w = advance(w);
    if (w.n % 7 == 0) continue;
    if (w.steps > 40) { out[i] = -total; return; }
    switch (w.n % 8) {
      case 0: total += w.n; break;
      case 1: total += 3; break;
      case 2: total -= w.n; break;
      case 3: total += w.n * w.n; break;
      case 4: total += 11; break;
      case 5: total += w.n >> 2; break;
      case 6: total += 5; break;
      case 7: total += w.n ^ 9; break;
    }
  }
  out[i] = total;
}

KERNEL reconverge(const int* trips, uint2* out) {
  u32 power = 1;
  _Pragma("unroll 1") for (int i = 0; i < trips[TID]; ++i) power *= 3;
  out[TID] = {__activemask(), power};
}

__constant__ int primes[4] = {2, 3, 5, 7};
__device__ short factors[2] = {10, 11};
__device__ __noinline__ int dereference(const int* pointer) { return *pointer; }

KERNEL spaces(const int* values, int* out) {
  int sorted[6];
  _Pragma("unroll 1") for (int i = 0; i < 6; ++i) {
    int j = i;
    for (; j > 0 && sorted[j - 1] > values[6 * TID + i]; --j) sorted[j] = sorted[j - 1];
    sorted[j] = values[6 * TID + i];
  }
  __shared__ int first[32];
  view<int>()[TID] = first[TID] = values[6 * TID];
  __syncwarp();
  const int* neighbour = TID < 16 ? &first[TID ^ 1] : &view<int>()[TID ^ 1];
  out[3 * TID] = sorted[TID % 6];
  out[3 * TID + 1] = primes[TID % 4] * factors[TID % 2];
  out[3 * TID + 2] = dereference(TID % 3 == 0 ? &sorted[2] : TID % 3 == 1 ? neighbour : &values[6 * TID + 5]);
}

KERNEL indices(int* out) {
  const uint3 b = blockIdx, t = threadIdx;
  const int block = (b.z * gridDim.y + b.y) * gridDim.x + b.x, thread = (t.z * blockDim.y + t.y) * blockDim.x + t.x;
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] =
      100000 * b.z + 10000 * b.y + 1000 * b.x + 100 * t.z + 10 * t.y + t.x;
}

KERNEL collectives(const int* values, int* out) {
  const int x = values[TID];
  out += 11 * TID;
  out[0] = __shfl_up_sync(~0u, x, 3, 8);
  out[1] = __shfl_down_sync(~0u, x, 5);
  out[2] = __shfl_xor_sync(~0u, x, 6);
  out[3] = __shfl_sync(~0u, x, x, 16);
  out[4] = __ballot_sync(~0u, x > 0);
  out[5] = 2 * __any_sync(~0u, x > 2) + __all_sync(~0u, x > -4);
  out[6] = __match_any_sync(~0u, x);
  out[7] = __reduce_min_sync(~0u, x);
  out[8] = __reduce_add_sync(0xFFFFu << TID / 16 * 16, x);
  if (TID % 2) out[9] = __reduce_max_sync(0xAAAAAAAA, x);
  else out[9] = __shfl_sync(0x55555555, x, 4);
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(out[10]));
}

KERNEL roles(int* out) {
  for (int round = 0; round < 3; ++round) {
    if (TID / 32 == 2) {
      if (round) PTX("bar.sync 2, 64;");
      view<int>()[TID % 32] = 100 * round + TID % 32;
      PTX("bar.arrive 1, 64;");
    } else if (TID < 32) {
      PTX("bar.sync 1, 64;");
      out[32 * round + TID] = view<int>()[31 - TID];
      if (round < 2) PTX("bar.arrive 2, 64;");
    }
  }
  const int votes = 10 * __syncthreads_count(TID % 3 == 0) + 2 * !!__syncthreads_and(TID) + !!__syncthreads_or(TID == 70);
  if (TID < 32) out[96 + TID] = votes;
}

KERNEL atomics(const int* keys, int* counts, u32* tickets, long long* largest, float* sums, double* product,
               u32* halves, u32* wrapping) {
  const int i = blockIdx.x * blockDim.x + TID, key = keys[i];
  if (TID < 8) view<int>()[TID] = 0;
  __syncthreads();
  atomicAdd(view<int>() + key, 1);
  __syncthreads();
  if (TID < 8) atomicAdd(counts + TID, view<int>()[TID]);
  tickets[i] = atomicInc(wrapping, 99);
  atomicMax(largest, (long long)key << 40);
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" :: "l"(sums), "f"((float)key), "f"(1.f), "f"(-1.f), "f"(.5f));
  asm volatile("red.global.add.noftz.bf16x2 [%0], %1;" :: "l"(halves), "r"(0x40003F80));
  if (key == 3) {
    u64 seen = *(u64*)product, assumed;
    do seen = atomicCAS((u64*)product, assumed = seen, __double_as_longlong(2 * __longlong_as_double(seen)));
    while (seen != assumed);
  }
}

KERNEL locked(int* total) {
  int *lock = view<int>(), *sum = view<int>(4);
  if (TID == 0) *lock = *sum = 0;
  __syncthreads();
  while (atomicCAS(lock, 0, 1)) {}
  __threadfence_block();
  *sum += TID;
  __threadfence_block();
  atomicExch(lock, 0);
  __syncthreads();
  *total = *sum;
}

KERNEL grid_barrier(int* arrived, int* slots, int* out) {
  if (TID == 0) {
    slots[blockIdx.x] = 10 + blockIdx.x;
    __threadfence();
    atomicAdd(arrived, 1);
    while (*(volatile int*)arrived < gridDim.x) {}
  }
  __syncthreads();
  out[blockIdx.x] = slots[(blockIdx.x + 1) % gridDim.x];
}

KERNEL through_table(const signed char* const* table, long long* out) { out[TID] = __ldg(table[TID % 3] + TID); }

extern "C" __device__ int printf(const char*, ...);
KERNEL prints(float x) {
  if (TID != 1) printf("lane %2d: %.2f %s %lld %x %c%%\n", TID, x + TID * 1.25f, TID % 2 ? "odd" : "even", -5000000000ll, 255, '9');
}

extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, unsigned long);
KERNEL asserts(u32 limit) {
  if (TID >= limit) __assertfail("x is small", "kernel.py", 3, "asserts", 1);
}

KERNEL copies(const uint4* source, uint4* out) {
  const u32 bar = shared(512), lane = TID % 32;
  if (TID == 0) bar_init(bar, 32);
  __syncthreads();
  if (TID >= 32) {
    copy16(shared(16 * lane), source + lane, lane % 17);
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(bar) : "memory");
  } else {
    bar_wait(bar, 0);
    out[31 - lane] = view<uint4>()[31 - lane];
  }
}

// Each block loads 32 values, stores their doubles in the other block, and adds what it was given to the output.
KERNEL neighbours(const float* source, float* out) {
  const u32 bar = shared(256), rank = blockIdx.x;
  if (TID == 0) {
    bar_init(bar, 1);
    bar_expect(bar, 128);
    bulk_load(shared(0), source + 32 * rank, 128, bar);
  }
  cluster_sync();
  bar_wait(bar, 0);
  asm volatile("st.shared::cluster.f32 [%0], %1;" :: "r"(in_block(shared(128 + 4 * TID), rank ^ 1)), "f"(2 * view<float>()[TID]));
  proxy_fence();
  cluster_sync();
  if (TID == 0)
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 128;"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" :: "l"(out + 32 * rank), "r"(shared(128)));
}

// Block 0 multicasts 32 values. Then each block sends one half of them to the other's shared memory.
KERNEL relay(const float* source, float* out) {
  const u32 loaded = shared(256), relayed = shared(264), rank = blockIdx.x;
  if (TID == 0) {
    bar_init(loaded, 1), bar_expect(loaded, 128);
    bar_init(relayed, 1), bar_expect(relayed, 64);
  }
  cluster_sync();
  if (TID == 0 && rank == 0)
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 "[%0], [%1], 128, [%2], 3;" :: "r"(shared(0)), "l"(source), "r"(loaded) : "memory");
  bar_wait(loaded, 0);
  if (TID == 0)
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], 64, [%2];"
                 :: "r"(in_block(shared(128), rank ^ 1)), "r"(shared(64 * rank)), "r"(in_block(relayed, rank ^ 1))
                 : "memory");
  bar_wait(relayed, 0);
  if (TID < 16) out[16 * rank + TID] = view<float>(128)[TID];
  cluster_sync();
}

// Odd lanes copy a word and even ones a zero. Each lane arrives once by itself, and waits with the token.
KERNEL tokens(const int* source, int* out) {
  const u32 bar = shared(128);
  if (TID == 0) bar_init(bar, 32);
  __syncwarp();
  asm volatile("{.reg .pred p; .reg .b64 token; setp.eq.u32 p, %3, 0; cp.async.ca.shared.global [%0], [%1], 4, p;"
               "cp.async.mbarrier.arrive.shared.b64 [%2]; mbarrier.arrive.shared.b64 token, [%2];"
               "AGAIN: mbarrier.test_wait.shared.b64 p, [%2], token; @!p bra AGAIN;}"
               :: "r"(shared(4 * TID)), "l"(source + TID), "r"(bar), "r"(TID % 2) : "memory");
  out[TID] = view<int>()[31 - TID];
}

KERNEL two_warp_barriers(int* out) {
  if (TID < 16) {
    view<int>()[TID] = TID;
    PTX("bar.warp.sync -1; // one");
    out[TID] = view<int>()[TID + 16];
  } else {
    view<int>()[TID] = -TID;
    PTX("bar.warp.sync -1; // the other");
    out[TID] = view<int>()[TID - 16];
  }
}

KERNEL handover(int* out) {
  if (TID == 0) bar_init(shared(0), 1);
  __syncwarp();
  if (TID < 31) {
    bar_wait(shared(0), 0);
    out[TID] = *view<int>(8);
  } else {
    *view<int>(8) = 42;
    bar_arrive(shared(0));
  }
}
