// One register's worth of numbers, on the compiler's own vector types. The build names the instruction set.
//
// A result's bits must not depend on where in an array it lies. So the compiler may fuse nothing by itself, and the
// end of an array goes through the same vector code as the rest.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if NEON
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")

// A tile of a product keeps kAccumulators registers of sums, for at most kTileRows rows.
#if AVX512
constexpr int kLanes = 16, kAccumulators = 24, kTileRows = 8;
#elif AVX2
constexpr int kLanes = 8, kAccumulators = 12, kTileRows = 6;
#elif NEON
constexpr int kLanes = 4, kAccumulators = 24, kTileRows = 6;
#endif
constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T, int Count = kLanes>
using Vector [[clang::ext_vector_type(Count)]] = T;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Shorts = Vector<int16_t, 2 * kLanes>;
using Bytes = Vector<uint8_t, 4 * kLanes>;

using Float16 = _Float16;
struct BFloat16 {
  uint16_t bits;
};
struct Float8 {  // E4M3
  uint8_t bits;
};

using std::bit_cast;

constexpr int64_t divide_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }
constexpr int64_t round_up(int64_t size, int64_t unit) { return divide_up(size, unit) * unit; }

template <class To, class From>
INLINE To convert(From vector) {
  return __builtin_convertvector(vector, To);
}

template <class V>
INLINE V load(const void* source) {
  V vector;
  memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class V>
INLINE void store(void* target, V vector) {
  memcpy(target, &vector, sizeof vector);
}

INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLL for (int lane = 0; lane < kLanes; lane++) numbers[lane] = lane;
  return numbers;
}

// Reads at most `count` elements. The other lanes get `padding`.
template <class T>
INLINE Vector<T> load_up_to(const T* source, int64_t count, T padding = 0) {
  if (count >= kLanes) [[likely]]
    return load<Vector<T>>(source);
  T lanes[kLanes];
  for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane < count ? source[lane] : padding;
  return load<Vector<T>>(lanes);
}

INLINE void store_up_to(float* target, Floats vector, int64_t count) {
  if (count >= kLanes) [[likely]]
    return store(target, vector);
  memcpy(target, &vector, count * sizeof(float));
}

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return __builtin_elementwise_fma(a, b, sum); }
INLINE Floats absolute(Floats x) { return __builtin_elementwise_abs(x); }
// If either is NaN, these give `x`.
INLINE Floats at_least(Floats x, Floats floor) { return floor > x ? floor : x; }
INLINE Floats at_most(Floats x, Floats ceiling) { return ceiling < x ? ceiling : x; }
INLINE bool any(Ints mask) { return __builtin_reduce_or(mask < 0); }
INLINE float greatest(Floats x) { return __builtin_reduce_max(x); }

template <int Count>
INLINE float total(Vector<float, Count> x) {
  if constexpr (Count == 2) {
    return x[0] + x[1];
  } else {
    return total<Count / 2>(x.lo + x.hi);
  }
}

// 0 below -87.7, and never infinite. e^0 is exactly 1.
INLINE Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves a biased exponent in the low bits.
  x = at_most(at_least(x, -88.0f), 88.0f);
  Floats shifted = multiply_add(x, 1.44269504f, kRounder);
  Floats twos = shifted - kRounder;
  Floats rest = multiply_add(twos, -0x1.62e4p-1f, x);  // ln 2, in two parts.
  rest = multiply_add(twos, -0x1.7f7d1cp-20f, rest);
  Floats series = 1.0f / 720;
  UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, rest, term);
  }
  return series * bit_cast<Floats>(bit_cast<Words>(shifted) << 23);
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE Floats hyperbolic_tangent(Floats x) { return 1.0f - 2.0f * sigmoid(-2.0f * x); }

// The next kLanes elements, as floats.
INLINE Floats widen(const float* source) { return load<Floats>(source); }
INLINE Floats widen(const Float16* source) { return convert<Floats>(load<Vector<Float16>>(source)); }
INLINE Floats widen(const BFloat16* source) {
  return bit_cast<Floats>(convert<Words>(load<Vector<uint16_t>>(source)) << 16);
}

// An E4M3 float's fields, moved to where a float16 has them, spell the same number over 256.
INLINE Floats widen(const Float8* source) {
  auto bits = (convert<Vector<int16_t>>(load<Vector<int8_t>>(source)) << 7) & int16_t{~0x4000};
  bits |= (bits + int16_t{0x80}) & int16_t{0x4000};  // Only NaN's seven ones carry this far.
  return convert<Floats>(bit_cast<Vector<Float16>>(bits)) * 256.0f;
}

// Rounds to nearest even. Each result is in the low half of its lane.
INLINE Words to_bfloat16(Floats x) {
  Words bits = bit_cast<Words>(x);
  return x != x ? Words(0x7FC0) : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

// Adds to each lane the two products of its pair of 16-bit integers. All lanes of `repeated` are alike.
INLINE Ints dot_pairs(Ints pairs, Ints repeated, Ints sum) {
#if VNNI
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)pairs, (__m512i)repeated);
#elif AVX512
  return sum + (Ints)_mm512_madd_epi16((__m512i)pairs, (__m512i)repeated);
#elif AVX2
  sum += (Ints)_mm256_madd_epi16((__m256i)pairs, (__m256i)repeated);
  asm("" : "+x"(sum));  // Or the compiler would regroup these sums, and run out of registers.
  return sum;
#elif NEON
  int16x8_t apart = (int16x8_t)bit_cast<Shorts>(pairs).s02461357;
  int32x4_t firsts = vmlal_laneq_s16((int32x4_t)sum, vget_low_s16(apart), (int16x8_t)repeated, 0);
  return (Ints)vmlal_high_laneq_s16(firsts, apart, (int16x8_t)repeated, 1);
#endif
}

// Each byte, which is below 16, picks one of the table's.
INLINE Bytes look_up(const int8_t (&table)[16], Bytes places) {
  Bytes tables;
  UNROLL for (int place = 0; place < 4 * kLanes; place++) tables[place] = table[place % 16];
#if AVX512
  return (Bytes)_mm512_shuffle_epi8((__m512i)tables, (__m512i)places);
#elif AVX2
  return (Bytes)_mm256_shuffle_epi8((__m256i)tables, (__m256i)places);
#elif NEON
  return (Bytes)vqtbl1q_u8((uint8x16_t)tables, (uint8x16_t)places);
#endif
}

// The most vectors, of a power of two up to `most`, for which a tile of these rows has accumulators.
constexpr int tile_vectors(int rows, int most) {
  return std::min<int>(std::bit_floor(unsigned(kAccumulators / rows)), most);
}

// Cuts `count` rows into tiles, and calls `visit.operator()<Rows>(first)` for each.
template <int Rows = kTileRows, class Visit>
INLINE void for_each_tile(int64_t count, Visit&& visit, int64_t first = 0) {
  for (; first + Rows <= count; first += Rows) visit.template operator()<Rows>(first);
  if constexpr (Rows > 1) for_each_tile<Rows - 1>(count, visit, first);
}
