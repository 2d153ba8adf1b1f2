// Calls two exported kernels with the addresses and numbers on its command line, and prints how that ended.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gemm_launch.h"
#include "mixed_launch.h"

int main(int, char** words) {
  const auto number = [&](int at) { return strtoll(words[at], nullptr, 0); };
  const auto address = [&](int at) { return (void*)number(at); };
  const auto stream = (CUstream_st*)address(2);
  const bool is_gemm = !strcmp(words[1], "gemm");
  const int status = is_gemm ? gemm_launch(address(3), address(4), address(5), number(6), stream)
                             : mixed_launch(address(3), nullptr, atof(words[4]), number(5), address(6), address(7),
                                            number(8), stream);
  if (status != TILEC_OK) puts(is_gemm ? gemm_launch_error() : mixed_launch_error());
  return status;
}
