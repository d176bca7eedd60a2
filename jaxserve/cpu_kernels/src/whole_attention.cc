// Attention within whole inputs that lie one after another, with no cache.
//
// Each lane of a vector is one query. So keys and values are only ever broadcast, and need no transposing; the softmax
// needs no sums across lanes; and a result depends on nothing but its own input.
//
// A processor that multiplies pairs of bfloat16 does so twice as fast. Where `may_round` allows it, the operands of
// both products are rounded and *paired* along the axis that is summed over, and a pair travels as the bits of a float.

#include <utility>

#include "call.h"
#include "threads.h"

namespace {

constexpr int kVectors = 2;
constexpr int kTileQueries = kVectors * kLanes;
constexpr int kTaskQueries = 256;
constexpr int kBlockKeys = 96;
#if BF16
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

// One number for each of a tile's queries.
struct Across {
  Floats vectors[kVectors];

  Floats& operator[](int vector) { return vectors[vector]; }
  const Floats& operator[](int vector) const { return vectors[vector]; }
};

// What a tile knows of the keys that it has met: the greatest score, and the sum of the weights relative to that.
struct Softmax {
  Across peak, total;
};

// Some queries of one input, which starts at token `start`, and the rows that hold its keys.
struct Task {
  int32_t start, length, first_query, key_start, num_keys;
};

// Some neighbouring heads of each token's row.
struct Heads {
  float* first;
  int64_t stride, tokens;
};

template <int Half, size_t... Lane>
INLINE Floats interleave(Floats even, Floats odd, std::index_sequence<Lane...>) {
  return __builtin_shufflevector(even, odd, (Half * kLanes / 2 + Lane / 2 + Lane % 2 * kLanes)...);
}

INLINE void transpose(Floats (&square)[kLanes]) {
  constexpr auto kAllLanes = std::make_index_sequence<kLanes>();
  UNROLL for (int round = 0; round < std::countr_zero(unsigned{kLanes}); round++) {
    Floats mixed[kLanes];
    UNROLL for (int row = 0; row < kLanes / 2; row++) {
      mixed[2 * row] = interleave<0>(square[row], square[row + kLanes / 2], kAllLanes);
      mixed[2 * row + 1] = interleave<1>(square[row], square[row + kLanes / 2], kAllLanes);
    }
    UNROLL for (int row = 0; row < kLanes; row++) square[row] = mixed[row];
  }
}

INLINE Floats paired(Floats first, Floats second) {
  return bit_cast<Floats>(to_bfloat16(first) | to_bfloat16(second) << 16);
}

template <bool Paired>
INLINE Floats add_product(Floats a, Floats b, Floats sum) {
#if BF16
  if constexpr (Paired) return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)b, (__m512bh)a);
#endif
  return multiply_add(a, b, sum);
}

// sums[row] = (adds ? sums[row] : 0) + the sum over k of scalars[row * row_stride + k * k_stride] * across[k]
template <int Vectors, bool Adds, bool Paired = false>
INLINE void multiply(const float* scalars, int64_t rows, int64_t row_stride, int64_t depth, int64_t k_stride,
                     const Across* across, Across* sums) {
  for_each_tile(rows, [&]<int Height>(int64_t row) __attribute__((always_inline)) {
    Floats tile[Height][Vectors];
    UNROLL for (int r = 0; r < Height; r++) {
      UNROLL for (int v = 0; v < Vectors; v++) tile[r][v] = Adds ? sums[row + r][v] : Floats(0);
    }
    const float* column = scalars + row * row_stride;
#pragma clang loop unroll_count(2)
    for (int64_t k = 0; k < depth; k++, column += k_stride) {
      UNROLL for (int r = 0; r < Height; r++) {
        Floats scalar = column[r * row_stride];
        UNROLL for (int v = 0; v < Vectors; v++) tile[r][v] = add_product<Paired>(scalar, across[k][v], tile[r][v]);
      }
    }
    UNROLL for (int r = 0; r < Height; r++) { UNROLL for (int v = 0; v < Vectors; v++) sums[row + r][v] = tile[r][v]; }
  });
}

