// What XLA hands to a kernel. This uses the FFI's C interface, because its C++ one needs the C++ runtime library,
// which zig would spend over a minute building at each fresh install.
#pragma once

#include <cstdlib>
#include <cstring>
#include <string_view>

#include "simd.h"
#include "xla/ffi/api/c_api.h"

// A dense array, last axis first in memory.
class Array {
 public:
  explicit Array(void* buffer) : buffer_(*static_cast<XLA_FFI_Buffer*>(buffer)) {}

  template <class T>
  T* as() const {
    return static_cast<T*>(buffer_.data);
  }
  XLA_FFI_DataType type() const { return buffer_.dtype; }
  // A negative axis counts from the last.
  int64_t dim(int axis) const { return buffer_.dims[axis < 0 ? buffer_.rank + axis : axis]; }
  int64_t size() const {
    int64_t product = 1;
    for (int axis = 0; axis < buffer_.rank; axis++) product *= dim(axis);
    return product;
  }

 private:
  const XLA_FFI_Buffer& buffer_;
};

class Call {
 public:
  explicit Call(XLA_FFI_CallFrame* frame) : frame_(frame) {}

  // The next one, in the order in which Python passed them.
  Array argument() { return Array(frame_->args.args[arguments_read_++]); }
  Array result() { return Array(frame_->rets.rets[results_read_++]); }
  int32_t scalar_argument() { return *argument().as<int32_t>(); }

  int64_t integer(std::string_view name) const { return *static_cast<int64_t*>(attribute<XLA_FFI_Scalar>(name).value); }
  float real(std::string_view name) const { return *static_cast<double*>(attribute<XLA_FFI_Scalar>(name).value); }
  std::string_view text(std::string_view name) const { return view(attribute<XLA_FFI_ByteSpan>(name)); }

 private:
  static std::string_view view(const XLA_FFI_ByteSpan& span) { return {span.ptr, span.len}; }

  template <class T>
  const T& attribute(std::string_view name) const {
    for (int place = 0; place < frame_->attrs.size; place++) {
      if (view(*frame_->attrs.names[place]) == name) return *static_cast<T*>(frame_->attrs.attrs[place]);
    }
    abort();
  }

  XLA_FFI_CallFrame* frame_;
  int arguments_read_ = 0, results_read_ = 0;
};

// What went wrong, or null. The core recognises a lack of memory by these words.
using Problem = const char*;
constexpr Problem kOutOfMemory = "A CPU kernel ran out of memory.";

// Unwritten memory that lasts for one call. It is null if there was none to be had.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : data_(static_cast<T*>(aligned_alloc(kCacheLine, round_up(count * sizeof(T) + !count, kCacheLine)))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(data_); }
  operator T*() const { return data_; }

 private:
  T* data_;
};

// Calls `visit.operator()<T>()` with the element type of an array of floats.
template <class Visit>
auto with_float_type(XLA_FFI_DataType type, Visit visit) {
  if (type == XLA_FFI_DataType_BF16) return visit.template operator()<BFloat16>();
  if (type == XLA_FFI_DataType_F16) return visit.template operator()<Float16>();
  return visit.template operator()<float>();
}

inline XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, Problem (*kernel)(Call)) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    metadata->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
    return nullptr;
  }
  Problem problem = kernel(Call(frame));
  if (!problem) return nullptr;
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, problem,
                                     XLA_FFI_Error_Code_INTERNAL};
  return frame->api->XLA_FFI_Error_Create(&error);
}

// Exports `Problem name(Call)` as the handler jaxserve_name.
#define EXPORT_KERNEL(name)                                                                            \
  extern "C" [[gnu::visibility("default")]] XLA_FFI_Error* jaxserve_##name(XLA_FFI_CallFrame* frame) { \
    return handle(frame, name);                                                                        \
  }
