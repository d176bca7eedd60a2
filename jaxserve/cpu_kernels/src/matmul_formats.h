// How each kind of weight is read from a panel, and how it is multiplied. matmul.py describes the panels.
//
// Activations are prepared as 32-bit words: a float, or a pair of 16-bit numbers. A *step* of a panel holds kRun
// inputs of each output, and meets kParts words of each row.
#pragma once

#include "simd.h"

constexpr int kPanel = 16;
constexpr int kPanelVectors = kPanel / kLanes;

struct FloatMath {
  using Sum = Floats;
  static constexpr int kInputsPerWord = 1;
  static constexpr int kBlockWords = 192;  // Decoded, a block of both panels stays in the L1 cache.
  static INLINE Sum add_product(Words weights, Words inputs, Sum sum) {
    return multiply_add(bit_cast<Floats>(weights), bit_cast<Floats>(inputs), sum);
  }
};

// Exact sums of 16-bit integers, which x86 multiplies at twice the rate of floats. Each block of a row gets a scale.
struct IntegerMath {
  using Sum = Ints;
  static constexpr int kInputsPerWord = 2;
  static constexpr int kBlockWords = 128;  // 256 products of 32,767 and 255 just fit in 32 bits.
  static INLINE Sum add_product(Words weights, Words inputs, Sum sum) {
    return dot_pairs(bit_cast<Ints>(weights), bit_cast<Ints>(inputs), sum);
  }
};

// NVFP4's groups are too short to be blocks. Within a block, each group's exact sum is scaled and added to a float.
struct GroupedMath : IntegerMath {
  static constexpr int kGroupWords = 8;
  static constexpr float kScaleUnit = 256;
  // An E4M3 float's fields, moved to where a float16 has them. The loader refuses signs and NaN.
  static INLINE Floats read_scales(const uint8_t* scales) {
    return convert<Floats>(bit_cast<Vector<Float16>>(convert<Vector<uint16_t>>(load<Vector<uint8_t>>(scales)) << 7));
  }
};

template <class MathType, int Run, int Bits>
struct Format {
  using Math = MathType;
  static constexpr int kRun = Run;
  static constexpr int kParts = Run / Math::kInputsPerWord;
  static constexpr int kStepBytes = kPanel * Run * Bits / 8;
  static constexpr float kUnit = 1;  // What a 1 that is read stands for.
  static constexpr bool kHasScales = Bits < 16;
  static constexpr bool kIsRounded = false;
};

INLINE Words words_at(const char* step, int vector) { return load<Words>(step + vector * sizeof(Words)); }

// Words that are ready to be multiplied.
template <class Math>
struct Decoded : Format<Math, Math::kInputsPerWord, 32 / Math::kInputsPerWord> {
  static INLINE Words read(const char* step, int vector, int, Shorts) { return words_at(step, vector); }
};

// Floats that are multiplied as integers. Each output has a *unit*: the least power of two in which no block of its
// weights is longer, as a vector, than kLongestWeights. Activations are scaled to kLongestInputs, so no sum can pass
// 2^31. A weight is exact down to about a tenth of the typical one, and smaller ones are rounded to the unit.
constexpr float kLongestWeights = 32'760, kLongestInputs = 65'400;

// Adding this to a float leaves it in the low bits, as a whole number of units.
INLINE Floats rounder_for(Floats units) { return units * 0x1.8p23f; }

// From pairs of bfloat16 to pairs of integers.
INLINE Words round_pairs(Words pairs, Floats rounder) {
  Words first = bit_cast<Words>(bit_cast<Floats>(pairs << 16) + rounder);
  Words second = bit_cast<Words>(bit_cast<Floats>(pairs & 0xFFFF0000) + rounder);
  return (first & 0xFFFF) | second << 16;
}

// These are rounded once, as they are packed.
struct RoundedBFloat16Weights : Decoded<IntegerMath> {
  static constexpr bool kIsRounded = true;
};

