// The part of packing a matrix that depends on the instruction set, and the unpacking of an embedding's rows.

#include "call.h"
#include "matmul_formats.h"
#include "threads.h"

namespace {

constexpr bool kRoundsBFloat16 = BFloat16Weights::kIsRounded;

// `F` reads the weights exactly. One that is not finite makes its output's unit NaN.
template <class F>
Floats find_units(const char* panel, int vector, int64_t groups, int64_t group_steps) {
  constexpr int64_t kBlockSteps = 2 * IntegerMath::kBlockWords / F::kRun;
  Floats longest = 1e-30f, zero_if_finite = 0;
  for (int64_t group = 0; group < groups; group++, panel += group_steps * F::kStepBytes) {
    for (int64_t first = 0; first < group_steps; first += kBlockSteps) {
      Floats squares = 0;
      for (int64_t step = first; step < std::min(first + kBlockSteps, group_steps); step++) {
        UNROLL for (int part = 0; part < F::kParts; part++) {
          Floats weights = bit_cast<Floats>(F::read(panel + step * F::kStepBytes, vector, part, {}));
          squares = multiply_add(weights, weights, squares);
        }
      }
      longest = at_least(longest, squares);
      zero_if_finite += squares * 0.0f;
    }
  }
  Words least = bit_cast<Words>(__builtin_elementwise_sqrt(longest) / kLongestWeights);
  return bit_cast<Floats>((least + 0x7FFFFF) & 0x7F800000) + zero_if_finite;
}

template <class T>
float element(const T* panel, int64_t steps, int64_t output, int64_t input) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    uint16_t bits = panel[(input / 2 * kPanel + output) * 2 + input % 2].bits;
    if (!kRoundsBFloat16) return bit_cast<float>(uint32_t{bits} << 16);
    return int16_t(bits) * load<float>(panel + ((steps - 1) * kPanel + output) * 2);
  } else {
    return panel[input * kPanel + output];
  }
}

Problem take_rows(Call call) {
  Array values = call.argument(), rows = call.argument(), outputs = call.result();
  int64_t panels = values.dim(1), steps = values.dim(2), size = outputs.dim(1);
  with_float_type(values.type(), [&]<class T>() {
    for_each_row(rows.size(), 8 * size, [&](int64_t place) {
      int64_t row = std::clamp<int64_t>(rows.as<int32_t>()[place], 0, panels * kPanel - 1);
      const T* panel = values.as<T>() + row / kPanel * steps * values.dim(3);
      float* target = outputs.as<float>() + place * size;
      for (int64_t input = 0; input < size; input++) target[input] = element(panel, steps, row % kPanel, input);
    });
  });
  return nullptr;
}

}  // namespace

EXPORT_KERNEL(take_rows)

// For a matrix of bfloat16 or FP8: writes each panel's units, and rounds the weights that are stored rounded.
extern "C" [[gnu::visibility("default")]] void finish_panels(char* panels, int count, int steps, int groups,
                                                             bool is_fp8) {
  if (!is_fp8 && !kRoundsBFloat16) return;
  constexpr int64_t kStepBytes = kPanel * sizeof(uint32_t);
  for (char* panel = panels; panel < panels + count * kStepBytes * steps; panel += kStepBytes * steps) {
    for (int vector = 0; vector < kPanelVectors; vector++) {
      Floats units;
      if (is_fp8) {  // With a smaller unit, its rounder would be subnormal.
        units = at_least(find_units<ExactFloat8Weights>(panel, vector, groups, (steps - 1) / groups), 0x1p-16f);
      } else {
        units = find_units<ExactBFloat16Weights>(panel, vector, 1, steps - 1);
        for (char* step = panel; step < panel + (steps - 1) * kStepBytes; step += kStepBytes) {
          store(step + vector * sizeof(Words), round_pairs(words_at(step, vector), rounder_for(units)));
        }
      }
      store(panel + (steps - 1) * kStepBytes + vector * sizeof(Words), units);
    }
  }
}
