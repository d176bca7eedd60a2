// How each kind of weight is read from a panel, and how it is multiplied. matmul.py describes the panels.
//
// Activations are prepared as 32-bit words: a float, or a pair of 16-bit numbers. A *step* of a panel holds kRun
// inputs of each output, and meets kParts words of each row.
#pragma once

#include "simd.h"

constexpr int kPanel = 32;
constexpr int kPanelVectors = kPanel / kLanes;

struct FloatMath {
  using Sum = Floats;
  static constexpr int kInputsPerWord = 1;
  static INLINE Sum add_product(Words weights, Words inputs, Sum sum) {
    return multiply_add(bit_cast<Floats>(weights), bit_cast<Floats>(inputs), sum);
  }
};

// Exact sums of 16-bit integers, at twice the rate of floats. Each block of a row is scaled to fill the 16 bits.
struct IntegerMath {
  using Sum = Ints;
  static constexpr int kInputsPerWord = 2;
  static INLINE Sum add_product(Words weights, Words inputs, Sum sum) {
    return dot_pairs(bit_cast<Ints>(weights), bit_cast<Ints>(inputs), sum);
  }
};

template <class MathType, int Run, int Bits>
struct Format {
  using Math = MathType;
  static constexpr int kRun = Run;
  static constexpr int kParts = Run / Math::kInputsPerWord;
  static constexpr int kVectorBytes = kLanes * Run * Bits / 8;
  static constexpr int kStepBytes = kPanelVectors * kVectorBytes;
  static constexpr float kUnit = 1;  // What a 1 that is read stands for.
};

// Words that are ready to be multiplied.
template <class Math>
struct Decoded : Format<Math, Math::kInputsPerWord, 32 / Math::kInputsPerWord> {
  static INLINE Words read(const char* source, int, Shorts) { return load<Words>(source); }
};

#if BF16
// The processor multiplies pairs as they are, so activations are rounded to bfloat16, as on a GPU.
struct BFloat16Math {
  using Sum = Floats;
  static constexpr int kInputsPerWord = 2;
  static INLINE Sum add_product(Words weights, Words inputs, Sum sum) {
    return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)weights, (__m512bh)inputs);
  }
};
using BFloat16Weights = Decoded<BFloat16Math>;
#else
struct BFloat16Weights : Format<FloatMath, 2, 16> {
  static INLINE Words read(const char* source, int part, Shorts) {
    return part ? load<Words>(source) & 0xFFFF0000 : load<Words>(source) << 16;
  }
};
#endif

struct Float16Weights : Format<FloatMath, 1, 16> {
  static INLINE Words read(const char* source, int, Shorts) {
    return bit_cast<Words>(widen(reinterpret_cast<const Float16*>(source)));
  }
};

struct Float8Weights : Format<FloatMath, 1, 8> {
  static constexpr float kUnit = 256;
  static INLINE Words read(const char* source, int, Shorts) {
    return bit_cast<Words>(widen_over_256(reinterpret_cast<const Float8*>(source)));
  }
};

// In the integer formats, part p pairs a run's inputs p and p + kParts, which lie alike in the halves of a word.
INLINE Shorts signed_byte(Shorts halves, int which) { return (which ? halves : halves << 8) >> 8; }

struct Int8Weights : Format<IntegerMath, 4, 8> {
  static INLINE Words read(const char* source, int part, Shorts zeros) {
    return bit_cast<Words>(signed_byte(load<Shorts>(source), part) - zeros);
  }
};

struct Int4Weights : Format<IntegerMath, 8, 4> {
  static INLINE Words read(const char* source, int part, Shorts zeros) {
    return bit_cast<Words>(bit_cast<Shorts>((load<Words>(source) >> 4 * part) & 0x000F000F) - zeros);
  }
};

// Twice an E2M1 float is an integer.
struct Float4Weights : Format<IntegerMath, 8, 4> {
  static constexpr float kUnit = 0.5;
  static constexpr int8_t kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static INLINE Words read(const char* source, int part, Shorts) {
    Words codes = (load<Words>(source) >> 4 * (part % 2)) & 0x0F0F0F0F;
    return bit_cast<Words>(signed_byte(bit_cast<Shorts>(look_up(kDoubled, bit_cast<Bytes>(codes))), part / 2));
  }
};