struct ExactBFloat16Weights : Format<FloatMath, 2, 16> {
  static INLINE Words read(const char* step, int vector, int part, Shorts) {
    return part ? words_at(step, vector) & 0xFFFF0000 : words_at(step, vector) << 16;
  }
};

#if BF16
// The processor multiplies pairs as they are, so activations are rounded to bfloat16, as on a GPU.
struct BFloat16Math {
  using Sum = Floats;
  static constexpr int kInputsPerWord = 2;
  static constexpr int kBlockWords = FloatMath::kBlockWords;
  static INLINE Sum add_product(Words weights, Words inputs, Sum sum) {
    return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)weights, (__m512bh)inputs);
  }
};
using BFloat16Weights = Decoded<BFloat16Math>;
#elif AVX2 || VNNI
using BFloat16Weights = RoundedBFloat16Weights;
#else
using BFloat16Weights = ExactBFloat16Weights;  // Here integers are no faster than floats.
#endif

struct Float16Weights : Format<FloatMath, 1, 16> {
  static INLINE Words read(const char* step, int vector, int, Shorts) {
    return bit_cast<Words>(widen(reinterpret_cast<const Float16*>(step) + vector * kLanes));
  }
};

struct ExactFloat8Weights : Format<FloatMath, 4, 8> {
  static INLINE Words read(const char* step, int vector, int part, Shorts) {
    auto codes = convert<Vector<uint8_t>>(words_at(step, vector) >> 8 * part);
    return bit_cast<Words>(widen(reinterpret_cast<const Float8*>(&codes)));
  }
};

// An E4M3 float's fields, moved to where a bfloat16 has them, spell the same number times 2^-120. Its subnormals,
// which are under a 28,000th of the largest code, count as zero.
struct RoundedFloat8Weights : Format<IntegerMath, 4, 8> {
  static constexpr bool kIsRounded = true;
  static INLINE Words read(const char* step, int vector, int part, Shorts rounder) {
    Shorts halves = bit_cast<Shorts>(words_at(step, vector));
    return round_pairs(bit_cast<Words>((part ? halves : halves << 8) >> 4) & 0x87F087F0, bit_cast<Floats>(rounder));
  }
};

// A panel of bfloat16 or FP8 weights ends with one more step, which holds its outputs' units.
template <class F>
constexpr int kUnitSteps = std::is_same_v<F, BFloat16Weights> || F::kIsRounded || std::is_same_v<F, ExactFloat8Weights>;

// In the integer formats, part p pairs a run's inputs p and p + kParts, which lie alike in the halves of a word.
INLINE Shorts signed_byte(Shorts halves, int which) { return (which ? halves : halves << 8) >> 8; }

struct Int8Weights : Format<IntegerMath, 4, 8> {
  static INLINE Words read(const char* step, int vector, int part, Shorts zeros) {
    return bit_cast<Words>(signed_byte(bit_cast<Shorts>(words_at(step, vector)), part) - zeros);
  }
};

struct Int4Weights : Format<IntegerMath, 8, 4> {
  static INLINE Words read(const char* step, int vector, int part, Shorts zeros) {
    return bit_cast<Words>(bit_cast<Shorts>((words_at(step, vector) >> 4 * part) & 0x000F000F) - zeros);
  }
};

// Twice an E2M1 float is an integer.
template <class Math>
struct E2M1Weights : Format<Math, 8, 4> {
  static constexpr float kUnit = 0.5;
  static constexpr int8_t kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static INLINE Words read(const char* step, int vector, int part, Shorts) {
    Words codes = (words_at(step, vector) >> 4 * (part % 2)) & 0x0F0F0F0F;
    return bit_cast<Words>(signed_byte(bit_cast<Shorts>(look_up(kDoubled, bit_cast<Bytes>(codes))), part / 2));
  }
};
using MxFloat4Weights = E2M1Weights<IntegerMath>;
using NvFloat4Weights = E2M1Weights<GroupedMath>;
