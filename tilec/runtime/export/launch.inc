// What every launch function has in common. It needs no CUDA header or library: the driver is found at run time.
#include <dlfcn.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <initializer_list>
#include <list>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#ifdef __CUDACC__
#pragma nv_diag_suppress declared_but_not_referenced
#endif

namespace {

// Wide enough that a size which is too large shows, and does not wrap.
__extension__ typedef __int128 Whole;
typedef std::initializer_list<Whole> Wholes;

struct Value {
  Whole whole;  // an integer or an address
  double real;
};

thread_local char last_error[512];
thread_local bool is_undefined;

// The operators of formulas.
inline bool is_defined(bool condition) { return is_undefined |= !condition, condition; }
inline Whole quot(Whole a, Whole b) { return is_defined(b != 0) ? a / b : 0; }
inline Whole rem(Whole a, Whole b) { return a - quot(a, b) * b; }
inline Whole floor_div(Whole a, Whole b) { return quot(a, b) - (rem(a, b) != 0 && (a < 0) != (b < 0)); }
inline Whole floor_mod(Whole a, Whole b) { return a - floor_div(a, b) * b; }
inline Whole shift_left(Whole a, Whole b) { return is_defined(b >= 0 && b < 64) ? a * (Whole(1) << b) : 0; }
inline Whole shift_right(Whole a, Whole b) { return is_defined(b >= 0) ? a >> (b < 127 ? b : 127) : 0; }
inline Whole least(Whole a, Whole b) { return a < b ? a : b; }
inline Whole greatest(Whole a, Whole b) { return a < b ? b : a; }
inline Whole magnitude(Whole a) { return a < 0 ? -a : a; }

inline Whole truncated(double value, Whole lowest, Whole highest) {
  return value != value ? 0 : least(greatest(Whole(fmin(fmax(value, -1e30), 1e30)), lowest), highest);
}

struct FloatType {
  int bits, mantissa;
  double highest;

  int bias() const { return (1 << (bits - mantissa - 2)) - 1; }
  int exponent(double value) const { return value != 0 && ilogb(value) > 1 - bias() ? ilogb(value) : 1 - bias(); }

  // Rounds to even. The 8-bit types saturate.
  double nearest(double value) const {
    if (value != value) return value;
    const int unit = isinf(value) ? 0 : exponent(value) - mantissa;
    const double rounded = ldexp(nearbyint(ldexp(value, -unit)), unit);
    return fabs(rounded) <= highest ? rounded : copysign(bits == 8 ? highest : HUGE_VAL, value);
  }

  // Of a value that the type holds.
  Whole to_bits(double value) const {
    if (value != value) return (Whole(1) << (bits - 1)) - 1;
    const Whole sign = Whole(copysign(1.0, value) < 0) << (bits - 1);
    if (isinf(value)) return sign | Whole(2 * bias() + 1) << mantissa;
    const int power = exponent(value);
    return sign | ((Whole(power + bias() - 1) << mantissa) + Whole(ldexp(fabs(value), mantissa - power)));
  }
};

// The memory of one argument: the axes along which it has several elements.
struct Footprint {
  struct Axis {
    Whole stride, last;  // in bytes, and the last index
  };
  enum { kMostAxes = 32, kMostTrials = 1 << 16 };

  const char* name;
  Whole address;
  int element_bytes, rank;
  bool is_pointer, is_empty;
  uint64_t ones;  // a bit for each axis that is left out
  Axis axes[kMostAxes];

  Whole reach(int sign) const {
    Whole bytes = 0;
    for (int axis = 0; axis < rank; ++axis) bytes += greatest(sign * axes[axis].stride, 0) * axes[axis].last;
    return bytes;
  }

  // Whether indices exist for which the sum of stride * index lies between low and high. If unsure, it says yes.
  static bool can_reach(std::vector<Axis> terms, Whole low, Whole high) {
    std::map<Whole, Whole> merged;
    for (const Axis& term : terms) {
      if (term.stride) merged[magnitude(term.stride)] += term.last;
      if (term.stride < 0) low -= term.stride * term.last, high -= term.stride * term.last;
    }
    terms.clear();
    for (const auto& term : merged) terms.push_back({term.first, term.second});
    int trials = kMostTrials;
    return search(terms.data(), (int)terms.size(), low, high, trials);
  }

