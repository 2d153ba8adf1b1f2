// Stands in for cuda_runtime.h. See headers.py.
#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__

// Defining a header's guard keeps it out. These are large, and generated code uses nothing from them.
#define __CUDA_RUNTIME_API_H__
#define __DRIVER_TYPES_H__
#define __TEXTURE_TYPES_H__
#define __SURFACE_TYPES_H__
#define __TEXTURE_INDIRECT_FUNCTIONS_H__
#define __SURFACE_INDIRECT_FUNCTIONS_H__
#define __SM_32_INTRINSICS_H__
#define __SM_20_ATOMIC_FUNCTIONS_H__
#define __SM_32_ATOMIC_FUNCTIONS_H__
#define __SM_60_ATOMIC_FUNCTIONS_H__
#define __SM_80_RT_H__
#define __SM_90_RT_H__
#define __SM_100_RT_H__
#define __NV_LEGACY_LAUNCH

#include <stddef.h>
#include "crt/host_defines.h"

#define BUILTIN extern "C" __host__ __device__ __device_builtin__
// C++ gives these names more overloads. A call that would need one must not compile by converting its arguments.
#define NO_OTHER(name) template <class... Arguments> void name(Arguments...) = delete;

BUILTIN __cudart_builtin__ void* memcpy(void*, const void*, size_t) noexcept;
BUILTIN __cudart_builtin__ int printf(const char*, ...);
extern "C" __host__ __device__ __cudart_builtin__ __attribute__((noreturn))
void __assert_fail(const char*, const char*, unsigned, const char*) noexcept;

#define UNARY(name) \
  BUILTIN float name##f(float) noexcept; BUILTIN double name(double) noexcept; NO_OTHER(name)
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(nearbyint) UNARY(round) UNARY(sqrt) UNARY(rsqrt) UNARY(erf)
UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asin) UNARY(acos) UNARY(atan)

#define BINARY(name) \
  BUILTIN float name##f(float, float) noexcept; BUILTIN double name(double, double) noexcept; NO_OTHER(name)
BINARY(fmin) BINARY(fmax) BINARY(fmod) BINARY(pow) BINARY(atan2) BINARY(copysign)

BUILTIN float fmaf(float, float, float) noexcept;
BUILTIN double fma(double, double, double) noexcept;
NO_OTHER(fma)

BUILTIN __cudart_builtin__ int abs(int) noexcept;
BUILTIN __cudart_builtin__ long long llabs(long long) noexcept;
NO_OTHER(abs)

#define OVERLOAD(name, type, builtin) \
  BUILTIN type builtin(type, type); \
  inline __host__ __device__ type name(const type a, const type b) { return builtin(a, b); }
#define EXTREME(name) \
  BUILTIN int name(int, int); \
  OVERLOAD(name, unsigned, u##name) OVERLOAD(name, long long, ll##name) OVERLOAD(name, unsigned long long, ull##name)
EXTREME(min) EXTREME(max)

#define PREDICATE(name) \
  __host__ __device__ __cudart_builtin__ constexpr bool name(float x) { return __builtin_##name(x); } \
  __host__ __device__ __cudart_builtin__ constexpr bool name(double x) { return __builtin_##name(x); } \
  NO_OTHER(name)
namespace std { PREDICATE(isnan) PREDICATE(isinf) PREDICATE(isfinite) }
using std::isfinite;
using std::isinf;
using std::isnan;

#include "crt/device_functions.h"
#include "device_launch_parameters.h"

NO_OTHER(min) NO_OTHER(max)  // only now, since those headers call them on shorts

#undef BUILTIN
#undef NO_OTHER
#undef UNARY
#undef BINARY
#undef OVERLOAD
#undef EXTREME
#undef PREDICATE
