// A few float32 rows times a float32 or int8 matrix, which is read once, in the order that it lies.
// A "line" is a contiguous row of that matrix.

#include "kernel.h"

BEGIN_INLINED
namespace {

constexpr int kLines = 8;  // read at once. A task's first line is a multiple of it.

template <typename T, int N>
struct Vector {
  typedef T Type __attribute__((vector_size(N * sizeof(T)), aligned(sizeof(T))));
};
template <int N>
using Floats = typename Vector<float, N>::Type;

template <int N>
inline void Load(const float* from, Floats<N>& to) {
  to = *reinterpret_cast<const typename Vector<float, N>::Type*>(from);
}

template <int N>
inline void Load(const int8_t* from, Floats<N>& to) {
  typename Vector<int32_t, N>::Type widened = {};
  for (int i = 0; i < N; ++i) widened[i] = from[i];
  to = __builtin_convertvector(widened, Floats<N>);
}

template <int N>
inline void Store(const Floats<N>& from, float* to) {
  *reinterpret_cast<typename Vector<float, N>::Type*>(to) = from;
}

template <typename Weight>
struct Product {
  const float* x;   // [rows, lines], or [rows, width] for a table
  const Weight* w;  // [lines, width]
  int64_t rows, lines, width;

  // y[row][j] += the sum over K lines of x[row][k] * w[k][j], for V vectors of N columns.
  template <int N, int V, int K>
  void AddColumns(int64_t line, int64_t j, float* y) const {
    Floats<N> weights[K][V], sums[V];
    for (int k = 0; k < K; ++k) {
      for (int v = 0; v < V; ++v) Load<N>(w + (line + k) * width + j + v * N, weights[k][v]);
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int v = 0; v < V; ++v) Load<N>(y + row * width + j + v * N, sums[v]);
      for (int k = 0; k < K; ++k) {
        for (int v = 0; v < V; ++v) sums[v] += x[row * lines + line + k] * weights[k][v];
      }
      for (int v = 0; v < V; ++v) Store<N>(sums[v], y + row * width + j + v * N);
    }
  }

  template <int N, int K>
  void AddLines(int64_t line, float* y) const {
    constexpr int V = N == 16 ? 3 : 2;
    int64_t j = 0;
    for (; j + V * N <= width; j += V * N) {
      Prefetch(w + (line + K) * width + K * j, V * N * K);
      AddColumns<N, V, K>(line, j, y);
    }
    for (; j + N <= width; j += N) AddColumns<N, 1, K>(line, j, y);
    for (; j < width; ++j) AddColumns<1, 1, K>(line, j, y);
  }

  // y[row][k] = the sum over j of x[row][j] * w[k][j], for R rows and K lines.
  template <int N, int R, int K>
  void DotLines(int64_t row, int64_t line, float* y) const {
    Floats<N> sums[R][K] = {};
    // Each pass over these lines fetches its share of later ones, so that memory is never idle.
    const Weight* ahead = w + (line + 2 * K) * width + row * K * width / rows;
    const int64_t share = N * K * R / rows;
    int64_t j = 0;
    for (; j + N <= width; j += N) {
      Prefetch(ahead + j / N * share, share);
      Floats<N> input[R], weight;
      for (int r = 0; r < R; ++r) Load<N>(x + (row + r) * width + j, input[r]);
#pragma GCC unroll 4  // or the sums are kept in memory
      for (int k = 0; k < K; ++k) {
        Load<N>(w + (line + k) * width + j, weight);
#pragma GCC unroll 4
        for (int r = 0; r < R; ++r) sums[r][k] += input[r] * weight;
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < R * K; ++i) y[(row + i / K) * lines + line + i % K] = Total<N>(sums[i / K][i % K]);
    for (; j < width; ++j) {
      for (int i = 0; i < R * K; ++i) {
        y[(row + i / K) * lines + line + i % K] += x[(row + i / K) * width + j] * w[(line + i % K) * width + j];
      }
    }
  }

  template <int N, int K>
  void DotAllRows(int64_t line, float* y) const {
    constexpr int R = N == 16 ? 4 : 2;  // as many sums as the registers hold
    int64_t row = 0;
    for (; row + R <= rows; row += R) DotLines<N, R, K>(row, line, y);
    for (; row < rows; ++row) DotLines<N, 1, K>(row, line, y);
  }

  template <int N>
  void Band(Lanes<N>, bool is_table, int64_t line, int64_t stop, float* y) const {
    if (is_table) {
      for (; line + kLines / 2 <= stop; line += kLines / 2) DotAllRows<N, kLines / 2>(line, y);
      for (; line < stop; ++line) DotAllRows<N, 1>(line, y);
      return;
    }
    __builtin_memset(y, 0, rows * width * sizeof(float));
    constexpr int K = N == 16 ? kLines : kLines / 2;  // as many weights as the registers hold
    for (; line + K <= stop; line += K) AddLines<N, K>(line, y);
    for (; line < stop; ++line) AddLines<N, 1>(line, y);
  }

  template <int N>
  static float Total(const Floats<N>& lanes) {
    if constexpr (N == 1) {
      return lanes[0];
    } else {
      Floats<N / 2> halves[2];
      __builtin_memcpy(halves, &lanes, sizeof(lanes));
      return Total<N / 2>(halves[0] + halves[1]);
    }
  }

  static void Prefetch(const Weight* from, int64_t count) {
    for (int64_t i = 0; i < count; i += 64 / sizeof(Weight)) __builtin_prefetch(from + i, 0, 2);
  }
};

// For a matrix [in, out], the result is [bands, rows, out], to be summed. For a table [out, in], it is [rows, out].
template <typename Weight>
void Multiply(Call call) {
  const XLA_FFI_Buffer &x = call.arg(0), &w = call.arg(1), &y = call.result(0);
  const Product<Weight> product = {static_cast<float*>(x.data), static_cast<Weight*>(w.data), x.dims[0], w.dims[0], w.dims[1]};
  const bool is_table = y.rank == 2;
  const int64_t bands = is_table ? CeilDiv(product.lines, 512) : y.dims[0];
  const int64_t band = CeilDiv(product.lines, bands * kLines) * kLines;
  call.InParallel(bands, call.Threads(), [&](auto lanes, int64_t task) {
    float* own = static_cast<float*>(y.data) + (is_table ? 0 : task * product.rows * product.width);
    product.Band(lanes, is_table, task * band, Min((task + 1) * band, product.lines), own);
  });
}

}  // namespace
END_INLINED

KERNEL(jaxlm_product_float32, Multiply<float>)
KERNEL(jaxlm_product_int8, Multiply<int8_t>)
