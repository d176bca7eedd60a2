// Rows times a stack of matrices in panels.
//
// Inputs are cut into *blocks*, which depend on the matrix alone. An output is the sum, block after block, of each
// block's own chain of products, so its bits are the same whichever rows are multiplied beside it.

#include "call.h"
#include "matmul_formats.h"
#include "threads.h"
#if AMX
#include "matmul_amx.h"
#endif

namespace {

// A decoded block takes half of the L1 cache. And 256 products of 32,767 and 255 just fit in 32 bits.
constexpr int kBlockWords = 128;
constexpr int kTaskRows = 96;
constexpr int kDirectRows = kTileRows;
constexpr int kPrefetchBytes = 1024;

struct Operands {
  Array inputs, matrices;  // Either one index for all rows, or one for each.
  int64_t rows;            // Later rows are padding, and get zeros.
  Array values, scales, zeros, outputs;
  int64_t group_size, usual_zero;
  bool is_precise;
};

// Neighbouring rows that have the same matrix.
struct Rows {
  int32_t first, count, matrix;
};

struct Block {
  int64_t group, first_input, inputs, first_step, steps;
};

// One block's operands for some rows, with pointers to the first of those rows.
struct Tile {
  const char* weights;
  int64_t steps;
  const Shorts* zeros;
  const Floats* weight_scales;
  const uint32_t* words;
  int64_t stride;
  const float* row_scales;
  float (*sums)[kPanel];
};

// Walks through memory that is about to be needed, a little at each step of a product.
struct Prefetcher {
  const char* next;
  int64_t pace;
};

template <class F, int Height, int Vectors>
INLINE void multiply_tile(const Tile& tile, int64_t row, int vector, Prefetcher& prefetcher) {
  typename F::Math::Sum sums[Height][Vectors] = {};
  const char* weights = tile.weights + vector * F::kVectorBytes;
  const uint32_t* words = tile.words + row * tile.stride;
  const char* ahead = prefetcher.next;
  Shorts zeros[Vectors];
  UNROLL for (int v = 0; v < Vectors; v++) zeros[v] = tile.zeros[vector + v];
#pragma clang loop unroll_count(F::kParts > 1 ? 1 : 2)
  for (int64_t step = 0; step < tile.steps; step++) {
    UNROLL for (int offset = 0; offset < Vectors * F::kVectorBytes; offset += kCacheLine) {
      __builtin_prefetch(ahead + offset);
    }
    ahead += prefetcher.pace;
    UNROLL for (int part = 0; part < F::kParts; part++) {
      Words decoded[Vectors];
      UNROLL for (int v = 0; v < Vectors; v++) decoded[v] = F::read(weights + v * F::kVectorBytes, part, zeros[v]);
      UNROLL for (int r = 0; r < Height; r++) {
        Words input = words[r * tile.stride + part];
        UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = F::Math::add_product(decoded[v], input, sums[r][v]);
      }
    }
    weights += F::kStepBytes;
    words += F::kParts;
  }
  prefetcher.next = ahead;
  UNROLL for (int r = 0; r < Height; r++) {
    UNROLL for (int v = 0; v < Vectors; v++) {
      float* target = tile.sums[row + r] + (vector + v) * kLanes;
      Floats scale = tile.weight_scales[vector + v] * tile.row_scales[row + r];
      store(target, multiply_add(convert<Floats>(sums[r][v]), scale, load<Floats>(target)));
    }
  }
}

template <class F>
[[gnu::noinline]] void multiply_block(const Tile& tile, int64_t rows, Prefetcher prefetcher) {
  for_each_tile(rows, [&]<int Height>(int64_t row) {
    constexpr int kVectors = tile_vectors(Height, kPanelVectors);
    for (int vector = 0; vector < kPanelVectors; vector += kVectors) {
      multiply_tile<F, Height, kVectors>(tile, row, vector, prefetcher);
    }
  });
}

// Rounds a block of a row to 16-bit integers, paired as the weights are, and returns their scale. What the rounding
// lost is left in `inputs`. An input that is not finite makes the scale NaN.
template <int Parts>
float quantise(float* inputs, int64_t words, uint32_t* target) {
  Floats largest = 1e-30f, zero_if_finite = 0;
  for (int64_t at = 0; at < 2 * words; at += kLanes) {
    largest = at_least(largest, absolute(load<Floats>(inputs + at)));
    zero_if_finite = multiply_add(load<Floats>(inputs + at), 0.0f, zero_if_finite);
  }
  float scale = greatest(largest) / 32767 + total(zero_if_finite);
  alignas(kCacheLine) int16_t rounded[2 * kBlockWords];
  for (int64_t at = 0; at < 2 * words; at += kLanes) {
    constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
    Floats shifted = multiply_add(load<Floats>(inputs + at), 1 / scale, kRounder);
    store(rounded + at, convert<Vector<int16_t>>(bit_cast<Ints>(shifted)));
    store(inputs + at, multiply_add(shifted - kRounder, -scale, load<Floats>(inputs + at)));
  }
  for (int64_t word = 0; word < words; word += Parts) {
    auto run = load<Vector<int16_t, 2 * Parts>>(rounded + 2 * word);
    if constexpr (Parts == 2) store(target + word, run.s0213);
    if constexpr (Parts == 4) store(target + word, run.s04152637);
  }
  return scale;
}

template <class F>
class Product : Operands {
  using Math = typename F::Math;
  static constexpr bool kIsInteger = std::is_same_v<Math, IntegerMath>;
  static constexpr int kBlockSteps = kBlockWords / F::kParts;

