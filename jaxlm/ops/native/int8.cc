// A few float32 rows times an int8 matrix, which is widened in registers and so is read only once.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace {

namespace ffi = xla::ffi;

constexpr int64_t kAtOnce = 8;  // lines of the matrix, each of which is contiguous

// y[j] += the sum over k of x[k] * w[k][j], for j from `from` on.
void AddLines(const float* x, const int8_t* w, int64_t lines, int64_t width, int64_t from, float* y) {
  for (int64_t k = 0; k < lines; ++k) {
    for (int64_t j = from; j < width; ++j) y[j] += x[k] * w[k * width + j];
  }
}

// y[k] += the sum of x[j] * w[k][j], over j from `from` on.
void DotLines(const float* x, const int8_t* w, int64_t lines, int64_t width, int64_t from, float* y) {
  for (int64_t k = 0; k < lines; ++k) {
    float sum = 0;
    for (int64_t j = from; j < width; ++j) sum += x[j] * w[k * width + j];
    y[k] += sum;
  }
}

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2,fma")))

AVX2 inline __m256 Widened(const int8_t* w) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(w))));
}

// These two take kAtOnce lines, and return how many columns they have done.
AVX2 int64_t AddLinesWide(const float* x, const int8_t* w, int64_t width, float* y) {
  __m256 factors[kAtOnce];
  for (int k = 0; k < kAtOnce; ++k) factors[k] = _mm256_set1_ps(x[k]);
  int64_t j = 0;
  for (; j + 8 <= width; j += 8) {
    __builtin_prefetch(w + kAtOnce * (width + j));  // the next lines, in the order that they lie
    __m256 sum = _mm256_loadu_ps(y + j);
    for (int k = 0; k < kAtOnce; ++k) sum = _mm256_fmadd_ps(factors[k], Widened(w + k * width + j), sum);
    _mm256_storeu_ps(y + j, sum);
  }
  return j;
}

AVX2 int64_t DotLinesWide(const float* x, const int8_t* w, int64_t width, float* y) {
  __m256 sums[kAtOnce] = {};
  int64_t j = 0;
  for (; j + 8 <= width; j += 8) {
    __builtin_prefetch(w + kAtOnce * (width + j));
    __m256 part = _mm256_loadu_ps(x + j);
    for (int k = 0; k < kAtOnce; ++k) sums[k] = _mm256_fmadd_ps(part, Widened(w + k * width + j), sums[k]);
  }
  for (int k = 0; k < kAtOnce; ++k) {
    for (int lane = 0; lane < 8; ++lane) y[k] += sums[k][lane];
  }
  return j;
}
#endif

void Lines(bool is_table, const float* x, const int8_t* w, int64_t lines, int64_t width, float* y) {
  int64_t done = 0;
#if defined(__x86_64__)
  static const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && lines == kAtOnce) done = (is_table ? DotLinesWide : AddLinesWide)(x, w, width, y);
#endif
  (is_table ? DotLines : AddLines)(x, w, lines, width, done, y);
}

// The caller takes tasks too, and waits only for those begun, so a busy pool cannot hold it up.
template <typename Task>
void InParallel(ffi::ThreadPool& pool, int64_t tasks, Task task) {
  struct Counts {
    std::atomic<int64_t> taken{0}, done{0};
  };
  auto counts = std::make_shared<Counts>();
  auto work = [=] {
    for (int64_t i; (i = counts->taken++) < tasks; ++counts->done) task(i);
  };
  for (int64_t i = 1; i < std::min<int64_t>(tasks, pool.num_threads()); ++i) pool.Schedule(decltype(work)(work));
  work();
  while (counts->done < tasks) std::this_thread::yield();
}

// x is [rows, in]. A task takes `band` lines of w.
// If w is [in, out], y is [tasks, rows, out], to be summed. If it is a table [out, in], y is [rows, out].
ffi::Error Product(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> x, ffi::BufferR2<ffi::S8> w, int64_t band,
                   ffi::ResultBuffer<ffi::F32> y) {
  const int64_t rows = x.dimensions()[0], lines = w.dimensions()[0], width = w.dimensions()[1];
  const bool is_table = y->dimensions().size() == 2;
  const float* inputs = x.typed_data();
  const int8_t* codes = w.typed_data();
  float* outputs = y->typed_data();
  InParallel(pool, (lines + band - 1) / band, [=](int64_t task) {
    const int64_t start = task * band, stop = std::min(start + band, lines);
    for (int64_t row = 0; row < rows; ++row) {
      float* own = outputs + (is_table ? row * lines + start : (task * rows + row) * width);
      std::fill_n(own, is_table ? stop - start : width, 0.0f);
      for (int64_t line = start; line < stop; line += kAtOnce) {
        const float* from = inputs + (is_table ? row * width : row * lines + line);
        float* to = is_table ? own + line - start : own;
        Lines(is_table, from, codes + line * width, std::min(kAtOnce, stop - line), width, to);
      }
    }
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxlm_int8_product, Product,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::S8>>()
                                  .Attr<int64_t>("band")
                                  .Ret<ffi::Buffer<ffi::F32>>());
