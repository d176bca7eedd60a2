// Activations and gates, as a kernel of their own and as the last step of a matmul.

#include "activations.h"

#include <cmath>

#include "call.h"
#include "threads.h"

namespace {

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

// Calls `visit` with the function of this kind, if there is one.
template <class Visit>
bool with_activation(std::string_view kind, Visit visit) {
  if (kind == "silu") {
    visit([](Floats x) { return x / (1.0f + exponential(-x)); });
  } else if (kind == "sigmoid") {
    visit([](Floats x) { return sigmoid(x); });
  } else if (kind == "tanh") {
    visit([](Floats x) { return hyperbolic_tangent(x); });
  } else if (kind == "exp") {
    visit([](Floats x) { return exponential(x); });
  } else if (kind == "gelu_tanh") {
    visit([](Floats x) { return x * sigmoid(1.59576912f * multiply_add(0.044715f * x * x, x, x)); });
  } else if (kind == "gelu") {
    visit([](Floats x) { return gelu(x); });
  } else if (kind == "softplus") {
    visit([](Floats x) { return at_least(x, 0.0f) + lane_by_lane(exponential(-absolute(x)), log1pf); });
  } else {
    return false;
  }
  return true;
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
  std::string_view kind = call.text("kind");
  if (kind == "clamped_swiglu") {
    return apply(inputs, outputs, [](Floats x, Floats up) {
      x = at_most(x, 7.0f);
      return x * sigmoid(1.702f * x) * (at_most(at_least(up, -7.0f), 7.0f) + 1.0f);
    });
  }
  auto times_up = [&](auto function) { apply(inputs, outputs, [&](Floats x, Floats up) { return function(x) * up; }); };
  return with_activation(kind, times_up) ? nullptr : kUnknownActivation;
}

template <class Function>
void activate_in_place(float* values, int64_t count) {
#pragma clang loop unroll_count(2)
  for (int64_t at = 0; at < count; at += kLanes) store(values + at, Function{}(load<Floats>(values + at)));
}

}  // namespace

ActivateInPlace find_activation(std::string_view kind) {
  ActivateInPlace found = nullptr;
  with_activation(kind, [&]<class Function>(Function) { found = activate_in_place<Function>; });
  return found;
}

EXPORT_KERNEL(activate)
