// The small operations between matmuls, each of which treats every row by itself. XLA has them all, but rounds them
// differently for different numbers of rows.

#include <cmath>

#include "call.h"
#include "threads.h"

namespace {

Problem norm(Call call) {
  Array inputs = call.argument(), scales = call.argument(), outputs = call.result();
  int64_t size = inputs.dim(-1);
  float epsilon = call.real("epsilon");
  bool subtracts_mean = call.integer("subtracts_mean");
  for_each_row(inputs.size() / size, size, [&](int64_t row) {
    const float* source = inputs.as<float>() + row * size;
    Floats sums = 0, squares = 0;
    for (int64_t at = 0; subtracts_mean && at < size; at += kLanes) sums += load_up_to(source + at, size - at);
    float mean = total(sums) / size;
    for (int64_t at = 0; at < size; at += kLanes) {
      Floats some = load_up_to(source + at, size - at, mean) - mean;
      squares = multiply_add(some, some, squares);
    }
    float factor = 1 / sqrtf(total(squares) / size + epsilon);
    for (int64_t at = 0; at < size; at += kLanes) {
      Floats some = (load_up_to(source + at, size - at) - mean) * factor;
      store_up_to(outputs.as<float>() + row * size + at, some * load_up_to(scales.as<float>() + at, size - at),
                  size - at);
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

template <class Function>
INLINE Floats lane_by_lane(Floats x, Function function) {
  for (int lane = 0; lane < kLanes; lane++) x[lane] = function(x[lane]);
  return x;
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
INLINE Floats gelu(Floats x) {
  Floats size = absolute(x), t = 1.0f / multiply_add(size, 0.2316419f, 1.0f);
  Floats series = 1.330274429f;
  UNROLL for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
    series = multiply_add(series, t, term);
  }
  Floats density = exponential(multiply_add(-0.5f * x, x, -0.918938533f));
  return multiply_add(-size * t * series, density, at_least(x, 0.0f));
}

// If a row of inputs is twice as long as one of outputs, its second half is `up`. Otherwise that is 1.
template <class Function>
Problem apply(Array inputs, Array outputs, Function function) {
  int64_t size = outputs.dim(-1), stride = inputs.dim(-1);
  for_each_row(outputs.size() / size, size, [&](int64_t row) {
    const float* source = inputs.as<float>() + row * stride;
    for (int64_t at = 0; at < size; at += kLanes) {
      Floats up = stride > size ? load_up_to(source + size + at, size - at) : Floats(1);
      store_up_to(outputs.as<float>() + row * size + at, function(load_up_to(source + at, size - at), up), size - at);
    }
  });
  return nullptr;
}

Problem activate(Call call) {
  Array inputs = call.argument(), outputs = call.result();
  auto times_up = [&](auto function) {
    return apply(inputs, outputs, [&](Floats x, Floats up) { return function(x) * up; });
  };
  std::string_view kind = call.text("kind");
  if (kind == "silu") return times_up([](Floats x) { return x / (1.0f + exponential(-x)); });
  if (kind == "sigmoid") return times_up([](Floats x) { return sigmoid(x); });
  if (kind == "tanh") return times_up([](Floats x) { return hyperbolic_tangent(x); });
  if (kind == "exp") return times_up([](Floats x) { return exponential(x); });
  if (kind == "gelu_tanh") {
    return times_up([](Floats x) { return x * sigmoid(1.59576912f * multiply_add(0.044715f * x * x, x, x)); });
  }
  if (kind == "gelu") return times_up([](Floats x) { return gelu(x); });
  if (kind == "softplus") {
    return times_up([](Floats x) { return at_least(x, 0.0f) + lane_by_lane(exponential(-absolute(x)), log1pf); });
  }
  if (kind == "clamped_swiglu") {
    return apply(inputs, outputs, [](Floats x, Floats up) {
      x = at_most(x, 7.0f);
      return x * sigmoid(1.702f * x) * (at_most(at_least(up, -7.0f), 7.0f) + 1.0f);
    });
  }
  return "The CPU kernels do not know this activation.";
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
EXPORT_KERNEL(activate)
EXPORT_KERNEL(route)
EXPORT_KERNEL(weighted_sum)
EXPORT_KERNEL(low_rank)
