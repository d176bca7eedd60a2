// Two panels of bfloat16 weights on Intel's tile registers. Sixteen steps of a panel are a tile as they lie.
#pragma once

#include "matmul_formats.h"

// `gap` leads to the second panel. `inputs` and `sums` have room for whole tiles: a row's sums depend on no other row.
void multiply_on_tiles(const char* panel, int64_t gap, int64_t steps, const uint32_t* inputs, int64_t stride,
                       int64_t rows, float (*sums)[2 * kPanel]);

#if AMX
constexpr bool kHasAmx = true;

inline void multiply_on_tiles(const char* panel, int64_t gap, int64_t steps, const uint32_t* inputs, int64_t stride,
                              int64_t rows, float (*sums)[2 * kPanel]) {
  constexpr int kAmxRows = 16;
  struct alignas(64) {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } static constexpr kShapes;
  constexpr int kStepBytes = BFloat16Weights::kStepBytes;

  _tile_loadconfig(&kShapes);  // Other libraries use this thread's tiles too.
  for (int64_t row = 0; row < rows; row += 2 * kAmxRows) {
    bool has_lower_half = row + kAmxRows < rows;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t step = 0; step < steps; step += 16) {
      _tile_loadd(4, panel + step * kStepBytes, kStepBytes);
      _tile_loadd(5, panel + gap + step * kStepBytes, kStepBytes);
      _tile_loadd(6, inputs + row * stride + step, stride * sizeof(uint32_t));
      _tile_dpbf16ps(0, 6, 4);
      _tile_dpbf16ps(1, 6, 5);
      if (has_lower_half) {
        _tile_loadd(7, inputs + (row + kAmxRows) * stride + step, stride * sizeof(uint32_t));
        _tile_dpbf16ps(2, 7, 4);
        _tile_dpbf16ps(3, 7, 5);
      }
    }
    _tile_stored(0, sums[row], sizeof *sums);
    _tile_stored(1, sums[row] + 16, sizeof *sums);
    _tile_stored(2, sums[row + kAmxRows], sizeof *sums);
    _tile_stored(3, sums[row + kAmxRows] + 16, sizeof *sums);
  }
  _tile_release();
}
#else
constexpr bool kHasAmx = false;
#endif
