// Runs two exported kernels through the CUDA runtime, directly and from a graph, and checks every element.
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

#include <vector>

#include "gemm_launch.h"
#include "mixed_launch.h"

#define REQUIRE(condition, ...) \
  if (!(condition)) printf("line %d: ", __LINE__), printf(__VA_ARGS__), exit(1)
#define CUDA(call) REQUIRE((call) == cudaSuccess, "%s", cudaGetErrorString(cudaGetLastError()))

template <typename Element>
Element* upload(const std::vector<Element>& values, int skew = 0) {
  Element* memory;
  CUDA(cudaMalloc((void**)&memory, (values.size() + skew) * sizeof(Element)));
  CUDA(cudaMemcpy(memory + skew, values.data(), values.size() * sizeof(Element), cudaMemcpyHostToDevice));
  CUDA(cudaDeviceSynchronize());
  return memory + skew;
}

void expect(const char* what, const float* memory, const std::vector<float>& wanted) {
  std::vector<float> got(wanted.size());
  CUDA(cudaDeviceSynchronize());
  CUDA(cudaMemcpy(got.data(), memory, got.size() * sizeof(float), cudaMemcpyDeviceToHost));
  for (size_t at = 0; at < got.size(); ++at)
    REQUIRE(got[at] == wanted[at], "%s[%zu] is %g, not %g", what, at, got[at], wanted[at]);
}

int main() {
  const int rows = 20000, n = 75;
  const unsigned short halves[] = {0xbc00, 0, 0x3c00, 0x4000};  // -1 to 2
  std::vector<int> digits((rows + 64) * 128);
  std::vector<unsigned short> a, b;
  for (size_t at = 0; at < digits.size(); ++at) (at < rows * 128 ? a : b).push_back(halves[digits[at] = rand() % 4]);
  std::vector<float> c(rows * 64), x(2 * n), out(2 * n), thrice(2 * n);
  for (int at = 0; at < rows * 64; ++at)
    for (int k = 0; k < 128; ++k) c[at] += (digits[at / 64 * 128 + k] - 1) * (digits[(rows + at % 64) * 128 + k] - 1);
  for (int at = 0; at < 2 * n; ++at) x[at] = at, out[at] = 1.5f * (2 * n - 1 - at) - 7, thrice[at] = 3 * at;

  cudaStream_t stream;
  CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  for (int skew = 0; skew < 2; ++skew)
    for (int is_captured = 1; is_captured >= 0; --is_captured) {  // so that a first call is captured
      const auto A = upload(a, skew), B = upload(b);
      const auto C = upload(std::vector<float>(c.size(), -999)), X = upload(x, skew), Total = upload(x), Out = upload(x);
      if (is_captured) CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
      for (int turn = is_captured; turn < 2; ++turn) {
        REQUIRE(gemm_launch(A, B, C, rows, stream) == TILEC_OK, "%s", gemm_launch_error());
        REQUIRE(mixed_launch(X, nullptr, 1.5f, -7, Total, Out, n, stream) == TILEC_OK, "%s", mixed_launch_error());
      }
      if (is_captured) {
        cudaGraph_t graph;
        cudaGraphExec_t instance;
        CUDA(cudaStreamEndCapture(stream, &graph));
        CUDA(cudaGraphInstantiate(&instance, graph, 0));
        for (int turn = 0; turn < 2; ++turn) CUDA(cudaGraphLaunch(instance, stream));
      }
      printf("skew %d, captured %d\n", skew, is_captured);
      expect("C", C, c), expect("Out", Out, out), expect("Total", Total, thrice);
    }
  puts("all right");
}
