// minGRU's scan in float32, with its gates. Each direction passes over memory once.

#include <sys/mman.h>

#include "kernel.h"

BEGIN_INLINED
namespace {

constexpr int64_t kLeastShared = 1 << 15;  // numbers. Fewer do not repay waking a second core.
constexpr int64_t kAligned = 16;           // channels, so that no result depends on the number of threads

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. It is 0 where that would be denormal, and keeps a NaN.
inline float Exp(float x) {
  const float rounder = 12582912.0f + 127;  // adding 1.5 * 2^23 leaves n + 127 in the low bits
  const float shifted = x * 1.44269504f + rounder;
  const float n = shifted - rounder;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first exact
  float sum = 1.0f / 5040;
  sum = sum * r + 1.0f / 720;
  sum = sum * r + 1.0f / 120;
  sum = sum * r + 1.0f / 24;
  sum = sum * r + 1.0f / 6;
  sum = sum * r + 0.5f;
  sum = sum * r + 1;
  sum = sum * r + 1;
  uint32_t bits;
  float power;
  __builtin_memcpy(&bits, &shifted, 4);
  bits <<= 23;
  __builtin_memcpy(&power, &bits, 4);
  return x < -87 ? 0 : sum * power;
}

// sigmoid(x) and sigmoid(-x). Neither is 1 less the other, which would cancel its digits.
struct Sigmoid {
  float value, rest;

  explicit Sigmoid(float x) {
    const float e = Exp(-__builtin_fabsf(x));
    const float larger = 1 / (1 + e), smaller = e * larger;
    value = x >= 0 ? larger : smaller;
    rest = x >= 0 ? smaller : larger;
  }
};

// Page faults on a new result would take longer than the scan. Huge pages make them few.
float* Result(Call call, int i, int64_t numbers) {
  float* data = static_cast<float*>(call.result(i).data);
#ifdef MADV_HUGEPAGE
  const uintptr_t page = 1 << 21;
  const uintptr_t start = CeilDiv(uintptr_t(data), page) * page, stop = uintptr_t(data + numbers) / page * page;
  if (start < stop) madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
  return data;
}

// The arguments that both directions begin with.
struct Scan {
  const float *logits, *candidate;  // [batch, time, width]
  const float* h0;                  // [batch, width]
  const bool* reset;                // [batch, time]
  int64_t batch, time, width;

  explicit Scan(Call call)
      : logits(static_cast<float*>(call.arg(0).data)),
        candidate(static_cast<float*>(call.arg(1).data)),
        h0(static_cast<float*>(call.arg(2).data)),
        reset(static_cast<bool*>(call.arg(3).data)),
        batch(call.arg(0).dims[0]),
        time(call.arg(0).dims[1]),
        width(call.arg(0).dims[2]) {}

  int64_t size() const { return batch * time * width; }

  // Calls through_time(row, first channel, channels). A row is split only to give every thread work.
  template <typename Function>
  void ForEachTile(Call call, Function through_time) const {
    const int64_t threads = size() < kLeastShared ? 1 : call.Threads();
    const int64_t tile = CeilDiv(width, CeilDiv(threads, batch) * kAligned) * kAligned;
    const int64_t tiles = CeilDiv(width, tile);
    call.InParallel(batch * tiles, threads, [&](auto, int64_t task) {
      const int64_t first = task % tiles * tile;
      through_time(task / tiles, first, Min(tile, width - first));
    });
  }
};

void Forward(Call call) {
  const Scan scan(call);
  float* const states = Result(call, 0, scan.size());
  scan.ForEachTile(call, [&](int64_t row, int64_t first, int64_t channels) {
    const float* before = scan.h0 + row * scan.width + first;
    for (int64_t t = row * scan.time; t < (row + 1) * scan.time; ++t) {
      const int64_t at = t * scan.width + first;
      const float *logits = scan.logits + at, *candidate = scan.candidate + at;
      const float goes_on = !scan.reset[t];
      float* h = states + at;
#pragma omp simd
      for (int64_t i = 0; i < channels; ++i) {
        const float x = candidate[i];
        const Sigmoid z(logits[i]), below(x);
        const float positive = x >= 0 ? x + 0.5f : below.value;
        h[i] = goes_on * z.rest * before[i] + z.value * positive;
      }
      before = h;
    }
  });
}

// It also takes h and its gradient, and gives the gradients of the first three arguments.
void Backward(Call call) {
  const Scan scan(call);
  const float* const states = static_cast<float*>(call.arg(4).data);
  const float* const state_grads = static_cast<float*>(call.arg(5).data);
  float* const logit_grads = Result(call, 0, scan.size());
  float* const candidate_grads = Result(call, 1, scan.size());
  float* const h0_grads = static_cast<float*>(call.result(2).data);
  scan.ForEachTile(call, [&](int64_t row, int64_t first, int64_t channels) {
    float* carried = h0_grads + row * scan.width + first;  // the gradient from all later steps
    __builtin_memset(carried, 0, channels * sizeof(float));
    for (int64_t t = (row + 1) * scan.time - 1; t >= row * scan.time; --t) {
      const int64_t at = t * scan.width + first;
      const float *logits = scan.logits + at, *candidate = scan.candidate + at, *h_grad = state_grads + at;
      const float* before = t == row * scan.time ? scan.h0 + row * scan.width + first : states + at - scan.width;
      const float goes_on = !scan.reset[t];
      float *logit_grad = logit_grads + at, *candidate_grad = candidate_grads + at;
#pragma omp simd
      for (int64_t i = 0; i < channels; ++i) {
        const float x = candidate[i];
        const Sigmoid z(logits[i]), below(x);
        const float positive = x >= 0 ? x + 0.5f : below.value;
        const float grad = carried[i] + h_grad[i];
        logit_grad[i] = grad * z.value * z.rest * (positive - goes_on * before[i]);
        candidate_grad[i] = grad * z.value * (x >= 0 ? 1 : below.value * below.rest);
        carried[i] = grad * z.rest * goes_on;
      }
    }
  });
}

}  // namespace
END_INLINED

KERNEL(jaxlm_scan_forward, Forward)
KERNEL(jaxlm_scan_backward, Backward)
