// Small float32 matrix products on one x86 core, for the code that Inductor writes.
//
// At a small network's sizes a call into BLAS costs as much as the product, thin matrices run at a
// tenth of the peak, and MKL leaves half of an AMD core's vector width unused. The macros at the
// end redirect the generated calls. Whatever does not suit goes on to torch.

#if defined(__GNUC__) && (defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2))
#include <torch/csrc/inductor/cpp_prefix.h>

namespace rlkit {
namespace {

using Vec = at::vec::Vectorized<float>;
constexpr int LANES = Vec::size();
constexpr int WIDEST = LANES / 4;  // A tile of 6 rows by so many vectors fills the registers.
constexpr int64_t PANEL = WIDEST * LANES;
// Past these, blocking for the cache pays, which BLAS does.
constexpr int64_t MAX_DEPTH = 1024, MAX_WORK = 1 << 25;

// A stack of matrices. A dimension that is absent or has one element has no stride, so it broadcasts.
struct Matrix {
  float* data = nullptr;
  int64_t size[3] = {1, 1, 1}, stride[3] = {0, 0, 0};

  explicit Matrix(AtenTensorHandle tensor) {
    int32_t dtype;
    int64_t rank, *sizes, *strides;
    if (!tensor || aoti_torch_get_dtype(tensor, &dtype) || dtype != aoti_torch_dtype_float32()) return;
    aoti_torch_get_dim(tensor, &rank);
    aoti_torch_get_sizes(tensor, &sizes);
    aoti_torch_get_strides(tensor, &strides);
    aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&data));
    for (int64_t i = 0; i < rank; ++i) {
      size[3 - rank + i] = sizes[i];
      stride[3 - rank + i] = sizes[i] == 1 ? 0 : strides[i];
    }
  }

  float* at(int64_t layer, int64_t row, int64_t column) const {
    return data + layer * stride[0] + row * stride[1] + column * stride[2];
  }
  bool has_dense_rows() const { return stride[2] == 1 || size[2] == 1; }
};

// Copy `width` columns of `b` into rows of `padded` numbers.
void pack(const Matrix& b, int64_t layer, int64_t column, int64_t width, int64_t padded, float* panel) {
  const int64_t depth = b.size[1];
  const int64_t rows = b.stride[1] == 1 ? depth / LANES * LANES : 0, columns = width / LANES * LANES;
  for (int64_t n = 0; n < columns; n += LANES)
    for (int64_t k = 0; k < rows; k += LANES)
      at::vec::transpose_mxn<float, LANES, LANES>(
          b.at(layer, k, column + n), b.stride[2], panel + k * padded + n, padded);
  for (int64_t k = 0; k < depth; ++k) {
    const float* from = b.at(layer, k, column);
    float* to = panel + k * padded;
    if (b.stride[2] == 1) {
      for (int64_t n = 0; n < width; n += LANES)
        Vec::loadu(from + n, std::min<int64_t>(LANES, width - n)).store(to + n);
      continue;
    }
    if (width < padded) Vec(0.f).store(to + columns);
    for (int64_t n = k < rows ? columns : 0; n < width; ++n) to[n] = from[n * b.stride[2]];
  }
}

// `width` columns of the result, a tile at a time. A tile past the last row repeats that row.
template <int ROWS, int VECS>
void tiles(const Matrix& out, const Matrix& bias, const Matrix& a, const float* panel,
           int64_t layer, int64_t column, int64_t width) {
  const int64_t height = a.size[1], depth = a.size[2], step = a.stride[2];
  for (int64_t top = 0; top < height; top += ROWS) {
    const float* rows[ROWS];
    Vec sums[ROWS][VECS];
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; ++r) {
      rows[r] = a.at(layer, std::min(top + r, height - 1), 0);
#pragma GCC unroll 4
      for (int v = 0; v < VECS; ++v) sums[r][v] = Vec(0.f);
    }
    for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 8
      for (int r = 0; r < ROWS; ++r) {
        const Vec x(rows[r][k * step]);
#pragma GCC unroll 4
        for (int v = 0; v < VECS; ++v)
          sums[r][v] = at::vec::fmadd(x, Vec::loadu(panel + (k * VECS + v) * LANES), sums[r][v]);
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; ++r) {
      if (top + r >= height) break;
#pragma GCC unroll 4
      for (int v = 0; v < VECS; ++v) {
        const int64_t n = column + v * LANES, count = v + 1 < VECS ? LANES : width - v * LANES;
        Vec sum = sums[r][v];
        if (bias.data) {
          const float* from = bias.at(layer, top + r, n);
          sum = sum + (bias.stride[2] ? Vec::loadu(from, count) : Vec(*from));
        }
        sum.store(out.at(layer, top + r, n), count);
      }
    }
  }
}

// `out = bias + a @ b`, or false with nothing done.
__attribute__((noinline)) bool multiply(
    AtenTensorHandle result, AtenTensorHandle added, AtenTensorHandle left, AtenTensorHandle right) {
  const Matrix out(result), bias(added), a(left), b(right);
  const int64_t height = a.size[1], depth = a.size[2], total = b.size[2];
  if (!out.data || !a.data || !b.data || (added && !bias.data) || !out.has_dense_rows() ||
      bias.stride[2] > 1 || depth > MAX_DEPTH || height * depth * total > MAX_WORK ||
      (height < 4 && depth * total > 128 * 128))  // Packing would cost more than the product.
    return false;
  static thread_local std::vector<Vec> memory(MAX_DEPTH * WIDEST);
  float* panel = reinterpret_cast<float*>(memory.data());
  for (int64_t layer = 0; layer < out.size[0]; ++layer)
    for (int64_t column = 0, width; column < total; column += width) {
      const int64_t rest = total - column;
      const int vecs = rest > PANEL - LANES ? WIDEST : rest > LANES ? 2 : 1;
      width = std::min<int64_t>(rest, vecs * LANES);
      pack(b, layer, column, width, vecs * LANES, panel);
      (vecs == WIDEST ? tiles<6, WIDEST> : vecs == 2 ? tiles<6, 2> : tiles<8, 1>)(
          out, bias, a, panel, layer, column, width);
    }
  return true;
}

template <auto torchs>
AOTITorchError plain(AtenTensorHandle out, AtenTensorHandle a, AtenTensorHandle b) {
  return multiply(out, nullptr, a, b) ? AOTI_TORCH_SUCCESS : torchs(out, a, b);
}

template <auto torchs>
AOTITorchError biased(AtenTensorHandle out, AtenTensorHandle bias, AtenTensorHandle a,
                      AtenTensorHandle b, double beta, double alpha) {
  const bool done = beta == 1 && alpha == 1 && multiply(out, bias, a, b);
  return done ? AOTI_TORCH_SUCCESS : torchs(out, bias, a, b, beta, alpha);
}

}  // namespace
}  // namespace rlkit

#define aoti_torch_cpu_mm_out rlkit::plain<aoti_torch_cpu_mm_out>
#define aoti_torch_cpu_bmm_out rlkit::plain<aoti_torch_cpu_bmm_out>
#define aoti_torch_cpu_addmm_out rlkit::biased<aoti_torch_cpu_addmm_out>
#define aoti_torch_cpu_baddbmm_out rlkit::biased<aoti_torch_cpu_baddbmm_out>
#endif
