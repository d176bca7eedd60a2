// Stand-ins for the AVX-512 and AMX instructions that the kernels name, as Intel's manual defines them. With these,
// the code for those processors runs on any that has AVX2. The compiler splits the wide vectors by itself.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace model {

union Register {
  __m512i whole;
  __m512 floats;
  __m512bh halves;
  uint8_t u8[64];
  int16_t i16[32];
  uint16_t u16[32];
  uint32_t u32[16];
  float f32[16];
};

inline float widen(uint16_t bits) { return __builtin_bit_cast(float, uint32_t{bits} << 16); }

[[gnu::noinline]] inline __m512i dpwssd(__m512i sum, __m512i first, __m512i second) {
  Register result{sum}, a{first}, b{second};
  for (int i = 0; i < 32; i++) result.u32[i / 2] += a.i16[i] * b.i16[i];
  return result.whole;
}

[[gnu::noinline]] inline __m512i shuffle(__m512i table, __m512i places) {
  Register result, a{table}, b{places};
  for (int i = 0; i < 64; i++) result.u8[i] = b.u8[i] & 0x80 ? 0 : a.u8[i / 16 * 16 + b.u8[i] % 16];
  return result.whole;
}

[[gnu::noinline]] inline __m512 dpbf16(__m512 sum, __m512bh first, __m512bh second) {
  Register result{.floats = sum}, a{.halves = first}, b{.halves = second};
  for (int i = 31; i >= 0; i--) result.f32[i / 2] += widen(a.u16[i]) * widen(b.u16[i]);
  return result.floats;
}

inline thread_local uint8_t configuration[64];
inline thread_local Register tiles[8][16];

// Only whole tiles are modelled. An instruction on a tile that is not configured is a fault.
inline Register* tile(int number) {
  bool is_whole = configuration[16 + 2 * number] == 64 && configuration[48 + number] == 16;
  if (configuration[0] != 1 || !is_whole) abort();
  return tiles[number];
}

inline void load(int number, const void* base, int64_t stride) {
  for (int row = 0; row < 16; row++) memcpy(tile(number) + row, (const char*)base + row * stride, 64);
}

inline void store(int number, void* base, int64_t stride) {
  for (int row = 0; row < 16; row++) memcpy((char*)base + row * stride, tile(number) + row, 64);
}

inline void multiply(int sums, int left, int right) {
  Register *c = tile(sums), *a = tile(left), *b = tile(right);
  for (int m = 0; m < 16; m++) {
    for (int k = 0; k < 32; k++) {
      for (int n = 0; n < 16; n++) c[m].f32[n] += widen(a[m].u16[k]) * widen(b[k / 2].u16[2 * n + k % 2]);
    }
  }
}

}  // namespace model

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define _mm512_dpwssd_epi32 model::dpwssd
#define _mm512_madd_epi16(a, b) model::dpwssd(__m512i{}, a, b)
#define _mm512_shuffle_epi8 model::shuffle
#define _mm512_dpbf16_ps model::dpbf16
#define _tile_loadconfig(source) memcpy(model::configuration, source, 64)
#define _tile_release() memset(model::configuration, 0, 64)
#define _tile_zero(number) memset(model::tile(number), 0, 1024)
#define _tile_loadd model::load
#define _tile_stored model::store
#define _tile_dpbf16ps model::multiply
