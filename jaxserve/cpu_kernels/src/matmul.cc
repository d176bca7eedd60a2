// Rows times a stack of matrices in panels.
//
// Inputs are cut into *blocks*, which depend on the matrix alone. An output is the sum, block after block, of each
// block's own chain of products, so its bits are the same whichever rows are multiplied beside it.

#include <cmath>

#include "activations.h"
#include "call.h"
#include "matmul_amx.h"
#include "matmul_tile.h"
#include "threads.h"

namespace {

constexpr int kTaskRows = 96;
constexpr int kPageBytes = 4096;
template <int Panels>
constexpr int kPrefetchDistance = Panels == 2 ? 1024 : 256;

struct Operands {
  Array inputs, matrices;  // Either one index for all rows, or one for each.
  int64_t rows;            // Later rows are padding, and get zeros.
  Array values, scales, zeros;
  Array group_scales;  // NVFP4's. Its other scales are for whole outputs, so all else takes it for one group.
  Array biases;        // Empty if there are none.
  Array outputs;
  ActivateInPlace activate;  // Or null.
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

// Rounds a block of a row to 16-bit integers, paired as the weights are, and returns their scale. What the rounding
// lost is left in `inputs`. An input that is not finite makes the scale NaN.
template <class F>
float quantise(float* inputs, int64_t words, uint32_t* target) {
  Floats largest = 1e-30f, squares = 0;
  for (int64_t at = 0; at < 2 * words; at += kLanes) {
    largest = at_least(largest, absolute(load<Floats>(inputs + at)));
    squares = multiply_add(load<Floats>(inputs + at), load<Floats>(inputs + at), squares);
  }
  float length = sqrtf(total(squares));
  float scale = std::max(greatest(largest) / 32767, F::kIsRounded ? length / kLongestInputs : 0) + length * 0;
  alignas(kCacheLine) int16_t rounded[2 * IntegerMath::kBlockWords];
  for (int64_t at = 0; at < 2 * words; at += kLanes) {
    constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
    Floats shifted = multiply_add(load<Floats>(inputs + at), 1 / scale, kRounder);
    store(rounded + at, convert<Vector<int16_t>>(bit_cast<Ints>(shifted)));
    store(inputs + at, multiply_add(shifted - kRounder, -scale, load<Floats>(inputs + at)));
  }
  for (int64_t word = 0; word < words; word += kTurnWords) {
    auto turn = load<Vector<int16_t, 2 * kTurnWords>>(rounded + 2 * word);
    store(target + word, F::kParts == 1 ? turn : F::kParts == 2 ? turn.s02134657 : turn.s04152637);
  }
  return scale;
}

template <class F>
class Product : Operands {
  using Math = typename F::Math;
  static constexpr bool kIsInteger = std::is_base_of_v<IntegerMath, Math>;
  static constexpr bool kIsGrouped = std::is_same_v<Math, GroupedMath>;
  static constexpr int kTurnBytes = kTurnWords / F::kParts * F::kStepBytes;
  static constexpr bool kIsOnTiles = kHasAmx && std::is_same_v<F, BFloat16Weights>;
  static constexpr int kBlockSteps = Math::kBlockWords / F::kParts;
  // Narrow weights keep the processor busier than the memory, and gain nothing from four streams.
  static constexpr int kPanelsForLoneRows = F::kHasScales || kIsOnTiles ? 2 : 4;
  template <int Panels>
  using Sums = float (*)[Panels * kPanel];

 public:
  explicit Product(const Operands& operands) : Operands(operands) {}

  Problem run() {
    Scratch<Rows> runs(rows);
    if (!runs || !prepared_ || !row_scales_) return kOutOfMemory;
    int64_t num_runs = cut_into_runs(runs);
    if (reads_in_place_) {
      std::fill_n(&row_scales_[0], blocks_ * rows, F::kUnit);
    } else {
      for_each_row(rows, inputs.dim(1), [&](int64_t row) { prepare(row); });
    }
    if (num_runs == rows) {
      multiply<kPanelsForLoneRows>(runs, num_runs);
    } else {
      multiply<2>(runs, num_runs);
    }
    memset(outputs.as<float>() + rows * width_, 0, (outputs.dim(0) - rows) * width_ * sizeof(float));
    return nullptr;
  }

