// The activations that a matmul can apply to its outputs while they are still in the cache.
#pragma once

#include <cstdint>
#include <string_view>

// `count` is a whole number of vectors.
using ActivateInPlace = void (*)(float* values, int64_t count);

// Null for a kind that is not known. The bits are those of the kernel `activate`.
ActivateInPlace find_activation(std::string_view kind);

constexpr const char* kUnknownActivation = "The CPU kernels do not know this activation.";
