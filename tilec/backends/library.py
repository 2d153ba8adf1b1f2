"""The device functions that lowering calls, each a few lines around one PTX instruction."""

from __future__ import annotations

from tilec.backends.calls import Helper, helper

VECTOR_TYPES = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}

SYNC_BLOCK = Helper("__syncthreads")
SYNC_WARP = Helper("__syncwarp")
THREAD_FENCE = Helper("__threadfence")

THREAD_INDEX = helper("DEVICE int thread_index() { return threadIdx.x; }")
THREAD_INDEX_AGAIN = helper("""
    // nvcc cannot lift this, or what depends on it, out of a loop.
    DEVICE int thread_index_again() {
      int thread;
      asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
      return thread;
    }
""")
BLOCK_INDEX = helper("""
    template <int AXIS> DEVICE int block_index() {
      return AXIS == 0 ? blockIdx.x : AXIS == 1 ? blockIdx.y : blockIdx.z;
    }
""")
UNIFORM = helper("""
    // Tells ptxas that a warp's lanes agree on a value, so that what depends on it stays in uniform registers.
    DEVICE int warp_uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }
""")
ELECT = helper("""
    DEVICE bool elect_one() {
      unsigned elected;
      asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
      return elected;
    }
""")
SHARED_ADDRESS = helper("""
    DEVICE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }
""")

COPY_VECTOR = helper("""
    template <class Vector> DEVICE void copy_vector(void* to, const void* from) { *(Vector*)to = *(const Vector*)from; }
""")
# nvcc splits some plain stores of a vector that it has put together from scalars.
STORE_GLOBAL = {
    8: helper("""
        DEVICE void store_global_8_bytes(void* to, const void* from) {
          const uint2 v = *(const uint2*)from;
          asm volatile("st.global.v2.b32 [%0], {%1, %2};" :: "l"(to), "r"(v.x), "r"(v.y) : "memory");
        }
    """),
    16: helper("""
        DEVICE void store_global_16_bytes(void* to, const void* from) {
          const uint4 v = *(const uint4*)from;
          asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                       :: "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
        }
    """),
}
LOAD_VECTOR = helper("""
    template <class Vector> DEVICE void load_vector_or_zero(void* to, const void* from, bool is_inside) {
      Vector value = {};
      if (is_inside) value = *(const Vector*)from;
      *(Vector*)to = value;
    }
""")
CP_ASYNC = helper(
    """
    template <int BYTES> DEVICE void cp_async(void* to, const void* from, bool is_inside) {
      if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     :: "r"(shared_address(to)), "l"(from), "r"(is_inside ? 16 : 0) : "memory");
      else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     :: "r"(shared_address(to)), "l"(from), "n"(BYTES), "r"(is_inside ? BYTES : 0) : "memory");
    }
    """,
    SHARED_ADDRESS,
)
# With no hint to prefetch. A gather's masked rows often share one address, and all SMs might ask for its line.
CP_ASYNC_GATHER = helper(
    """
    DEVICE void cp_async_gather(void* to, const void* from, bool is_inside) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   :: "r"(shared_address(to)), "l"(from), "r"(is_inside ? 16 : 0) : "memory");
    }
    """,
    SHARED_ADDRESS,
)
CP_ASYNC_COMMIT = helper('DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }')
CP_ASYNC_WAIT = helper("""
    template <int PENDING> DEVICE void cp_async_wait() {
      asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
    }
""")

NAMED_BARRIER = helper("""
    DEVICE void named_barrier_sync(int number, int threads) {
      asm volatile("bar.sync %0, %1;" :: "r"(number), "r"(threads) : "memory");
    }
""")
PROXY_FENCE = helper('DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }')
MBARRIER_INIT = helper(
    """
    DEVICE void mbarrier_init(void* barrier, int arrivals) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
    }
    """,
    SHARED_ADDRESS,
)
MBARRIER_INIT_FENCE = helper("""
    DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
""")
MBARRIER_WAIT = helper(
    """
    DEVICE void mbarrier_wait(void* barrier, int parity) {
      asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                   :: "r"(shared_address(barrier)), "r"(parity) : "memory");
    }
    """,
    SHARED_ADDRESS,
)
MBARRIER_EXPECT = helper(
    """
    DEVICE void mbarrier_arrive_expect(void* barrier, int bytes) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                   :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
    }
    """,
    SHARED_ADDRESS,
)
MBARRIER_ARRIVE = helper(
    """
    DEVICE void mbarrier_arrive_if(void* barrier, bool arrives) {
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                   :: "r"(shared_address(barrier)), "r"((unsigned)arrives) : "memory");
    }
    """,
    SHARED_ADDRESS,
)
MBARRIER_ADD_BYTES = helper(
    """
    DEVICE void mbarrier_expect(void* barrier, int bytes) {
      asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;"
                   :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
    }
    """,
    SHARED_ADDRESS,
)
MBARRIER_ARRIVE_AFTER_COPIES = helper(
    """
    DEVICE void mbarrier_arrive_after_copies(void* barrier) {
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(shared_address(barrier)) : "memory");
    }
    """,
    SHARED_ADDRESS,
)

SHRINK_REGISTERS = helper("""
    template <int COUNT> DEVICE void shrink_registers() {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
    }
""")
GROW_REGISTERS = helper("""
    template <int COUNT> DEVICE void grow_registers() {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
    }
""")
BLOCK_FENCE = Helper("__threadfence_block")
DEPENDENT_LAUNCH = helper("""
    // Lets the next kernel set itself up, and waits until the previous one has finished with memory.
    DEVICE void await_previous_kernel() {
      asm volatile("griddepcontrol.launch_dependents;");
      asm volatile("griddepcontrol.wait;" ::: "memory");
    }
""")

TENSOR_MAP = helper("struct alignas(64) TensorMap { unsigned long long opaque[16]; };")
PREFETCH_MAP = helper(
    'DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }',
    TENSOR_MAP,
)
TMA_COMMIT = helper('DEVICE void tma_store_arrive() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }')
TMA_WAIT = helper("""
    template <int PENDING> DEVICE void tma_store_wait() {
      asm volatile("cp.async.bulk.wait_group %0;" :: "n"(PENDING) : "memory");
    }
""")
TMA_WAIT_READ = helper("""
    template <int PENDING> DEVICE void tma_store_wait_read() {
      asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory");
    }
""")

WGMMA_FENCE = helper('DEVICE void warpgroup_arrive() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }')
WGMMA_COMMIT = helper(
    'DEVICE void warpgroup_commit_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }'
)
WGMMA_WAIT = helper("""
    template <int PENDING> DEVICE void warpgroup_wait() {
      asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
    }
""")
PIN = helper("""
    // Emits nothing. It keeps the C++ compiler from moving register accesses across a wgmma's fence or wait.
    template <int WORDS> DEVICE void pin_registers(float* words) {
      #pragma unroll
      for (int i = 0; i < WORDS; ++i) asm volatile("" : "+f"(words[i]) :: "memory");
    }
    template <int WORDS> DEVICE void pin_registers(void* words) {
      #pragma unroll
      for (int i = 0; i < WORDS; ++i) asm volatile("" : "+r"(((unsigned*)words)[i]) :: "memory");
    }
""")


def operand_list(first: int, count: int) -> str:
    """A vector operand of inline PTX."""
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def constraints(constraint: str, array: str, count: int) -> str:
    return ", ".join(f'"{constraint}"({array}[{i}])' for i in range(count))
