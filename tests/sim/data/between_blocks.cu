// Blocks that meet in global memory. `data` has rows of 64 words.
enum Way { LOAD, VECTOR_LOAD, READ_ONLY_LOAD, ATOMIC_LOAD, COPY, SHORT_COPY, BULK_LOAD, TENSOR_LOAD,
           STORE, VECTOR_STORE, BYTE_STORE, BULK_STORE, TENSOR_STORE, ADD, SWAP, BULK_ADD };

DEV int load(const int* from) {
  int value;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}
DEV int relaxed(const int* from) {
  int value;
  asm volatile("ld.relaxed.gpu.b32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}
DEV int acquire(const int* from) {
  int value;
  asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}
DEV void release(int* to, int value) { asm volatile("st.release.gpu.b32 [%0], %1;" :: "l"(to), "r"(value) : "memory"); }

// Starts an access to all of a row, or to some of each 16 bytes. What it stores is `value`.
DEV void start(int way, int* data, const TensorMap* map, int row, int value, bool fences = true) {
  int *at = data + 64 * row, *tile = view<int>(128);
  int seen = 0;
  if (way == LOAD) seen = load(at + TID);
  if (way == VECTOR_LOAD && TID < 16) { const int4 four = ((int4*)at)[TID]; seen = four.x ^ four.y ^ four.z ^ four.w; }
  if (way == READ_ONLY_LOAD) seen = __ldg(at + TID);
  if (way == ATOMIC_LOAD) seen = relaxed(at + TID);
  view<int>(512)[TID] = seen;
  if ((way == COPY || way == SHORT_COPY) && TID < 16) copy16(shared(128 + 16 * TID), at + 4 * TID, way == COPY ? 16 : 4);
  if (way == STORE) at[TID] = value;
  if (way == VECTOR_STORE && TID < 16) ((int4*)at)[TID] = make_int4(value, value, value, value);
  if (way == BYTE_STORE) ((u8*)at)[4 * TID] = value;
  if (way == ADD) atomicAdd(at + TID, value);
  if (way == SWAP) atomicCAS(at + TID, relaxed(at + TID), value);
  if (way == BULK_STORE || way == TENSOR_STORE || way == BULK_ADD) tile[TID] = value;
  if (TID == 0) bar_init(shared(0), 1);
  if (fences) proxy_fence();
  __syncthreads();
  if (TID != 0) return;
  if (way == BULK_LOAD || way == TENSOR_LOAD) bar_expect(shared(0), 256);
  if (way == BULK_LOAD) bulk_load(shared(128), at, 256, shared(0));
  if (way == TENSOR_LOAD)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2}], [%3];"
                 :: "r"(shared(128)), "l"(map), "r"(row), "r"(shared(0)) : "memory");
  if (way == BULK_STORE) bulk_store(at, shared(128), 256);
  if (way == TENSOR_STORE)
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, %1}], [%2];"
                 :: "l"(map), "r"(row), "r"(shared(128)) : "memory");
  if (way == BULK_ADD)
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], 256;"
                 :: "l"(at), "r"(shared(128)) : "memory");
}

DEV void finish(int way) {
  if (way == BULK_LOAD || way == TENSOR_LOAD) bar_wait(shared(0), 0);
  PTX("cp.async.wait_all; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;");
  __syncthreads();
}

enum Order { APART, UNORDERED, ORDERED, EARLY_RELEASE, LATE_ACQUIRE, NO_PROXY_FENCE };

// The `leader` stores 1 and the other block `value`, unless they load.
KERNEL two_accesses(int* data, MAP map, int* flag, int first, int second, int order, int leader, int value) {
  const bool leads = blockIdx.x == leader, waits = !leads && order >= ORDERED && TID == 0;
  if (waits && order != LATE_ACQUIRE) while (!acquire(flag)) {}
  __syncthreads();
  start(leads ? first : second, data, &map, !leads && order == APART, leads ? 1 : value, order != NO_PROXY_FENCE);
  if (leads && order == EARLY_RELEASE && TID == 0) release(flag, 1);
  if (waits && order == LATE_ACQUIRE) while (!acquire(flag)) {}
  finish(leads ? first : second);
  if (leads && order >= ORDERED && order != EARLY_RELEASE && TID == 0) release(flag, 1);
}

enum Fault { NONE, NO_FENCE_BEFORE, NO_FENCE_AFTER, NO_BARRIER_BEFORE, NO_BARRIER_AFTER, FENCE_OF_BLOCK, STORE_AFTER_FENCE };

KERNEL last_block_sums(int* data, int* count, int* out, int fault) {
  if (fault != STORE_AFTER_FENCE) data[64 * blockIdx.x + TID] = blockIdx.x + 1;
  if (fault == FENCE_OF_BLOCK) __threadfence_block();
  else if (fault != NO_FENCE_BEFORE) __threadfence();
  if (fault == STORE_AFTER_FENCE) data[64 * blockIdx.x + TID] = blockIdx.x + 1;
  if (fault != NO_BARRIER_BEFORE) __syncthreads();
  if (TID == 0) *view<int>() = atomicAdd(count, 1) == gridDim.x - 1;
  __syncthreads();
  if (!*view<int>()) return;
  if (fault != NO_FENCE_AFTER && TID == 0) __threadfence();
  if (fault != NO_BARRIER_AFTER) __syncthreads();
  for (int block = 0; block < gridDim.x; ++block) out[TID] += load(data + 64 * block + TID);
}

// Each block waits for the one after it, and so learns of all that follow.
KERNEL chain(int* data, int* flags) {
  const int next = blockIdx.x + 1;
  if (TID == 0 && next < gridDim.x) while (!acquire(flags + next)) {}
  __syncthreads();
  int total = 1;
  for (int block = next; block < gridDim.x; ++block) total += load(data + 64 * block + TID);
  data[64 * blockIdx.x + TID] = total;
  __syncthreads();
  if (TID == 0) release(flags + blockIdx.x, 1);
}

KERNEL counted_rows(int* data, int* count, int* out, int writer, int ahead) {
  for (int row = 0; row < 4; ++row) {
    if (blockIdx.x == writer) {
      data[64 * row + TID] = row + 1;
      __syncthreads();
      if (TID == 0) release(count, row + 1);
    } else {
      while (acquire(count) <= row) {}
      out[TID] += load(data + 64 * min(row + ahead, 3) + TID);
    }
  }
}

KERNEL store_and_reload(int* to, const int* from, int* out, long long pitch, int shift) {
  to[pitch * blockIdx.x + TID] = 5;
  out[64 * blockIdx.x + TID] = load(from + pitch * blockIdx.x + (TID ^ shift));
}
