// Runs the shipped CUDA source on the host, one thread after another, with every index checked.
#include <bit>
#include <cmath>

struct Dimension { long long x; };
static thread_local Dimension threadIdx;
static const Dimension blockIdx{0}, blockDim{1};

#define __device__
#define __global__
#define __forceinline__ inline
#define __clzll std::countl_zero
#define __float_as_int std::bit_cast<int>
#define __int_as_float std::bit_cast<float>
#define __longlong_as_double std::bit_cast<double>
#define CHECK_INDEX(index, size) if ((index) < 0 || (index) >= (size)) throw 0

#include "kernels.cu"

// Returns the thread that strayed, or -1.
extern "C" int64 launch(void (*kernel)(Words), const Words* words, const int64* order, int64 count) {
  try {
    for (int64 turn = 0; turn < count; ++turn) {
      threadIdx.x = order[turn];
      kernel(*words);
    }
  } catch (int) {
    return threadIdx.x;
  }
  return -1;
}
