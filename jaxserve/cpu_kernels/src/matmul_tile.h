// The inner loops of a product: a few rows by a few vectors of outputs, over one block of inputs.
#pragma once

#include "activations.h"
#include "matmul_formats.h"

constexpr int kTurnWords = 4;  // Of an inner loop. Every group is padded to a multiple of this.

// One block of a task's panels, and of its rows.
template <int Panels>
struct Tile {
  static constexpr int kVectors = Panels * kPanelVectors;

  const char* weights;
  int64_t gap;  // From one panel to the next.
  int64_t steps;
  Shorts offsets[kVectors];  // Zero points, or FP8's rounders.
  Floats weight_scales[kVectors];
  const uint8_t* group_scales;  // Only for GroupedMath.
  int64_t group_scales_gap;
  const uint32_t* words;
  int64_t stride;
  const float* row_scales;
  float (*sums)[Panels * kPanel];

  // How often rows of this height go through the block's steps.
  static constexpr int passes_for(int height) { return kVectors / tile_vectors(height, kVectors); }
};

// Walks through the panels where they are about to be needed, a little at each turn of a product.
struct Prefetcher {
  const char* next;
  int64_t gap, pace;

  INLINE void advance(int panels, int bytes) {
    UNROLL for (int panel = 0; panel < panels; panel++) {
      UNROLL for (int offset = 0; offset < bytes; offset += kCacheLine) __builtin_prefetch(next + panel * gap + offset);
    }
    next += pace;
  }
};

template <class F, int Height, int Vectors, int PrefetchBytes, int Panels>
INLINE void multiply_tile(const Tile<Panels>& tile, int64_t row, int first_vector, Prefetcher& prefetcher) {
  static_assert(Vectors % kPanelVectors == 0);
  constexpr int kStepsPerTurn = kTurnWords / F::kParts;
  typename F::Math::Sum sums[Height][Vectors] = {};
  const char* weights = tile.weights + first_vector / kPanelVectors * tile.gap;
  const uint32_t* words = tile.words + row * tile.stride;
  auto take_step = [&]() __attribute__((always_inline)) {
    UNROLL for (int part = 0; part < F::kParts; part++) {
      Words decoded[Vectors];
      UNROLL for (int v = 0; v < Vectors; v++) {
        const char* step = weights + v / kPanelVectors * tile.gap;
        decoded[v] = F::read(step, v % kPanelVectors, part, tile.offsets[first_vector + v]);
      }
      UNROLL for (int r = 0; r < Height; r++) {
        Words input = words[r * tile.stride + part];
        UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = F::Math::add_product(decoded[v], input, sums[r][v]);
      }
    }
    weights += F::kStepBytes;
    words += F::kParts;
  };
  auto take_turn = [&]() __attribute__((always_inline)) {
    prefetcher.advance(Panels, PrefetchBytes);
    UNROLL for (int step = 0; step < kStepsPerTurn; step++) take_step();
  };
  Floats totals[Height][Vectors] = {};
  if constexpr (std::is_same_v<typename F::Math, GroupedMath>) {
    const uint8_t* scales = tile.group_scales + first_vector / kPanelVectors * tile.group_scales_gap;
#pragma clang loop unroll(disable)
    for (int64_t step = 0; step < tile.steps; step += GroupedMath::kGroupWords / F::kParts, scales += kPanel) {
      UNROLL for (int turn = 0; turn < GroupedMath::kGroupWords / kTurnWords; turn++) take_turn();
      UNROLL for (int v = 0; v < Vectors; v++) {
        const uint8_t* of_panel = scales + v / kPanelVectors * tile.group_scales_gap;
        Floats scale = GroupedMath::read_scales(of_panel + v % kPanelVectors * kLanes);
        UNROLL for (int r = 0; r < Height; r++) {
          totals[r][v] = multiply_add(convert<Floats>(sums[r][v]), scale, totals[r][v]);
          sums[r][v] = 0;
        }
      }
    }
  } else {
#pragma clang loop unroll(disable)
    for (int64_t step = 0; step < tile.steps; step += kStepsPerTurn) take_turn();
    UNROLL for (int r = 0; r < Height; r++) {
      UNROLL for (int v = 0; v < Vectors; v++) totals[r][v] = convert<Floats>(sums[r][v]);
    }
  }
  auto targets = tile.sums + row;
  const float* row_scales = tile.row_scales + row;
  UNROLL for (int r = 0; r < Height; r++) {
    UNROLL for (int v = 0; v < Vectors; v++) {
      float* target = targets[r] + (first_vector + v) * kLanes;
      Floats scale = tile.weight_scales[first_vector + v] * row_scales[r];
      store(target, multiply_add(totals[r][v], scale, load<Floats>(target)));
    }
  }
}

template <class F, int Height, int PrefetchBytes, int Panels>
INLINE void multiply_rows(const Tile<Panels>& tile, int64_t row, Prefetcher& prefetcher) {
  constexpr int kVectors = tile_vectors(Height, Tile<Panels>::kVectors);
#pragma clang loop unroll(disable)
  for (int vector = 0; vector < Tile<Panels>::kVectors; vector += kVectors) {
    multiply_tile<F, Height, kVectors, PrefetchBytes>(tile, row, vector, prefetcher);
  }
}

// Where a task's sums go, and what is done to them on the way.
struct Outputs {
  float* first;
  int64_t gap, stride;  // From one panel to the next, and from one row to the next.
  int64_t left;         // How many outputs a row has from the first panel on.
  const float* biases;  // From there on too. These two may be null.
  ActivateInPlace activate;

  // Rows lie far apart, so no processor would foresee them.
  INLINE void prefetch(int64_t row) const {
    __builtin_prefetch(first + row * stride, 1, 2);
    __builtin_prefetch(first + row * stride + gap, 1, 2);
  }

  template <int Width>
  [[gnu::noinline]] void write(float (*sums)[Width], int64_t begin, int64_t end) const {
    auto for_each_vector = [&](auto visit) __attribute__((always_inline)) {
      UNROLL for (int column = 0; column < Width; column += kLanes) {
        int64_t at = column / kPanel * gap + column % kPanel, count = left - at;
        for (int64_t row = begin; count > 0 && row < end; row++) visit(sums[row] + column, row, at, count);
      }
    };
    if (biases) {
      for_each_vector([from = biases](float* sum, int64_t, int64_t at, int64_t count) {
        store(sum, load<Floats>(sum) + load_up_to(from + at, count));
      });
    }
    if (activate) activate(sums[begin], (end - begin) * Width);
    for_each_vector([to = first, stride = stride](float* sum, int64_t row, int64_t at, int64_t count) {
      store_up_to(to + row * stride + at, load<Floats>(sum), count);
    });
  }
};

// The last block has `outputs`. Each tile's are then on their way to memory while the next is multiplied.
template <class Math>
[[gnu::noinline]] void multiply_decoded(const Tile<2>& tile, int64_t rows, Prefetcher prefetcher,
                                        const Outputs* outputs) {
  // GroupedMath keeps two registers for each sum.
  constexpr int kRows = std::is_same_v<Math, GroupedMath> ? std::min(kTileRows, 6) : kTileRows;
  for_each_tile<kRows>(rows, [&]<int Height>(int64_t row) {
    for (int r = 0; outputs && r < Height; r++) outputs->prefetch(row + r);
    multiply_rows<Decoded<Math>, Height, kCacheLine>(tile, row, prefetcher);
    if (outputs) outputs->write(tile.sums, row, row + Height);
  });
}
