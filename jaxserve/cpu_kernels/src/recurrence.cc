// The recurrences that pallas_kernels/recurrence/ defines. A prompt is taken a token at a time, exactly as decodes are,
// so the state's bits do not depend on where its chunks were cut. States are changed in place.

#include "call.h"
#include "threads.h"

namespace {

struct Sequences {
  int64_t layer;
  Array query_starts, context_lengths, slots;
  int64_t count;

  explicit Sequences(Call& call)
      : layer(call.scalar_argument()),
        query_starts(call.argument()),
        context_lengths(call.argument()),
        slots(call.argument()),
        count(call.scalar_argument()) {}

  int64_t first_token(int64_t sequence) const { return query_starts.as<int32_t>()[sequence]; }
  int64_t first_position(int64_t sequence) const {
    return context_lengths.as<int32_t>()[sequence] - (first_token(sequence + 1) - first_token(sequence));
  }
  float* state_of(int64_t sequence, Array states) const {
    int64_t size = states.size() / (states.dim(0) * states.dim(1));
    return states.as<float>() + (layer * states.dim(1) + slots.as<int32_t>()[sequence]) * size;
  }
  void clear_padding(Array outputs) const {
    int64_t real = first_token(count) * (outputs.size() / outputs.dim(0));
    std::fill(outputs.as<float>() + real, outputs.as<float>() + outputs.size(), 0);
  }
};

Problem convolve(Call call) {
  constexpr int64_t kTaskChannels = 512;
  Array states = call.argument(), inputs = call.argument(), taps = call.argument(), outputs = call.result();
  Sequences sequences(call);
  int64_t channels = inputs.dim(1), kept = states.dim(2), pieces = divide_up(channels, kTaskChannels);
  in_parallel(sequences.count * pieces, [&](int64_t task, int) {
    int64_t sequence = task / pieces, position = sequences.first_position(sequence);
    int64_t begin = task % pieces * kTaskChannels, end = std::min(begin + kTaskChannels, channels);
    float* ring = sequences.state_of(sequence, states);
    for (int64_t token = sequences.first_token(sequence); token < sequences.first_token(sequence + 1); token++) {
      const float* input = inputs.as<float>() + token * channels;
      float* __restrict output = outputs.as<float>() + token * channels;
      for (int64_t at = begin; at < end; at++) output[at] = input[at] * taps.as<float>()[kept * channels + at];
      for (int64_t distance = 1; distance <= std::min(kept, position); distance++) {
        const float* before = ring + (position - distance) % kept * channels;
        const float* tap = taps.as<float>() + (kept - distance) * channels;
        for (int64_t at = begin; at < end; at++) output[at] += before[at] * tap[at];
      }
      if (kept) std::copy(input + begin, input + end, ring + position % kept * channels + begin);
      position++;
    }
  });
  sequences.clear_padding(outputs);
  return nullptr;
}

// A state's columns do not meet, so a task takes as many as stay in the L1 cache.
constexpr int kColumnVectors = 4;
struct Columns {
  Floats vectors[kColumnVectors];

  static INLINE Columns read(const float* source, int64_t count) {
    Columns columns;
    UNROLL for (int v = 0; v < kColumnVectors; v++) columns.vectors[v] =
        load_up_to(source + v * kLanes, count - v * kLanes);
    return columns;
  }
  INLINE void write(float* target, int64_t count) const {
    UNROLL for (int v = 0; v < kColumnVectors; v++) {
      if (v * kLanes < count) store_up_to(target + v * kLanes, vectors[v], count - v * kLanes);
    }
  }
  INLINE void add(const Columns& other, float factor) {
    UNROLL for (int v = 0; v < kColumnVectors; v++) vectors[v] = multiply_add(other.vectors[v], factor, vectors[v]);
  }
  INLINE void scale(float factor) { UNROLL for (int v = 0; v < kColumnVectors; v++) vectors[v] *= factor; }
};

enum Rule { kDeltaRule, kMamba };

// Takes one token into the state, and returns its output.
template <Rule rule>
INLINE Columns advance(Columns* state, int64_t rows, const float* query, const float* key, Columns change, float decay,
                       float strength) {
  if constexpr (rule == kDeltaRule) {
    Columns expected = {};
    for (int64_t row = 0; row < rows; row++) expected.add(state[row], key[row]);
    change.add(expected, -decay);
  }
  change.scale(strength);
  Columns output = {};
  for (int64_t row = 0; row < rows; row++) {
    Columns updated = state[row];
    updated.scale(decay);
    updated.add(change, key[row]);
    output.add(updated, query[row]);
    state[row] = updated;
  }
  return output;
}

template <Rule rule>
Problem recur(Call call) {
  Array states = call.argument(), queries = call.argument(), keys = call.argument(), values = call.argument();
  Array log_decays = call.argument(), strengths = call.argument(), outputs = call.result();
  const float* skips = rule == kMamba ? call.argument().as<float>() : nullptr;
  Sequences sequences(call);
  int64_t key_heads = keys.dim(1), key_dim = keys.dim(2), heads = values.dim(1), value_dim = values.dim(2);
  int64_t pieces = divide_up(value_dim, kColumnVectors * kLanes);
  Scratch<Columns> workspaces(num_threads() * key_dim);
  if (!workspaces) return kOutOfMemory;
  in_parallel(sequences.count * heads * pieces, [&](int64_t task, int thread) {
    int64_t sequence = task / pieces / heads, head = task / pieces % heads;
    int64_t column = task % pieces * kColumnVectors * kLanes, left = value_dim - column;
    float* stored = sequences.state_of(sequence, states) + head * key_dim * value_dim + column;
    Columns* state = workspaces + thread * key_dim;
    bool has_past = sequences.first_position(sequence) > 0;
    for (int64_t row = 0; row < key_dim; row++) {
      state[row] = has_past ? Columns::read(stored + row * value_dim, left) : Columns{};
    }
    for (int64_t token = sequences.first_token(sequence); token < sequences.first_token(sequence + 1); token++) {
      int64_t own = token * heads + head, shared = (token * key_heads + head / (heads / key_heads)) * key_dim;
      Columns value = Columns::read(values.as<float>() + own * value_dim + column, left);
      float decay = exponential(log_decays.as<float>()[own])[0], strength = strengths.as<float>()[own];
      Columns output = advance<rule>(state, key_dim, queries.as<float>() + shared, keys.as<float>() + shared, value,
                                     decay, strength);
      if constexpr (rule == kMamba) output.add(value, skips[head]);
      output.write(outputs.as<float>() + own * value_dim + column, left);
    }
    for (int64_t row = 0; row < key_dim; row++) state[row].write(stored + row * value_dim, left);
  });
  sequences.clear_padding(outputs);
  return nullptr;
}

Problem delta_rule(Call call) { return recur<kDeltaRule>(call); }
Problem mamba(Call call) { return recur<kMamba>(call); }

}  // namespace

EXPORT_KERNEL(convolve)
EXPORT_KERNEL(delta_rule)
EXPORT_KERNEL(mamba)