  // Tries each index that can serve for the largest stride, which is the last.
  static bool search(const Axis* terms, int count, Whole low, Whole high, int& trials) {
    if (!count) return low <= 0 && 0 <= high;
    const Axis& top = terms[count - 1];
    Whole below = 0, divisor = top.stride;
    for (int at = 0; at < count - 1; ++at) {
      below += terms[at].stride * terms[at].last;
      for (Whole other = terms[at].stride; other; std::swap(divisor, other)) divisor %= other;
    }
    if (floor_div(high, divisor) * divisor < low) return false;
    const Whole first = greatest(-floor_div(below - low, top.stride), 0);
    for (Whole index = first; index <= least(floor_div(high, top.stride), top.last); ++index) {
      const Whole taken = index * top.stride;
      if (--trials < 0 || search(terms, count - 1, low - taken, high - taken, trials)) return true;
    }
    return false;
  }

  bool shares_elements(const Footprint& other) const {
    if (is_empty || other.is_empty) return false;
    const Whole distance = other.address - address;
    const Whole low = distance - element_bytes + 1, high = distance + other.element_bytes - 1;
    if (low > reach(1) + other.reach(-1) || high < -reach(-1) - other.reach(1)) return false;
    std::vector<Axis> terms(axes, axes + rank);
    for (int axis = 0; axis < other.rank; ++axis) terms.push_back({-other.axes[axis].stride, other.axes[axis].last});
    return can_reach(terms, low, high);
  }

  // Two indices of one element first differ along some axis, by 1 or more. Along the later ones they differ either way.
  bool overlaps_itself() const {
    for (int axis = 0; axis < rank && !is_empty; ++axis) {
      std::vector<Axis> terms{{axes[axis].stride, axes[axis].last - 1}};
      Whole target = -axes[axis].stride;
      for (int later = axis + 1; later < rank; ++later) {
        terms.push_back({axes[later].stride, 2 * axes[later].last});
        target += axes[later].stride * axes[later].last;
      }
      if (can_reach(terms, target, target)) return true;
    }
    return false;
  }

