// Helpers for the simulator's test kernels.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
struct __align__(64) TensorMap { u64 opaque[16]; };
#define KERNEL extern "C" __global__ void
#define DEV static __device__ __forceinline__
#define MAP const __grid_constant__ TensorMap
#define TID threadIdx.x
#define PTX(text) asm volatile(text ::: "memory")
#define UNROLL _Pragma("unroll")
extern __shared__ __align__(1024) u8 smem[];

DEV u32 shared(u32 offset) { return (u32)__cvta_generic_to_shared(smem) + offset; }
template <class T> DEV T* view(u32 offset = 0) { return (T*)(smem + offset); }
DEV void cluster_sync() { PTX("barrier.cluster.arrive; barrier.cluster.wait;"); }
DEV void proxy_fence() { PTX("fence.proxy.async;"); }
DEV u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

DEV void bar_init(u32 bar, u32 count) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(bar), "r"(count)); }
DEV void bar_arrive(u32 bar) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(bar) : "memory"); }
DEV void bar_expect(u32 bar, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(bar), "r"(bytes) : "memory");
}
DEV bool bar_test(u32 bar, u32 parity) {
  u32 done;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done) : "r"(bar), "r"(parity) : "memory");
  return done;
}
DEV void bar_wait(u32 bar, u32 parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN;}"
               :: "r"(bar), "r"(parity) : "memory");
}

DEV void copy16(u32 to, const void* from, u32 bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(bytes) : "memory");
}
DEV void bulk_load(u32 to, const void* from, u32 bytes, u32 bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(to), "l"(from), "r"(bytes), "r"(bar) : "memory");
}
DEV void bulk_store(void* to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               :: "l"(to), "r"(from), "r"(bytes) : "memory");
}