class Attention {
 public:
  explicit Attention(Call& call)
      : queries_(heads_of(call.argument(), 0)),
        keys_(heads_of(call.argument(), call.integer("first_key"))),
        values_(heads_of(call.argument(), call.integer("first_value"))),
        starts_(call.argument()),
        key_spans_(call.argument()),
        biases_(call.argument()),
        sinks_(call.argument()),
        outputs_(call.result()),
        scale_(call.real("scale")),
        softcap_(call.real("softcap")),
        behind_(call.integer("behind")),
        ahead_(call.integer("ahead")),
        kv_heads_(call.integer("kv_heads")),
        may_round_(call.integer("may_round")) {}

  Problem run() {
    int64_t tokens = outputs_.dim(0), inputs = starts_.size() - 1;
    int64_t floats_per_thread = round_up(2 * (kTaskQueries + kBlockKeys) * size_, kTileQueries);
    Scratch<Task> tasks(inputs + tokens / kTaskQueries);
    Scratch<float> scratch(num_threads() * floats_per_thread);
    if (!tasks || !scratch) return kOutOfMemory;
    int64_t num_tasks = 0, end = 0;
    for (int64_t input = 0; input < inputs; input++) {
      int32_t start = end;
      end = std::clamp<int64_t>(starts_.as<int32_t>()[input + 1], start, tokens);
      int32_t length = end - start;
      int32_t key_start = start, key_end = end;
      if (key_spans_.size()) {
        key_start = std::clamp<int64_t>(key_spans_.as<int32_t>()[2 * input], 0, keys_.tokens);
        key_end = std::clamp<int64_t>(key_spans_.as<int32_t>()[2 * input + 1], key_start, keys_.tokens);
      }
      for (int32_t first = 0; first < length; first += kTaskQueries) {
        tasks[num_tasks++] = {start, length, first, key_start, key_end - key_start};
      }
    }
    in_parallel(num_tasks * heads_, [&](int64_t number, int thread) {
      attend(tasks[number / heads_], number % heads_, scratch + thread * floats_per_thread);
    });
    memset(row_of(attended_, end, 0), 0, (tokens - end) * heads_ * size_ * sizeof(float));
    return nullptr;
  }

 private:
  static Heads heads_of(const Array& array, int64_t first) {
    return {array.as<float>() + first * array.dim(2), array.dim(1) * array.dim(2), array.dim(0)};
  }

  float* row_of(const Heads& heads, int64_t token, int64_t head) const {
    return heads.first + token * heads.stride + head * size_;
  }

