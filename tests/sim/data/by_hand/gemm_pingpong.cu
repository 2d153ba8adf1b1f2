#define REMOTE_ARRIVE ""
#define STORE_HINT ".L2::cache_hint"
#define STORE_POLICY ", 0x12F0000000000000"

#include "prelude.cuh"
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

#include "gemm.cuh"
