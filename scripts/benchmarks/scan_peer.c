/* minGRU's scan, forward and backward, as a plain threaded loop that the compiler vectorises over the channels. */
#include <math.h>

enum { TILE = 256 }; /* channels that a thread carries through time */

static inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

/* All arrays are [batch, time, width]. */
void both_ways(long batch, long time, long width, const float *restrict logits, const float *restrict candidate,
               const float *restrict h_grad, float *restrict h, float *restrict logits_grad,
               float *restrict candidate_grad) {
#pragma omp parallel for collapse(2)
  for (long row = 0; row < batch; row++) {
    for (long first = 0; first < width; first += TILE) {
      long channels = width - first < TILE ? width - first : TILE;
      float state[TILE] = {0}, grad[TILE] = {0}, zeros[TILE] = {0};
      for (long t = 0; t < time; t++) {
        long at = (row * time + t) * width + first;
#pragma omp simd
        for (long i = 0; i < channels; i++) {
          float z = sigmoid(logits[at + i]), x = candidate[at + i], s = sigmoid(x);
          h[at + i] = state[i] += z * ((x >= 0 ? x + 0.5f : s) - state[i]);
        }
      }
      for (long t = time - 1; t >= 0; t--) {
        long at = (row * time + t) * width + first;
        const float *before = t ? h + at - width : zeros;
#pragma omp simd
        for (long i = 0; i < channels; i++) {
          float z = sigmoid(logits[at + i]), x = candidate[at + i], s = sigmoid(x);
          float d = grad[i] + h_grad[at + i];
          logits_grad[at + i] = d * z * (1 - z) * ((x >= 0 ? x + 0.5f : s) - before[i]);
          candidate_grad[at + i] = d * z * (x >= 0 ? 1 : s * (1 - s));
          grad[i] = d * (1 - z);
        }
      }
    }
  }
}