  void attend(const Task& task, int64_t head, float* scratch) const {
    int64_t count = std::min(task.length - task.first_query, kTaskQueries), tiles = divide_up(count, kTileQueries);
    Across* queries = reinterpret_cast<Across*>(scratch);
    Across* sums = queries + tiles * size_;
    float* keys = scratch + 2 * kTaskQueries * size_;
    float* values = keys + kBlockKeys * size_;
    Softmax softmaxes[kTaskQueries / kTileQueries];

    for (int64_t query = 0; query < count; query += kLanes) {
      const float* first = row_of(queries_, task.start + task.first_query + query, head);
      read_queries(first, count - query, queries + query / kTileQueries * size_, query / kLanes % kVectors);
    }
    bool pairs = may_round_ && kHasPairs && size_ % 2 == 0 && std::min(behind_, ahead_) >= keys_.tokens;
    for (int64_t tile = 0; pairs && tile < tiles; tile++) pair_rows<kVectors>(queries + tile * size_, size_);
    memset(sums, 0, tiles * size_ * sizeof(Across));
    Floats peak = sinks_.size() ? sinks_.as<float>()[head] : std::numeric_limits<float>::lowest();
    Floats total = sinks_.size() ? 1 : 0;
    std::fill_n(softmaxes, tiles, Softmax{{peak, peak}, {total, total}});

    int64_t kv_head = head / (heads_ / kv_heads_);
    int64_t end = std::min<int64_t>(task.first_query + count + ahead_, task.num_keys);
    for (int64_t block = std::max<int64_t>(task.first_query - behind_, 0); block < end; block += kBlockKeys) {
      int64_t block_end = std::min(block + kBlockKeys, end);
      gather(keys_, task.key_start + block, block_end - block, kv_head, keys);
      gather(values_, task.key_start + block, block_end - block, kv_head, values);
      if (pairs) pair_block(keys, values, block_end - block);
      for (int64_t tile = 0; tile < tiles; tile++) {
        int64_t first_query = task.first_query + tile * kTileQueries;
        int64_t first_key = std::max(block, first_query - behind_);
        int64_t num_keys = std::min(block_end, first_query + kTileQueries + ahead_) - first_key;
        if (num_keys <= 0) continue;
        auto meet = [&]<int Vectors>() {
          int64_t offset = (first_key - block) * size_;
          Across scores[kBlockKeys];
          if (kHasPairs && pairs) {
            multiply<Vectors, false, true>(keys, num_keys, size_ / 2, size_ / 2, 1, queries + tile * size_, scores);
            adjust<Vectors>(scores, num_keys, first_query - first_key, head);
            to_weights<Vectors>(scores, num_keys, softmaxes[tile], sums + tile * size_);
            pair_rows<Vectors>(scores, num_keys);
            multiply<Vectors, true, true>(values, size_, 1, divide_up(num_keys, 2), size_, scores, sums + tile * size_);
            return;
          }
          multiply<Vectors, false>(keys + offset, num_keys, size_, size_, 1, queries + tile * size_, scores);
          adjust<Vectors>(scores, num_keys, first_query - first_key, head);
          to_weights<Vectors>(scores, num_keys, softmaxes[tile], sums + tile * size_);
          multiply<Vectors, true>(values + offset, size_, 1, num_keys, size_, scores, sums + tile * size_);
        };
        if (count - tile * kTileQueries > kLanes) {
          meet.operator()<kVectors>();
        } else {
          meet.operator()<1>();
        }
      }
    }

    for (int64_t query = 0; query < count; query += kLanes) {
      int64_t tile = query / kTileQueries, vector = query / kLanes % kVectors;
      float* first = row_of(attended_, task.start + task.first_query + query, head);
      write_outputs(sums + tile * size_, vector, 1.0f / softmaxes[tile].total[vector], first, count - query);
    }
  }

  // Fills one vector of a tile. Lanes past the last query repeat it.
  void read_queries(const float* first, int64_t count, Across* tile, int vector) const {
    for (int64_t at = 0; at < size_; at += kLanes) {
      Floats square[kLanes];
      UNROLL for (int query = 0; query < kLanes; query++) {
        square[query] = load_up_to(first + std::min<int64_t>(query, count - 1) * queries_.stride + at, size_ - at);
      }
      transpose(square);
      UNROLL for (int place = 0; place < kLanes; place++) {
        if (at + place < size_) tile[at + place][vector] = square[place] * scale_;
      }
    }
  }

  void write_outputs(const Across* sums, int vector, Floats shares, float* first, int64_t count) const {
    for (int64_t at = 0; at < size_; at += kLanes) {
      Floats square[kLanes];
      UNROLL for (int place = 0; place < kLanes; place++) {
        square[place] = sums[std::min(at + place, size_ - 1)][vector] * shares;
      }
      transpose(square);
      UNROLL for (int query = 0; query < kLanes; query++) {
        if (query < count) store_up_to(first + query * attended_.stride + at, square[query], size_ - at);
      }
    }
  }

  // Side by side, a head's rows no longer compete for a few sets of the cache. The next head's are fetched early.
  void gather(const Heads& heads, int64_t first_token, int64_t count, int64_t head, float* target) const {
    for (int64_t token = first_token; token < first_token + count; token++, target += size_) {
      const float* source = row_of(heads, token, head);
      for (int64_t at = 0; at < size_; at += kLanes) {
        __builtin_prefetch(source + size_ + at, 0, 2);
        store_up_to(target + at, load_up_to(source + at, size_ - at), size_ - at);
      }
    }
  }