 public:
  explicit Product(const Operands& operands) : Operands(operands) {}

  Problem run() {
    Scratch<Rows> runs(rows);
    if (!runs || !words_ || !row_scales_) return kOutOfMemory;
    int64_t num_runs = cut_into_runs(runs);
    for_each_row(rows, inputs.dim(1), [&](int64_t row) { prepare(row); });
    in_parallel(num_runs * panels_, [&](int64_t task, int) { multiply_panel(runs[task / panels_], task % panels_); });
    memset(outputs.as<float>() + rows * width_, 0, (outputs.dim(0) - rows) * width_ * sizeof(float));
    return nullptr;
  }

 private:
  int64_t cut_into_runs(Rows* runs) const {
    auto matrix_of = [&](int64_t row) {
      return std::clamp<int32_t>(matrices.as<int32_t>()[matrices.size() == 1 ? 0 : row], 0, values.dim(0) - 1);
    };
    int64_t count = 0;
    for (int32_t row = 0; row < rows; row++) {
      if (!count || runs[count - 1].matrix != matrix_of(row) || runs[count - 1].count == kTaskRows) {
        runs[count++] = {row, 0, matrix_of(row)};
      }
      runs[count - 1].count++;
    }
    return count;
  }

  template <class Visit>
  INLINE void for_each_block(Visit visit) const {
    int64_t number = 0;
    for (int64_t group = 0; group < groups_; group++) {
      for (int64_t step = 0; step < group_steps_; step += kBlockSteps) {
        int64_t steps = std::min<int64_t>(kBlockSteps, group_steps_ - step);
        int64_t count = std::clamp<int64_t>(group_size - step * F::kRun, 0, steps * F::kRun);
        visit(number++, Block{group, group * group_size + step * F::kRun, count, group * group_steps_ + step, steps});
      }
    }
  }

  uint32_t* words_of(int plane, int64_t row, const Block& block) const {
    return words_ + (plane * rows + row) * stride_ + block.first_step * F::kParts;
  }

  float* scale_of(int plane, int64_t row, int64_t block) const {
    return row_scales_ + (plane * blocks_ + block) * rows + row;
  }

  void prepare(int64_t row) const {
    for_each_block([&](int64_t number, const Block& block) {
      const float* source = inputs.as<float>() + row * inputs.dim(1) + block.first_input;
      int64_t words = block.steps * F::kParts;
      alignas(kCacheLine) float padded[2 * kBlockWords];
      for (int64_t at = 0; at < block.steps * F::kRun; at += kLanes) {
        store(padded + at, load_up_to(source + at, block.inputs - at));
      }
      *scale_of(0, row, number) = F::kUnit;
      if constexpr (kIsInteger) {
        for (int plane = 0; plane < planes_; plane++) {
          *scale_of(plane, row, number) = F::kUnit * quantise<F::kParts>(padded, words, words_of(plane, row, block));
        }
      } else if constexpr (Math::kInputsPerWord == 2) {  // Such a matrix is padded to whole vectors.
        for (int64_t at = 0; at < 2 * words; at += kLanes) {
          store(words_of(0, row, block) + at / 2, convert<Vector<uint16_t>>(to_bfloat16(load<Floats>(padded + at))));
        }
      } else {
        memcpy(words_of(0, row, block), padded, words * sizeof(float));
      }
    });
  }

  INLINE void read_group(int64_t index, Floats* own_scales, Shorts* own_zeros) const {
    UNROLL for (int vector = 0; vector < kPanelVectors; vector++) {
      int64_t at = index * kPanel + vector * kLanes;
      if (!has_scales_) {
        own_scales[vector] = 1;
      } else if (scales.type() == XLA_FFI_DataType_U8) {
        own_scales[vector] = bit_cast<Floats>(convert<Words>(load<Vector<uint8_t>>(scales.as<uint8_t>() + at)) << 23);
      } else {
        own_scales[vector] = with_float_type(scales.type(), [&]<class T>() { return widen(scales.as<T>() + at); });
      }
      Ints zero = has_zeros_ ? convert<Ints>(load<Vector<int8_t>>(zeros.as<int8_t>() + at)) : Ints(usual_zero);
      own_zeros[vector] = bit_cast<Shorts>((zero & 0xFFFF) | zero << 16);
    }
  }

