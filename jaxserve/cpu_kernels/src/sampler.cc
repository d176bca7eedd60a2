// From logits to tokens, a row at a time, as runtime/sampler.py defines it. A row pays only for the options it uses.

#include <cmath>

#include "call.h"
#include "threads.h"

namespace {

// These mirror sampler.ROW and the constants beside it.
struct Options {
  int32_t slot, position, target, alternatives, top_k, adjusts, may_stop_at, draft;
  uint32_t is_masked, lists_tokens, scoring, key_high, key_low;
  float temperature, top_p, min_p, presence, frequency, repetition;
};
constexpr int32_t kSample = -1, kNoScores = -1, kNoDraft = -1;
constexpr int32_t kStops = 2, kListed = 4, kGenerated = 8;
constexpr uint32_t kAfterMask = 1, kAfterAll = 2, kAsLogits = 4;
constexpr float kHuge = 1e30f;

// One row of numbers, padded to whole vectors.
struct Row {
  float* data;
  int64_t size;

  INLINE Floats at(int64_t first) const { return load<Floats>(data + first); }
  template <class Visit>
  INLINE void each(Visit visit) const {
    for (int32_t first = 0; first < size; first += kLanes) visit(first, at(first));
  }
  float peak() const {
    Floats peaks = -kInfinity;
    each([&](int32_t, Floats some) { peaks = at_least(peaks, some); });
    return greatest(peaks);
  }
};

// Copies the logits, with minus infinity for padding, and says whether they are all finite.
bool read_logits(const float* logits, Row row) {
  Floats zero_if_finite = 0;
  for (int64_t at = 0; at < row.size; at += kLanes) {
    zero_if_finite += load_up_to(logits + at, row.size - at) * 0.0f;
    store(row.data + at, load_up_to(logits + at, row.size - at, -kInfinity));
  }
  return total(zero_if_finite) == 0;
}

void adjust(Row row, const Options& options, const int32_t* history, const float* bias) {
  bool may_stop = options.position >= options.may_stop_at;
  for (int64_t token = 0; token < row.size; token++) {
    int32_t generated = history[token] / kGenerated;
    float logit = row.data[token] + bias[token];
    if (history[token] & ~(kStops | kListed))
      logit = logit > 0 ? logit / options.repetition : logit * options.repetition;
    logit -= generated * options.frequency + (generated > 0) * options.presence;
    row.data[token] = (history[token] & kStops) && !may_stop ? -kInfinity : std::clamp(logit, -kHuge, kHuge);
  }
}

void mask(Row row, const uint32_t* bits) {
  row.each([&](int32_t first, Floats some) {
    Words allowed = (Words(bits[first / 32] >> first % 32) >> bit_cast<Words>(lane_numbers())) & 1;
    store(row.data + first, allowed != 0 ? some : Floats(-kInfinity));
  });
}

int32_t best(Row row) {
  float peak = row.peak();
  int64_t first = 0;
  while (!any(row.at(first) == peak)) first += kLanes;
  return std::find(row.data + first, row.data + row.size, peak) - row.data;
}

// The highest floor such that the tokens at or above it have the `needed` weight. No score is above 0, and negative
// floats are ordered as their bits are, so bisecting the bits finds it exactly.
template <class Weight>
float floor_for(Row row, float lowest, float needed, Weight weight_at) {
  uint32_t shallow = 0, deep = bit_cast<uint32_t>(fabsf(lowest));
  while (shallow < deep) {
    uint32_t middle = shallow + (deep - shallow) / 2;
    float floor = -bit_cast<float>(middle);
    Floats sums = 0;
    row.each([&](int32_t first, Floats some) { sums += some >= floor ? weight_at(first) : Floats(0); });
    if (total(sums) >= needed) {
      deep = middle;
    } else {
      shallow = middle + 1;
    }
  }
  return -bit_cast<float>(deep);
}

template <class Bits>
INLINE Bits mix(Bits bits) {  // MurmurHash3's finaliser.
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  return bits ^ bits >> 16;
}

// The best score plus Gumbel noise is the least -log(1 - uniform) / weight. That is at least uniform / weight, so
// only the few tokens that might lead the race need a logarithm. For a row that is scored kAfterAll, it leaves the
// logits that it drew from.
int32_t draw(Row row, Row weights, const Options& options) {
  float peak = row.peak();
  row.each([&](int32_t first, Floats some) {
    Floats scaled = (some - peak) / options.temperature;
    store(row.data + first, scaled);
    store(weights.data + first, exponential(scaled));
  });
  float floor = std::max(logf(options.min_p), -88.0f);  // Below that, weights are 0.
  if (options.top_k > 0) floor = floor_for(row, floor, options.top_k, [](int32_t) { return Floats(1); });
  if (options.top_p < 1) {
    Floats sums = 0;
    row.each([&](int32_t first, Floats some) { sums += some >= floor ? weights.at(first) : Floats(0); });
    floor = floor_for(row, floor, options.top_p * total(sums), [&](int32_t first) { return weights.at(first); });
  }
  uint32_t low = mix(options.key_low ^ mix<uint32_t>(options.position));
  uint32_t high = mix(options.key_high + low);
  int32_t winner = 0;
  float least = kHuge;
  row.each([&](int32_t first, Floats some) {
    Words bits = mix(mix(bit_cast<Words>(lane_numbers() + first) ^ low) + high);
    Floats uniform = (convert<Floats>(bit_cast<Ints>(bits >> 1)) + 0.5f) * ((1 - 0x1p-23f) / 0x1p31f);
    Ints might_lead = some >= floor && uniform < least * weights.at(first);
    if (!any(might_lead)) return;
    for (int lane = 0; lane < kLanes; lane++) {
      float time = might_lead[lane] ? -log1pf(-uniform[lane]) / weights.data[first + lane] : kInfinity;
      if (time < least) winner = first + lane;
      least = std::min(least, time);
    }
  });
  if (options.scoring & kAfterAll) {
    if (options.min_p == 0 && options.top_k <= 0 && options.top_p >= 1) floor = -kInfinity;
    float lift = peak / options.temperature;
    row.each(
        [&](int32_t first, Floats some) { store(row.data + first, some >= floor ? some + lift : Floats(-kInfinity)); });
  }
  return winner;
}

// The token's logprob and rank, and then the logprobs and ids of the `count` best tokens. With a `history`, those are
// the best of the tokens that it lists.
void score(Row row, int32_t token, const int32_t* history, bool as_logits, int64_t count, float* logprobs,
           int32_t* ranking) {
  float peak = row.peak(), own = row.data[token];
  Floats sums = 0;
  Ints better = 0;
  row.each([&](int32_t, Floats some) {
    sums += exponential(some - peak);
    better -= some > own;
  });
  for (int64_t id = 0; history && id < row.size; id++) {
    if (!(history[id] & kListed)) row.data[id] = -kInfinity;
  }
  int32_t* top = ranking + 1;
  int64_t held = 0;
  auto is_better = [&](int32_t a, int32_t b) {
    return row.data[a] > row.data[b] || (row.data[a] == row.data[b] && a < b);
  };
  row.each([&](int32_t first, Floats some) {
    if (held == count && (!count || !any(some > row.data[top[0]]))) return;
    for (int32_t id = first; id < std::min<int64_t>(first + kLanes, row.size); id++) {  // A heap, with its worst first.
      if (held == count && !is_better(id, top[0])) continue;
      if (held == count) std::pop_heap(top, top + held--, is_better);
      top[held++] = id;
      std::push_heap(top, top + held, is_better);
    }
  });
  std::sort_heap(top, top + held, is_better);
  float normaliser = peak + logf(total(sums));
  ranking[0] = 1 + __builtin_reduce_add(better);
  auto reported = [&](float logit) { return as_logits ? logit : std::min(logit - normaliser, 0.0f); };
  logprobs[0] = reported(own);
  for (int64_t place = 0; place < held; place++) logprobs[1 + place] = reported(row.data[top[place]]);
}

Problem sample(Call call) {
  Array logits = call.argument(), packed = call.argument(), histories = call.argument(), biases = call.argument();
  Array masks = call.argument(), tokens = call.result(), all_logprobs = call.result(), all_rankings = call.result();
  if (packed.dim(1) * sizeof(int32_t) != sizeof(Options)) return "The CPU sampler's options are not sampler.ROW's.";
  int64_t vocab = logits.dim(1), padded = round_up(vocab, kCacheLine), width = all_logprobs.dim(1);
  Scratch<float> floats(num_threads() * 2 * padded);
  Scratch<int32_t> counts(num_threads() * padded);
  if (!floats || !counts) return kOutOfMemory;
  const Options* rows = packed.as<Options>();
  memset(all_logprobs.as<float>(), 0, all_logprobs.size() * sizeof(float));
  memset(all_rankings.as<int32_t>(), 0, all_rankings.size() * sizeof(int32_t));
  in_parallel(logits.dim(0), [&](int64_t number, int thread) {
    const Options& options = rows[number];
    const float* own_logits = logits.as<float>() + number * vocab;
    Row row = {floats + thread * 2 * padded, vocab}, weights = {row.data + padded, vocab};
    int32_t& token = tokens.as<int32_t>()[number];
    token = -1;
    if (!read_logits(own_logits, row)) return;
    token = std::clamp<int64_t>(options.target, 0, vocab - 1);
    int64_t offset = std::clamp<int64_t>(options.slot, 0, histories.dim(0) - 1) * vocab;
    const uint32_t* allowed = masks.as<uint32_t>() + number * masks.dim(1);
    bool samples = options.target == kSample;
    if (samples) {
      if (options.adjusts) {
        int32_t* history = counts + thread * padded;
        std::copy_n(histories.as<int32_t>() + offset, vocab, history);
        for (const Options* lead = rows; lead <= &options; lead++) {  // The drafts that lead up to this row.
          if (lead->slot == options.slot && lead->draft > kNoDraft && lead->draft < vocab)
            history[lead->draft] += kGenerated;
        }
        adjust(row, options, history, biases.as<float>() + offset);
      }
      if (options.is_masked) mask(row, allowed);
      token = options.temperature > 0 ? draw(row, weights, options) : best(row);
    }
    if (options.alternatives == kNoScores) return;
    if (!(samples && options.scoring & kAfterAll)) {
      read_logits(own_logits, row);
      if (samples && options.is_masked && options.scoring & kAfterMask) mask(row, allowed);
    }
    const int32_t* listing = samples && options.lists_tokens ? histories.as<int32_t>() + offset : nullptr;
    score(row, token, listing, options.scoring & kAsLogits, std::min<int64_t>(options.alternatives, width - 1),
          all_logprobs.as<float>() + number * width, all_rankings.as<int32_t>() + number * width);
  });
  return nullptr;
}

}  // namespace

EXPORT_KERNEL(sample)