  // Row n becomes rows 2n and 2n + 1.
  template <int Vectors>
  static void pair_rows(Across* rows, int64_t count) {
    for (int64_t row = 0; row < count; row += 2) {
      UNROLL for (int v = 0; v < Vectors; v++) {
        rows[row / 2][v] = paired(rows[row][v], row + 1 < count ? rows[row + 1][v] : Floats(0));
      }
    }
  }

  // In place: neighbouring elements of each key, and the same element of neighbouring values.
  void pair_block(float* keys, float* values, int64_t count) const {
    for (int64_t at = 0; at < count * size_; at += kLanes) {
      store(keys + at / 2, convert<Vector<uint16_t>>(to_bfloat16(load<Floats>(keys + at))));
    }
    for (int64_t key = 0; key < count; key += 2) {
      for (int64_t at = 0; at < size_; at += kLanes) {
        const float* first = values + key * size_ + at;
        Floats second = key + 1 < count ? load_up_to(first + size_, size_ - at) : Floats(0);
        store_up_to(values + key / 2 * size_ + at, paired(load_up_to(first, size_ - at), second), size_ - at);
      }
    }
  }

  // Caps, biases and masks the scores. The tile's first query lies `distance` after the first key.
  template <int Vectors>
  void adjust(Across* scores, int64_t num_keys, int64_t distance, int64_t head) const {
    bool is_masked = distance + kTileQueries - 1 > behind_ || num_keys - 1 - distance > ahead_;
    if (!softcap_ && !biases_.size() && !is_masked) return;
    int64_t num_biases = biases_.dim(-1);
    for (int64_t key = 0; key < num_keys; key++) {
      UNROLL for (int v = 0; v < Vectors; v++) {
        Floats score = scores[key][v];
        int32_t first_distance = distance - key + v * kLanes;
        if (softcap_) score = softcap_ * hyperbolic_tangent(score / softcap_);
        if (num_biases) {
          int64_t at = std::clamp<int64_t>(first_distance + num_biases / 2, 0, num_biases - 1);
          score += load_up_to(biases_.as<float>() + head * num_biases + at, num_biases - at);
        }
        Ints distances = first_distance + lane_numbers();
        Ints is_out_of_sight = (distances > behind_) | (distances < -ahead_);
        scores[key][v] = is_out_of_sight ? Floats(-kInfinity) : score;
      }
    }
  }

  // Also brings what has been summed so far to the new peak.
  template <int Vectors>
  void to_weights(Across* scores, int64_t num_keys, Softmax& softmax, Across* sums) const {
    Across peak = softmax.peak, total = {}, shrink;
    for (int64_t key = 0; key < num_keys; key++) {
      UNROLL for (int v = 0; v < Vectors; v++) peak[v] = at_least(peak[v], scores[key][v]);
    }
    for (int64_t key = 0; key < num_keys; key++) {
      UNROLL for (int v = 0; v < Vectors; v++) {
        scores[key][v] = exponential(scores[key][v] - peak[v]);
        total[v] += scores[key][v];
      }
    }
    UNROLL for (int v = 0; v < Vectors; v++) {
      shrink[v] = exponential(softmax.peak[v] - peak[v]);
      total[v] = multiply_add(softmax.total[v], shrink[v], total[v]);
    }
    for (int64_t at = 0; at < size_; at++) {
      UNROLL for (int v = 0; v < Vectors; v++) sums[at][v] *= shrink[v];
    }
    softmax = {peak, total};
  }

  const Heads queries_, keys_, values_;
  const Array starts_, key_spans_, biases_, sinks_, outputs_;
  const float scale_, softcap_;
  const int32_t behind_, ahead_;  // How far a query sees.
  const int64_t kv_heads_, may_round_, heads_ = outputs_.dim(1), size_ = outputs_.dim(2);
  const Heads attended_ = heads_of(outputs_, 0);
};

Problem whole_attention(Call call) { return Attention(call).run(); }

}  // namespace

EXPORT_KERNEL(whole_attention)