  static void decode(const Tile& tile, Words* target) {
    for (int64_t step = 0; step < tile.steps; step++) {
      UNROLL for (int part = 0; part < F::kParts; part++) {
        UNROLL for (int vector = 0; vector < kPanelVectors; vector++) {
          *target++ = F::read(tile.weights + step * F::kStepBytes + vector * F::kVectorBytes, part, tile.zeros[vector]);
        }
      }
    }
  }

  void add_up_blocks(const Rows& run, int64_t index, const char* panel, float (*sums)[kPanel]) const {
    memset(sums, 0, run.count * sizeof *sums);
    for_each_block([&](int64_t number, const Block& block) {
      Floats own_scales[kPanelVectors];
      Shorts own_zeros[kPanelVectors];
      read_group(index * groups_ + block.group, own_scales, own_zeros);
      const char* weights = panel + block.first_step * F::kStepBytes;
      for (int plane = 0; plane < planes_; plane++) {
        Tile tile = {weights, block.steps, own_zeros, own_scales, words_of(plane, run.first, block),
                     stride_, scale_of(plane, run.first, number), sums};
        if (run.count <= kDirectRows) {
          int passes = kPanelVectors / tile_vectors(run.count, kPanelVectors);
          int64_t distance = passes > 1 ? block.steps * F::kStepBytes : kPrefetchBytes;
          multiply_block<F>(tile, run.count, {weights + distance, F::kStepBytes / passes});
          continue;
        }
        // Many rows share the work of decoding, and meanwhile the next block comes from memory.
        Words decoded[kBlockWords * kPanelVectors];
        if constexpr (!std::is_same_v<F, Decoded<Math>>) {
          decode(tile, decoded);
          tile.weights = reinterpret_cast<const char*>(decoded);
          tile.steps *= F::kParts;
        }
        int64_t turns = run.count / kTileRows * (kPanelVectors / tile_vectors(kTileRows, kPanelVectors)) * F::kParts;
        Prefetcher prefetcher = {weights + block.steps * F::kStepBytes, divide_up(F::kStepBytes, turns)};
        multiply_block<Decoded<Math>>(tile, run.count, prefetcher);
      }
    });
  }

  void multiply_panel(const Rows& run, int64_t panel) const {
    int64_t index = run.matrix * panels_ + panel;
    const char* weights = values.as<char>() + index * values.dim(2) * F::kStepBytes;
    alignas(kCacheLine) float sums[kTaskRows][kPanel];
#if AMX
    if constexpr (std::is_same_v<F, BFloat16Weights>) {
      multiply_on_tiles(weights, group_steps_, words_ + run.first * stride_, stride_, run.count, sums);
    } else
#endif
      add_up_blocks(run, index, weights, sums);
    for (int64_t row = 0; row < run.count; row++) {
      float* target = outputs.as<float>() + (run.first + row) * width_ + panel * kPanel;
      for (int64_t at = 0, left = width_ - panel * kPanel; at < kPanel && at < left; at += kLanes) {
        store_up_to(target + at, load<Floats>(sums[row] + at), left - at);
      }
    }
  }

  const bool has_scales_ = scales.size(), has_zeros_ = zeros.size();
  const int64_t panels_ = values.dim(1), width_ = outputs.dim(1);
  const int64_t groups_ = inputs.dim(1) / group_size, group_steps_ = values.dim(2) / groups_;
  const int64_t blocks_ = groups_ * divide_up(group_steps_, kBlockSteps);
  // A second plane of integers holds what the first one's rounding lost, which makes 30 bits in all.
  const int planes_ = kIsInteger && is_precise ? 2 : 1;
  // An odd number of cache lines, so that a tile's rows do not compete for one set of the cache.
  const int64_t stride_ = (divide_up(values.dim(2) * F::kParts, 16) | 1) * 16;
  const Scratch<uint32_t> words_{(planes_ * rows + 16) * stride_};  // A tile register reads 16 rows at once.
  const Scratch<float> row_scales_{planes_ * blocks_ * rows};
};

Problem matmul(Call call) {
  std::string_view code = call.text("code");
  Operands operands = {call.argument(), call.argument(), call.scalar_argument(), call.argument(), call.argument(),
                       call.argument(), call.result(), call.integer("group_size"), code == "int4" ? 8 : 0,
                       call.integer("is_precise") != 0};
  operands.rows = std::clamp<int64_t>(operands.rows, 0, operands.inputs.dim(0));
  if (code == "bfloat16") return Product<BFloat16Weights>(operands).run();
  if (code == "float16") return Product<Float16Weights>(operands).run();
  if (code == "float32") return Product<Decoded<FloatMath>>(operands).run();
  if (code == "fp8") return Product<Float8Weights>(operands).run();
  if (code == "int8") return Product<Int8Weights>(operands).run();
  if (code == "int4") return Product<Int4Weights>(operands).run();
  if (code == "fp4") return Product<Float4Weights>(operands).run();
  return "The CPU matmul kernel does not know this kind of weight.";
}

}  // namespace

EXPORT_KERNEL(matmul)
