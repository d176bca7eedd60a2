// The small operations between matmuls, each of which treats every row by itself. XLA has them all, but rounds them
// differently for different numbers of rows.

#include <cmath>

#include "call.h"
#include "threads.h"

namespace {

// Residuals are added before it and biases after, unless they are empty.
Problem norm(Call call) {
  Array inputs = call.argument(), residuals = call.argument(), scales = call.argument(), biases = call.argument();
  Array outputs = call.result();
  bool has_residuals = residuals.size(), has_biases = biases.size();
  int64_t size = inputs.dim(-1);
  float epsilon = call.real("epsilon");
  bool subtracts_mean = call.integer("subtracts_mean");
  for_each_row(inputs.size() / size, size, [&](int64_t row) {
    const float* source = inputs.as<float>() + row * size;
    float* target = outputs.as<float>() + row * size;
    if (has_residuals) {
      const float* residual = residuals.as<float>() + row * size;
      for (int64_t at = 0; at < size; at += kLanes) {
        store_up_to(target + at, load_up_to(residual + at, size - at) + load_up_to(source + at, size - at), size - at);
      }
      source = target;
    }
    Floats sums = 0, squares = 0;
    for (int64_t at = 0; subtracts_mean && at < size; at += kLanes) sums += load_up_to(source + at, size - at);
    float mean = total(sums) / size;
    for (int64_t at = 0; at < size; at += kLanes) {
      Floats some = load_up_to(source + at, size - at, mean) - mean;
      squares = multiply_add(some, some, squares);
      int64_t in_next_row = (row + 1) * size + at;
      __builtin_prefetch(inputs.as<float>() + in_next_row);
      __builtin_prefetch(outputs.as<float>() + in_next_row, 1);
      if (has_residuals) __builtin_prefetch(residuals.as<float>() + in_next_row);
    }
    float factor = 1 / sqrtf(total(squares) / size + epsilon);
    for (int64_t at = 0; at < size; at += kLanes) {
      Floats some = (load_up_to(source + at, size - at) - mean) * factor;
      some *= load_up_to(scales.as<float>() + at, size - at);
      if (has_biases) some += load_up_to(biases.as<float>() + at, size - at);
      store_up_to(target + at, some, size - at);
    }
  });
  return nullptr;
}

Problem rope_angles(Call call) {
  Array positions = call.argument(), frequencies = call.argument(), cosines = call.result(), sines = call.result();
  int64_t pairs = frequencies.size();
  float magnitude = call.real("magnitude");
  for_each_row(positions.size(), 16 * pairs, [&](int64_t token) {
    for (int64_t pair = 0; pair < pairs; pair++) {
      float angle = positions.as<int32_t>()[token] * frequencies.as<float>()[pair];
      cosines.as<float>()[token * pairs + pair] = cosf(angle) * magnitude;
      sines.as<float>()[token * pairs + pair] = sinf(angle) * magnitude;
    }
  });
  return nullptr;
}

Problem rotate(Call call) {
  Array inputs = call.argument(), cosines = call.argument(), sines = call.argument(), outputs = call.result();
  int64_t heads = inputs.dim(1), size = inputs.dim(2), pairs = cosines.dim(-1);
  bool interleaved = call.integer("interleaved");
  for_each_row(inputs.dim(0), heads * size, [&](int64_t token) {
    const float* cosine = cosines.as<float>() + token * pairs;
    const float* sine = sines.as<float>() + token * pairs;
    for (int64_t head = token * heads; head < (token + 1) * heads; head++) {
      const float* source = inputs.as<float>() + head * size;
      float* __restrict target = outputs.as<float>() + head * size;
      auto turn = [&](int64_t pair, float first, float second) {
        target[pair] = first * cosine[pair] - second * sine[pair];
        target[pairs + pair] = second * cosine[pair] + first * sine[pair];
      };
      if (interleaved) {
        for (int64_t pair = 0; pair < pairs; pair++) turn(pair, source[2 * pair], source[2 * pair + 1]);
      } else {
        for (int64_t pair = 0; pair < pairs; pair++) turn(pair, source[pair], source[pairs + pair]);
      }
      std::copy(source + 2 * pairs, source + size, target + 2 * pairs);
    }
  });
  return nullptr;
}

// The best experts first, and the lower number in a tie. A row with a NaN gets real experts, and NaN for weights.
Problem route(Call call) {
  Array logits = call.argument(), all_weights = call.result(), all_chosen = call.result();
  int64_t experts = logits.dim(1), active = all_chosen.dim(1);
  bool renormalised = call.integer("renormalised");
  for_each_row(logits.dim(0), experts * active, [&](int64_t token) {
    const float* scores = logits.as<float>() + token * experts;
    float* weights = all_weights.as<float>() + token * active;
    int32_t* chosen = all_chosen.as<int32_t>() + token * active;
    for (int32_t expert = 0; expert < experts; expert++) {
      int64_t place = std::min<int64_t>(expert, active);
      for (; place > 0 && scores[expert] > scores[chosen[place - 1]]; place--) {
        if (place < active) chosen[place] = chosen[place - 1];
      }
      if (place < active) chosen[place] = expert;
    }
    float peak = scores[chosen[0]], of_chosen = 0;
    Floats of_all = 0;
    for (int64_t at = 0; at < experts; at += kLanes) {
      of_all += exponential(load_up_to(scores + at, experts - at, -kInfinity) - peak);
    }
    for (int64_t place = 0; place < active; place++) {
      weights[place] = exponential(scores[chosen[place]] - peak)[0] / total(of_all);
      of_chosen += weights[place];
    }
    for (int64_t place = 0; renormalised && place < active; place++) weights[place] /= of_chosen;
  });
  return nullptr;
}

Problem weighted_sum(Call call) {
  Array terms = call.argument(), weights = call.argument(), outputs = call.result();
  int64_t count = terms.dim(1), size = terms.dim(2);
  for_each_row(terms.dim(0), count * size, [&](int64_t token) {
    for (int64_t at = 0; at < size; at += kLanes) {
      Floats sum = 0;
      for (int64_t term = token * count; term < (token + 1) * count; term++) {
        sum = multiply_add(load_up_to(terms.as<float>() + term * size + at, size - at), weights.as<float>()[term], sum);
      }
      store_up_to(outputs.as<float>() + token * size + at, sum, size - at);
    }
  });
  return nullptr;
}

template <class T>
INLINE float dot(const T* weights, const float* inputs, int64_t size) {
  Floats sums = 0;
  int64_t at = 0;
  for (; at + kLanes <= size; at += kLanes) sums = multiply_add(widen(weights + at), load<Floats>(inputs + at), sums);
  if (at < size) {
    T rest[kLanes] = {};
    std::copy(weights + at, weights + size, rest);
    sums = multiply_add(widen(rest), load_up_to(inputs + at, size - at), sums);
  }
  return total(sums);
}

// Each token goes down and up through the adapter in its own slot, or gets zeros if that is -1.
Problem low_rank(Call call) {
  Array inputs = call.argument(), downs = call.argument(), ups = call.argument();
  int64_t entry = call.scalar_argument();
  Array slots = call.argument(), modules = call.argument(), outputs = call.result();
  int64_t size = inputs.dim(1), width = outputs.dim(1), ranks = downs.dim(2), rank = ups.dim(3);
  Scratch<float> all_narrow(inputs.dim(0) * ranks);
  if (!all_narrow) return kOutOfMemory;
  with_float_type(downs.type(), [&]<class T>() {
    for_each_row(inputs.dim(0), size * ranks, [&](int64_t token) {
      int64_t slot = slots.as<int32_t>()[token];
      float* target = outputs.as<float>() + token * width;
      if (slot < 0 || slot >= downs.dim(1)) return std::fill(target, target + width, 0);
      const T* down = downs.as<T>() + (entry * downs.dim(1) + slot) * ranks * size;
      const T* up = ups.as<T>() + (entry * ups.dim(1) + slot) * width * rank;
      float* narrow = all_narrow + token * ranks;
      for (int64_t row = 0; row < ranks; row++)
        narrow[row] = dot(down + row * size, inputs.as<float>() + token * size, size);
      for (int64_t row = 0; row < width; row++) {
        target[row] = dot(up + row * rank, narrow + modules.as<int32_t>()[row] * rank, rank);
      }
    });
  });
  return nullptr;
}

}  // namespace

EXPORT_KERNEL(norm)
EXPORT_KERNEL(rope_angles)
EXPORT_KERNEL(rotate)
EXPORT_KERNEL(route)
EXPORT_KERNEL(weighted_sum)
EXPORT_KERNEL(low_rank)
