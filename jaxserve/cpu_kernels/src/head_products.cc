// Multiplies each head of each token by a small matrix of its own, in the plain form, either way round.
//
// Each output is summed in an order that the sizes alone fix, so its bits do not depend on the tokens beside it.

#include "call.h"
#include "threads.h"

namespace {

constexpr int kTaskTokens = 48;

template <class T>
INLINE Floats widen_up_to(const T* source, int64_t count) {
  if (count >= kLanes) [[likely]]
    return widen(source);
  T lanes[kLanes] = {};
  memcpy(lanes, source, count * sizeof(T));
  return widen(lanes);
}

// One head of some neighbouring tokens, and their matrix.
template <class T>
struct Product {
  const float* inputs;
  float* outputs;
  int64_t input_stride, output_stride;
  const T* matrix;
  int64_t rows, columns;
};

// inputs @ matrix
template <int Height, int Vectors, class T>
void add_up_rows(const Product<T>& product, int64_t at = 0) {
  constexpr int kWidth = Vectors * kLanes;
  for (; at + (Vectors > 1 ? kWidth : 1) <= product.columns; at += kWidth) {
    int64_t count = Vectors > 1 ? kLanes : product.columns - at;
    Floats sums[Height][Vectors] = {};
    for (int64_t row = 0; row < product.rows; row++) {
      UNROLL for (int v = 0; v < Vectors; v++) {
        Floats weights = widen_up_to(product.matrix + row * product.columns + at + v * kLanes, count);
        UNROLL for (int t = 0; t < Height; t++) {
          sums[t][v] = multiply_add(weights, product.inputs[t * product.input_stride + row], sums[t][v]);
        }
      }
    }
    UNROLL for (int t = 0; t < Height; t++) {
      UNROLL for (int v = 0; v < Vectors; v++) {
        store_up_to(product.outputs + t * product.output_stride + at + v * kLanes, sums[t][v], count);
      }
    }
  }
  if constexpr (Vectors > 1) add_up_rows<Height, 1>(product, at);
}

// inputs @ matrix.T
template <int Height, int Rows, class T>
void dot_with_rows(const Product<T>& product, int64_t row = 0) {
  for (; row + Rows <= product.rows; row += Rows) {
    Floats sums[Height][Rows] = {};
    auto add = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
      Floats weights[Rows];
      UNROLL for (int r = 0; r < Rows; r++) {
        weights[r] = widen_up_to(product.matrix + (row + r) * product.columns + at, count);
      }
      UNROLL for (int t = 0; t < Height; t++) {
        Floats inputs = load_up_to(product.inputs + t * product.input_stride + at, count);
        UNROLL for (int r = 0; r < Rows; r++) sums[t][r] = multiply_add(weights[r], inputs, sums[t][r]);
      }
    };
    int64_t at = 0;
    for (; at + kLanes <= product.columns; at += kLanes) add(at, kLanes);
    if (at < product.columns) add(at, product.columns - at);
    UNROLL for (int t = 0; t < Height; t++) {
      UNROLL for (int r = 0; r < Rows; r++) product.outputs[t * product.output_stride + row + r] = total(sums[t][r]);
    }
  }
  if constexpr (Rows > 1) dot_with_rows<Height, 1>(product, row);
}

template <class T>
void multiply(const Product<T>& whole, int64_t tokens, bool is_transposed) {
  for_each_tile<4>(tokens, [&]<int Height>(int64_t first) {
    Product<T> tile = whole;
    tile.inputs += first * whole.input_stride;
    tile.outputs += first * whole.output_stride;
    if (is_transposed) return dot_with_rows<Height, tile_vectors(Height, 4)>(tile);
    add_up_rows<Height, tile_vectors(Height, 8)>(tile);
  });
}

Problem head_products(Call call) {
  Array inputs = call.argument(), stack = call.argument();
  int64_t entry = call.scalar_argument();
  const int32_t* slots = call.argument().as<int32_t>();
  Array outputs = call.result();
  bool is_transposed = call.integer("transposed");
  int64_t first_row = call.integer("first_row");
  int64_t tokens = inputs.dim(0), heads = inputs.dim(1), input_size = inputs.dim(2), output_size = outputs.dim(2);
  int64_t tasks_per_head = divide_up(tokens, kTaskTokens);

  with_float_type(stack.type(), [&]<class T>() {
    in_parallel(heads * tasks_per_head, [&](int64_t task, int) {
      int64_t head = task / tasks_per_head, first = task % tasks_per_head * kTaskTokens;
      int64_t task_end = std::min(first + kTaskTokens, tokens);
      for (int64_t end; first < task_end; first = end) {
        int32_t slot = slots[first];
        end = std::find_if(slots + first, slots + task_end, [&](int32_t other) { return other != slot; }) - slots;
        float* target = outputs.as<float>() + (first * heads + head) * output_size;
        if (slot < 0) {
          for (int64_t n = 0; n < end - first; n++) std::fill_n(target + n * heads * output_size, output_size, 0.0f);
          continue;
        }
        int64_t matrix = (entry * stack.dim(1) + slot) * stack.dim(2) + head % stack.dim(2);
        Product<T> product = {
            .inputs = inputs.as<float>() + (first * heads + head) * input_size,
            .outputs = target,
            .input_stride = heads * input_size,
            .output_stride = heads * output_size,
            .matrix = stack.as<T>() + (matrix * stack.dim(3) + first_row) * stack.dim(4),
            .rows = is_transposed ? output_size : input_size,
            .columns = stack.dim(4),
        };
        multiply(product, end - first, is_transposed);
      }
    });
  });
  return nullptr;
}

}  // namespace

EXPORT_KERNEL(head_products)