 private:
  // A task takes a panel from each half of the matrix, or each quarter: memory delivers several streams faster.
  template <int Panels>
  void multiply(const Rows* runs, int64_t num_runs) const {
    int64_t tasks = panels_ / Panels;
    in_parallel(num_runs * tasks,
                [&](int64_t task, int) { multiply_panels<Panels>(runs[task / tasks], task % tasks); });
  }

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
      alignas(kCacheLine) float padded[Math::kInputsPerWord * Math::kBlockWords];
      for (int64_t at = 0; at < block.steps * F::kRun; at += kLanes) {
        store(padded + at, load_up_to(source + at, block.inputs - at));
      }
      *scale_of(0, row, number) = F::kUnit;
      if constexpr (kIsInteger) {
        for (int plane = 0; plane < planes_; plane++) {
          *scale_of(plane, row, number) = F::kUnit * quantise<F>(padded, words, words_of(plane, row, block));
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

  // `panel` counts through the whole stack.
  template <int Panels>
  INLINE Tile<Panels> tile_of(const Rows& run, int64_t panel, int64_t number, const Block& block, int plane,
                              Sums<Panels> sums) const {
    Tile<Panels> tile;
    tile.weights = values.as<char>() + panel * panel_bytes_ + block.first_step * F::kStepBytes;
    tile.gap = panels_ / Panels * panel_bytes_;
    tile.steps = block.steps;
    tile.words = words_of(plane, run.first, block);
    tile.stride = stride_;
    tile.row_scales = scale_of(plane, run.first, number);
    tile.sums = sums;
    if constexpr (kIsGrouped) {
      int64_t groups = group_scales.dim(2), first_group = block.first_step * F::kParts / Math::kGroupWords;
      tile.group_scales = group_scales.as<uint8_t>() + (panel * groups + first_group) * kPanel;
      tile.group_scales_gap = panels_ / Panels * groups * kPanel;
    }
    UNROLL for (int v = 0; v < Tile<Panels>::kVectors; v++) {
      int64_t own_panel = panel + v / kPanelVectors * (panels_ / Panels);
      int64_t at = (own_panel * groups_ + block.group) * kPanel + v % kPanelVectors * kLanes;
      if constexpr (std::is_same_v<F, MxFloat4Weights>) {
        tile.weight_scales[v] = bit_cast<Floats>(convert<Words>(load<Vector<uint8_t>>(scales_ + at)) << 23);
      } else if constexpr (F::kHasScales) {
        tile.weight_scales[v] = with_float_type(scale_type_, [&]<class T>() { return widen((const T*)scales_ + at); });
      } else {
        tile.weight_scales[v] = 1;
      }
      if constexpr (kIsGrouped) tile.weight_scales[v] *= Math::kScaleUnit;
      if constexpr (F::kIsRounded) {
        const char* last_step = values.as<char>() + (own_panel + 1) * panel_bytes_ - F::kStepBytes;
        __builtin_prefetch(last_step + panel_bytes_);
        Floats units = bit_cast<Floats>(words_at(last_step, v % kPanelVectors));
        tile.weight_scales[v] *= units;
        tile.offsets[v] = bit_cast<Shorts>(rounder_for(units) * 0x1p-120f);  // Only FP8 needs it.
      } else {
        Ints zero = kIsInteger && zeros_ ? convert<Ints>(load<Vector<int8_t>>(zeros_ + at)) : Ints(usual_zero);
        tile.offsets[v] = bit_cast<Shorts>((zero & 0xFFFF) | zero << 16);
      }
    }
    return tile;
  }

  // The rows fit in one tile, so each weight is decoded as it is multiplied.
  template <int Height, int Panels>
  [[gnu::noinline]] void add_up_for_few_rows(const Rows& run, int64_t panel, Sums<Panels> sums) const {
    constexpr int kPasses = Tile<Panels>::passes_for(Height);
    for_each_block([&](int64_t number, const Block& block) __attribute__((always_inline)) {
      for (int plane = 0; plane < planes_; plane++) {
        auto tile = tile_of<Panels>(run, panel, number, block, plane, sums);
        int64_t distance = std::max<int64_t>(kPrefetchDistance<Panels>, kPasses > 1 ? block.steps * F::kStepBytes : 0);
        Prefetcher prefetcher = {tile.weights + distance, tile.gap, kTurnBytes / kPasses};
        multiply_rows<F, Height, kTurnBytes / kPasses>(tile, 0, prefetcher);
      }
    });
  }

  // The rows share the work of decoding a block, and meanwhile the next block comes from memory.
  // This also writes the results.
  void add_up_for_many_rows(const Rows& run, int64_t panel, Sums<2> sums, const Outputs& results) const {
    int64_t passes = run.count / kTileRows * Tile<2>::passes_for(kTileRows) + (run.count % kTileRows > 0);
    for_each_block([&](int64_t number, const Block& block) {
      for (int plane = 0; plane < planes_; plane++) {
        Tile<2> tile = tile_of<2>(run, panel, number, block, plane, sums);
        const char* next = tile.weights + block.steps * F::kStepBytes;
        Words decoded[2][Math::kBlockWords * kPanelVectors];
        if constexpr (!std::is_base_of_v<Decoded<Math>, F>) {
          decode(tile, 0, decoded[0]);
          decode(tile, 1, decoded[1]);
          tile.weights = reinterpret_cast<const char*>(decoded);
          tile.gap = sizeof decoded[0];
          tile.steps *= F::kParts;
        }
        Prefetcher later = {next, panels_ / 2 * panel_bytes_, divide_up(kTurnBytes, passes)};
        bool is_last = number == blocks_ - 1 && plane == planes_ - 1;
        multiply_decoded<Math>(tile, run.count, later, is_last ? &results : nullptr);
      }
    });
  }

  static INLINE void decode(const Tile<2>& tile, int panel, Words* __restrict target) {
    const char* step = tile.weights + panel * tile.gap;
    for (const char* end = step + tile.steps * F::kStepBytes; step < end; step += F::kStepBytes) {
      UNROLL for (int part = 0; part < F::kParts; part++) {
        UNROLL for (int v = 0; v < kPanelVectors; v++) {
          *target++ = F::read(step, v, part, tile.offsets[panel * kPanelVectors + v]);
        }
      }
    }
  }

  template <int Panels>
  void multiply_panels(const Rows& run, int64_t first_panel) const {
    int64_t panel = run.matrix * panels_ + first_panel, first_output = first_panel * kPanel;
    Outputs results = {.first = outputs.as<float>() + run.first * width_ + first_output,
                       .gap = panels_ / Panels * kPanel,
                       .stride = width_,
                       .left = width_ - first_output,
                       .biases = biases.size() ? biases.as<float>() + first_output : nullptr,
                       .activate = activate};
    alignas(kCacheLine) float sums[kTaskRows][Panels * kPanel];
    memset(sums, 0, run.count * sizeof *sums);
    if constexpr (Panels == 4) {
      add_up_for_few_rows<1, 4>(run, panel, sums);
    } else if constexpr (kIsOnTiles) {
      const char* weights = values.as<char>() + panel * panel_bytes_;
      multiply_on_tiles(weights, panels_ / 2 * panel_bytes_, group_steps_, words_ + run.first * stride_, stride_,
                        run.count, sums);
    } else if (run.count > kTileRows) {
      return add_up_for_many_rows(run, panel, sums, results);
    } else {
      for_each_tile(run.count, [&]<int Height>(int64_t) { add_up_for_few_rows<Height, 2>(run, panel, sums); });
    }
    results.write(sums, 0, run.count);
  }

  const char* const scales_ = scales.as<char>();
  const XLA_FFI_DataType scale_type_ = scales.type();
  const int8_t* const zeros_ = zeros.size() ? zeros.as<int8_t>() : nullptr;
  const int64_t panels_ = values.dim(1), width_ = outputs.dim(1);
  const int64_t groups_ = inputs.dim(1) / group_size, group_steps_ = (values.dim(2) - kUnitSteps<F>) / groups_;
  const int64_t panel_bytes_ = values.dim(2) * F::kStepBytes;
  const int64_t blocks_ = groups_ * divide_up(group_steps_, kBlockSteps);
  // A second plane of integers holds what the first one's rounding lost, which makes 30 bits in all.
  const int planes_ = kIsInteger && is_precise ? 2 : 1;
  // Floats that need no padding are words already. But rows that lie whole pages apart would all compete for one set
  // of the cache. Prepared rows lie an odd number of cache lines apart.
  const bool reads_in_place_ = std::is_same_v<Math, FloatMath> && group_size == group_steps_ * F::kRun &&
                               inputs.dim(1) * sizeof(float) % kPageBytes != 0;
  const int64_t stride_ = reads_in_place_ ? inputs.dim(1) : (divide_up(values.dim(2) * F::kParts, 16) | 1) * 16;
  // A tile register reads 16 rows at once.
  const Scratch<uint32_t> prepared_{reads_in_place_ ? 0 : (planes_ * rows + 16) * stride_};
  uint32_t* const words_ = reads_in_place_ ? inputs.as<uint32_t>() : prepared_;
  const Scratch<float> row_scales_{planes_ * blocks_ * rows};
};

Problem matmul(Call call) {
  std::string_view code = call.text("code"), activation = call.text("activation");
  Operands operands = {call.argument(),
                       call.argument(),
                       call.scalar_argument(),
                       call.argument(),
                       call.argument(),
                       call.argument(),
                       call.argument(),
                       call.argument(),
                       call.result(),
                       find_activation(activation),
                       call.integer("group_size"),
                       code == "int4" ? 8 : 0,
                       call.integer("is_precise") != 0};
  if (!activation.empty() && !operands.activate) return kUnknownActivation;
  operands.rows = std::clamp<int64_t>(operands.rows, 0, operands.inputs.dim(0));
  if (code == "bfloat16") return Product<BFloat16Weights>(operands).run();
  if (code == "float16") return Product<Float16Weights>(operands).run();
  if (code == "float32") return Product<Decoded<FloatMath>>(operands).run();
  if (code == "fp8" && operands.is_precise) return Product<ExactFloat8Weights>(operands).run();
  if (code == "fp8") return Product<RoundedFloat8Weights>(operands).run();
  if (code == "int8") return Product<Int8Weights>(operands).run();
  if (code == "int4") return Product<Int4Weights>(operands).run();
  if (code == "fp4") return Product<MxFloat4Weights>(operands).run();
  if (code == "nvfp4") return Product<NvFloat4Weights>(operands).run();
  return "The CPU matmul kernel does not know this kind of weight.";
}

}  // namespace

EXPORT_KERNEL(matmul)