  bool is_one_tensor_with(const Footprint& other) const {
    if (address != other.address) return false;
    if (is_pointer || other.is_pointer) return true;
    bool is_alike = element_bytes == other.element_bytes && rank == other.rank && ones == other.ones;
    for (int axis = 0; is_alike && axis < rank; ++axis)
      is_alike = axes[axis].stride == other.axes[axis].stride && axes[axis].last == other.axes[axis].last;
    return is_alike;
  }
};

// The driver's interface as of CUDA 12.0, which later drivers keep.
typedef void* Handle;
enum { kDriverVersion = 12000 };
enum { kMultiprocessors = 16, kMajor = 75, kMinor = 76, kSharedBytes = 97 };  // attributes of a device
enum { kCooperative = 2, kCluster = 4, kDependentLaunch = 6 };                // and of a launch
enum { kDynamicSharedLimit = 8, kRelaxedCapture = 2, kPerThreadStream = 2 };
enum { kLargeTensorBit = 85, kLargeTensorBytes = 128 << 10, kLastBlackwell = 12 };  // in a tensor map

struct alignas(8) LaunchAttribute {
  int id, padding;
  unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// A function of the driver, or null without one. Each returns 0 or a CUresult.
inline void* find_in_driver(const char* name) {
  typedef int (*Find)(const char*, void**, int, uint64_t, int*);
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  static const Find find = library ? (Find)dlsym(library, "cuGetProcAddress_v2") : nullptr;
  void* found = nullptr;
  return find && find(name, &found, kDriverVersion, 0, nullptr) == 0 ? found : nullptr;
}

template <typename... Arguments>
int call_driver(void* function, Arguments... arguments) {
  return function ? ((int (*)(Arguments...))function)(arguments...) : -1;
}

// The arguments must have exactly the widths of the function's parameters.
#define TILEC_DRIVER(name, ...) \
  call_driver([] { static void* const found = find_in_driver(#name); return found; }(), __VA_ARGS__)
#define TILEC_TRY(name, ...) (ok() && succeeded(#name, TILEC_DRIVER(name, __VA_ARGS__)))

struct Kernel {
  const char* cubin;
  const char* entry;
  unsigned threads, shared_bytes, cluster[3];
  bool cooperative, dependent_launch;

  unsigned cluster_size() const { return cluster[0] * cluster[1] * cluster[2]; }
};

// A kernel in one context. It is never unloaded, since a graph may hold it. Its module's counters are its own.
struct Function {
  Handle handle = nullptr;
  int resident_blocks = 0, used_slots = 0;
  std::map<Handle, int> slots;
};

// Lends memory, aligned to 256 bytes, for work that is put on the stream before the call ends.
struct Allocator {
  virtual uint64_t allocate(size_t bytes) = 0;

 protected:
  ~Allocator() {}
};

// One call. The first failure sticks and makes all later steps do nothing, so that only `finish` launches.
class Call {
 public:
  Call(const char* name, Handle stream, Allocator* allocator) : name_(name), stream_(stream), allocator_(allocator) {
    is_undefined = false;
    last_error[0] = 0;
  }

  __attribute__((format(printf, 3, 4))) bool fail(int status, const char* format, ...) {
    if (status_) return false;
    status_ = status;
    const int used = snprintf(last_error, 128, "%.100s: ", name_);
    va_list values;
    va_start(values, format);
    vsnprintf(last_error + used, sizeof last_error - used, format, values);
    va_end(values);
    return false;
  }

  bool ok() {
    if (is_undefined) fail(TILEC_BAD_ARGUMENT, "with these arguments a size divides by zero, or shifts too far");
    return !status_;
  }

  void require(bool condition, const char* message) {
    if (ok() && !condition) fail(TILEC_BAD_ARGUMENT, "%s", message);
  }

  void require_range(const char* name, Whole value, Whole lowest, Whole highest, Whole multiple) {
    if (value < lowest || value > highest || value % multiple)
      fail(TILEC_BAD_ARGUMENT, "`%s` is %lld, outside %lld to %llu, in steps of %lld", name, (long long)value,
           (long long)lowest, (unsigned long long)highest, (long long)multiple);
  }

  // The bytes from a tensor's first element to the end of its last. No strides mean row-major.
  Whole span(const char* name, int element_bytes, Wholes shape, Wholes strides) {
    const Whole most = Whole(1) << 62;
    Whole elements = 1;
    bool is_empty = false, is_negative = false;
    const Whole* stride = strides.begin();
    for (const Whole extent : shape) {
      is_empty |= extent == 0;
      is_negative |= extent < 0;
      const Whole n = least(greatest(extent, 1), most);
      elements = least(strides.size() ? elements + (n - 1) * least(magnitude(*stride++), most) : elements * n, most);
    }
    if (is_negative) fail(TILEC_BAD_ARGUMENT, "with these arguments `%s` would have a negative extent", name);
    if (!is_empty && elements * element_bytes >= most) fail(TILEC_BAD_ARGUMENT, "`%s` would be too large", name);
    return is_empty || !ok() ? 0 : elements * element_bytes;
  }

  // No tensor map can describe an empty tensor, so one counts as misaligned.
  Whole alignment(const char* name, Whole address, int element_bytes, Whole bytes) {
    if (bytes && !address) fail(TILEC_BAD_ARGUMENT, "`%s` is null", name);
    if (address % element_bytes)
      fail(TILEC_BAD_ARGUMENT, "`%s` lies at %#llx, which is not aligned for its elements", name,
           (unsigned long long)address);
    return bytes ? address & -address : element_bytes;
  }

  // A pointer has the shape of the tensor that the program makes of it, or else counts as one byte.
  Footprint footprint(const char* name, Whole address, bool is_pointer, int element_bytes, Wholes shape,
                      Wholes strides) {
    Footprint made;
    made.name = name;
    made.address = address;
    made.is_pointer = is_pointer;
    made.element_bytes = element_bytes;
    made.rank = 0;
    made.ones = 0;
    made.is_empty = !ok() || !address;
    for (const Whole extent : shape) made.is_empty |= extent <= 0;
    Whole dense = element_bytes;
    for (size_t axis = shape.size(); !made.is_empty && axis--; dense *= shape.begin()[axis]) {
      const Whole stride = strides.size() ? strides.begin()[axis] * element_bytes : dense;
      if (shape.begin()[axis] == 1)
        made.ones |= uint64_t(1) << axis % 64;
      else if (made.rank < Footprint::kMostAxes)
        made.axes[made.rank++] = {stride, shape.begin()[axis] - 1};
      else
        made.is_empty = !fail(TILEC_BAD_ARGUMENT, "`%s` has too many axes", name);
    }
    return made;
  }

  void require_distinct_elements(const Footprint& tensor) {
    if (tensor.overlaps_itself())
      fail(TILEC_BAD_ARGUMENT, "`%s` is written, but with these strides several of its elements share memory",
           tensor.name);
  }

  void require_apart(const Footprint& a, const Footprint& b) {
    if (a.shares_elements(b))
      fail(TILEC_BAD_ARGUMENT, "`%s` and `%s` share memory, and no variant is built for that; pass a copy of one",
           a.name, b.name);
  }

  // For two that some variant takes as one tensor. Any other overlap is refused.
  bool is_in_place(const Footprint& a, const Footprint& b) {
    if (!a.is_empty && !b.is_empty && a.is_one_tensor_with(b)) return true;
    require_apart(a, b);
    return false;
  }

  // The thread's own context if it has one, or else the stream's.
  void enter_context() {
    Handle context = nullptr;
    if (!ok()) return;
    const int status = TILEC_DRIVER(cuCtxGetCurrent, &context);
    if (status < 0) fail(TILEC_DRIVER_FAILED, "NVIDIA's driver (libcuda.so.1) was not found");
    if (!context && (status || TILEC_DRIVER(cuStreamGetCtx, stream_, &context)))
      fail(TILEC_DRIVER_FAILED, "this thread has no CUDA context; call cudaSetDevice first");
    has_entered_ = TILEC_TRY(cuCtxPushCurrent, context);
    (void)TILEC_TRY(cuCtxGetId, context, &context_id_);
  }

  uint64_t allocate(Whole bytes) {
    uint64_t address = 0;
    const size_t size = (size_t)greatest(bytes, 1);
    if (!ok()) return 0;
    if (!allocator_) {
      if (TILEC_TRY(cuMemAllocAsync, &address, size, stream_)) owned_.push_back(address);
    } else if (!(address = allocator_->allocate(size))) {
      fail(TILEC_NO_ROOM, "%zu bytes of scratch memory could not be allocated", size);
    }
    return address;
  }

  // The methods from here to `finish` describe a launch of the kernel that was chosen last.
  void choose(const Kernel& kernel) {
    static auto& functions = *new std::map<std::pair<uint64_t, const Kernel*>, Function>;  // outlives other statics
    if (!ok()) return;
    std::lock_guard<std::mutex> lock(mutex());
    kernel_ = &kernel;
    function_ = &functions[{context_id_, &kernel}];
    if (function_->handle) return;
    int mode = kRelaxedCapture;  // loading allocates, which a graph capture in progress would take as a breach
    if (!TILEC_TRY(cuThreadExchangeStreamCaptureMode, &mode)) return;
    load();
    TILEC_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
  }

  Whole resident_blocks() { return ok() ? function_->resident_blocks : 1; }
  Whole launched_blocks() { return ok() ? blocks_ : 1; }

  // Whether there is anything to launch.
  bool grid(Whole x, Whole y, Whole z) {
    if (!ok() || least(x, least(y, z)) <= 0) return false;
    const Whole extents[] = {x, y, z};
    for (int axis = 0; axis < 3; ++axis) {
      if (extents[axis] > kMaxGrid[axis] || extents[axis] % kernel_->cluster[axis])
        return fail(TILEC_BAD_ARGUMENT, "the grid would have %lld blocks along %c, but needs a multiple of %u up to %u",
                    (long long)extents[axis], "xyz"[axis], kernel_->cluster[axis], kMaxGrid[axis]);
    }
    blocks_ = x * y * z;
    if (kernel_->cooperative && blocks_ > function_->resident_blocks)
      return fail(TILEC_NO_ROOM, "the grid's %lld blocks wait for each other, but the GPU holds only %d at once",
                  (long long)blocks_, function_->resident_blocks);
    steps_.push_back({kernel_, function_->handle, {(unsigned)x, (unsigned)y, (unsigned)z}, {}});
    return true;
  }

  // Launches on one stream follow each other and can share a counter. A graph may be replayed on any stream.
  Whole counter_slot() {
    int is_capturing = 0;
    if ((uintptr_t)stream_ >= kPerThreadStream) (void)TILEC_TRY(cuStreamIsCapturing, stream_, &is_capturing);
    if (!ok() || (!is_capturing && (uintptr_t)stream_ == kPerThreadStream)) return -1;
    std::lock_guard<std::mutex> lock(mutex());
    if (!is_capturing && function_->slots.count(stream_)) return function_->slots[stream_];
    const int slot = function_->used_slots < kTileCounters ? function_->used_slots++ : -1;
    return is_capturing ? slot : function_->slots[stream_] = slot;
  }

  // The driver reads as many of the low bytes as the parameter has.
  void pass(Whole bits) { memcpy(next_argument(), &bits, sizeof(uint64_t)); }

  // `im2col` is empty, or holds the lower corner, the upper corner and the strides, each along W and H.
  void pass_map(uint64_t address, int type, int element_bytes, Wholes dims, Wholes strides, Wholes box, int swizzle,
                int l2_promotion, Wholes im2col = {}) {
    Whole bytes = element_bytes;
    uint64_t extents[5] = {}, pitches[5] = {};
    uint32_t sides[5] = {}, steps[5] = {1, 1, 1, 1, 1};
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      extents[axis] = (uint64_t)dims.begin()[axis];
      sides[axis] = (uint32_t)box.begin()[axis];
      if (axis < strides.size()) pitches[axis] = (uint64_t)strides.begin()[axis];
      bytes += (dims.begin()[axis] - 1) * (axis ? strides.begin()[axis - 1] : element_bytes);
    }
    unsigned char* const map = (unsigned char*)next_argument();
    if (im2col.size()) {
      int corners[4];
      for (int at = 0; at < 4; ++at) corners[at] = (int)im2col.begin()[at];
      for (int axis = 1; axis < 3; ++axis) steps[axis] = (uint32_t)im2col.begin()[3 + axis];
      (void)TILEC_TRY(cuTensorMapEncodeIm2col, map, type, (uint32_t)dims.size(), address, &extents[0], &pitches[0],
                      &corners[0], &corners[2], sides[0], sides[1], &steps[0], 0, swizzle, l2_promotion, 0);
    } else {
      (void)TILEC_TRY(cuTensorMapEncodeTiled, map, type, (uint32_t)dims.size(), address, &extents[0], &pitches[0],
                      &sides[0], &steps[0], 0, swizzle, l2_promotion, 0);
    }
    // Drivers may mark a small tensor that is not dense as large, and Blackwell's TMA then faults now and then.
    if (bytes < kLargeTensorBytes && kOldestCard / 10 <= kLastBlackwell)
      map[kLargeTensorBit / 8] &= ~(1 << kLargeTensorBit % 8);
  }

  int finish() {
    for (Step& step : steps_) {
      LaunchAttribute attributes[2];
      const LaunchConfig config = configure(*step.kernel, step.grid, attributes, true);
      step.arguments.push_back(nullptr);
      (void)TILEC_TRY(cuLaunchKernelEx, &config, step.function, step.arguments.data(), (void**)nullptr);
    }
    for (const uint64_t address : owned_) succeeded("cuMemFreeAsync", TILEC_DRIVER(cuMemFreeAsync, address, stream_));
    Handle left;
    if (has_entered_) TILEC_DRIVER(cuCtxPopCurrent, &left);
    return ok() ? TILEC_OK : status_;
  }

 private:
  struct Step {
    const Kernel* kernel;
    Handle function;
    unsigned grid[3];
    std::vector<void*> arguments;
  };

  struct Room {
    char bytes[256];  // holds a tensor map at its alignment, which `new` gives only from C++17 on
  };

  static std::mutex& mutex() {
    static std::mutex one;
    return one;
  }

  bool succeeded(const char* action, int status) {
    const char* name = nullptr;
    if (status) TILEC_DRIVER(cuGetErrorName, status, &name);
    return !status || fail(TILEC_DRIVER_FAILED, "%s failed with %s (%d)", action, name ? name : "an error", status);
  }

  void* next_argument() {
    rooms_.emplace_back();
    steps_.back().arguments.push_back((void*)(((uintptr_t)rooms_.back().bytes + 127) / 128 * 128));
    return steps_.back().arguments.back();
  }

  LaunchConfig configure(const Kernel& kernel, const unsigned* grid, LaunchAttribute* attributes, bool to_launch) {
    unsigned count = 0;
    if (kernel.cluster_size() > 1)
      attributes[count++] = {kCluster, 0, {kernel.cluster[0], kernel.cluster[1], kernel.cluster[2]}};
    if (to_launch && (kernel.cooperative || kernel.dependent_launch))  // beside its predecessor it might not fit
      attributes[count++] = {kernel.cooperative ? kCooperative : kDependentLaunch, 0, {1}};
    return {{grid[0], grid[1], grid[2]}, {kernel.threads, 1, 1}, kernel.shared_bytes, to_launch ? stream_ : nullptr,
            attributes, count};
  }

  int attribute(int which) {
    int device = 0, value = 0;
    (void)(TILEC_TRY(cuCtxGetDevice, &device) && TILEC_TRY(cuDeviceGetAttribute, &value, which, device));
    return value;
  }

  void load() {
    const Kernel& kernel = *kernel_;
    const int capability = 10 * attribute(kMajor) + attribute(kMinor), shared_bytes = attribute(kSharedBytes);
    if (capability < kOldestCard || capability > kNewestCard)
      fail(TILEC_WRONG_GPU, "it was built for %s, and this GPU is sm_%d", kTarget, capability);
    if ((int)kernel.shared_bytes > shared_bytes)
      fail(TILEC_WRONG_GPU, "it needs %u bytes of shared memory; a block on this GPU may have %d", kernel.shared_bytes,
           shared_bytes);
    Handle module = nullptr, handle = nullptr;
    (void)TILEC_TRY(cuModuleLoadData, &module, kernel.cubin);
    (void)TILEC_TRY(cuModuleGetFunction, &handle, module, kernel.entry);
    (void)TILEC_TRY(cuFuncSetAttribute, handle, (int)kDynamicSharedLimit, kernel.shared_bytes);
    int count = 0;
    if (kernel.cluster_size() > 1) {
      LaunchAttribute attributes[2];
      const LaunchConfig config = configure(kernel, kernel.cluster, attributes, false);
      (void)TILEC_TRY(cuOccupancyMaxActiveClusters, &count, handle, &config);
      count *= kernel.cluster_size();
    } else {
      (void)TILEC_TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor, &count, handle, kernel.threads,
                      (size_t)kernel.shared_bytes);
      count *= attribute(kMultiprocessors);
    }
    if (!count) fail(TILEC_NO_ROOM, "this GPU has no room for one block or cluster of %s", kernel.entry);
    if (!ok()) return;
    function_->handle = handle;
    function_->resident_blocks = count;
  }

  const char* const name_;
  const Handle stream_;
  Allocator* const allocator_;
  int status_ = TILEC_OK;
  bool has_entered_ = false;
  uint64_t context_id_ = 0;
  const Kernel* kernel_ = nullptr;
  Function* function_ = nullptr;
  Whole blocks_ = 0;
  std::vector<Step> steps_;
  std::vector<uint64_t> owned_;
  std::list<Room> rooms_;
};

}  // namespace
