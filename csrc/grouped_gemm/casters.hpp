// How Python's tuples become our structs. See grouped_gemm/dispatch/_extension.py.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <optional>
#include <tuple>

#include "grouped_gemm/blaslt.hpp"
#include "grouped_gemm/dense_mlp.hpp"
#include "grouped_gemm/hopper.hpp"

namespace grouped_gemm {

// (address, type, shape, strides), or None. pybind11's own casts would allocate for each.
inline Stack to_stack(const pybind11::handle& tensor) {
  if (tensor.is_none()) return {};
  auto item = [](pybind11::handle tuple, Py_ssize_t i) {
    PyObject* found = PyTuple_GetItem(tuple.ptr(), i);
    if (!found) throw pybind11::error_already_set();
    return pybind11::handle(found);
  };
  const pybind11::handle shape = item(tensor, 2), strides = item(tensor, 3);
  auto from_end = [&](pybind11::handle values, int i, int64_t missing) {
    const Py_ssize_t count = PyTuple_Size(values.ptr());
    return i < count ? item(values, count - 1 - i).cast<int64_t>() : missing;
  };
  return {reinterpret_cast<void*>(item(tensor, 0).cast<uintptr_t>()),
          static_cast<DType>(item(tensor, 1).cast<int>()),
          from_end(shape, 2, 1),
          from_end(shape, 1, 1),
          from_end(shape, 0, 1),
          from_end(strides, 2, 0),
          from_end(strides, 1, 0),
          from_end(strides, 0, 0)};
}

inline Queue to_queue(const std::tuple<int, uintptr_t>& from) {
  return {std::get<0>(from), reinterpret_cast<void*>(std::get<1>(from))};
}

inline Problem to_problem(
    const std::tuple<Queue, Stack, Stack, Stack, Stack, Stack, bool, bool, bool, uintptr_t>& from) {
  const auto& [queue, a, b, sizes, bias, out, trans_a, accumulate, tf32, scratch] = from;
  return {queue, a,       b,          sizes, bias,
          out,   trans_a, accumulate, tf32,  reinterpret_cast<void*>(scratch)};
}

inline Gather to_gather(const std::tuple<Stack, int, bool>& from) {
  return {std::get<0>(from), std::get<1>(from), std::get<2>(from)};
}

inline Activation to_activation(const std::tuple<int, int, float, float, float>& from) {
  const auto& [function, gate, alpha, limit, up_offset] = from;
  return {static_cast<Function>(function), static_cast<Gate>(gate), alpha, limit, up_offset};
}

inline QuantizedWeights to_weights(
    const std::tuple<Stack, Stack, Stack, int, int, int, int>& from) {
  const auto& [values, scales, zeros, features, depth, bits, group_shift] = from;
  return {static_cast<const char*>(values.data),
          static_cast<const float*>(scales.data),
          static_cast<const int8_t*>(zeros.data),
          static_cast<int>(values.count),
          features,
          depth,
          static_cast<int>(values.rows),
          static_cast<int>(values.columns * 4 / kPieceBytes),
          static_cast<int>(scales.columns / kStrip),
          bits,
          group_shift};
}

inline QuantizedProduct to_quantized(
    const std::tuple<QuantizedWeights, std::optional<Activation>, Stack>& from) {
  return {std::get<0>(from), std::get<1>(from), std::get<2>(from)};
}

inline blaslt::Finish to_finish(const std::tuple<int, double, double, Stack, Stack, Stack>& from) {
  const auto& [epilogue, alpha, beta, scale_a, scale_b, scale_out] = from;
  return {epilogue, alpha, beta, scale_a, scale_b, scale_out};
}

inline blaslt::Matmul to_matmul(const std::tuple<Stack, Stack, Stack, Stack, Stack, Stack,
                                                 blaslt::Finish, bool, int, std::string>& from) {
  const auto& [a, b, c, out, bias, aux, finish, tf32, algorithm, preferred] = from;
  return {a, b, c, out, bias, aux, finish, tf32, algorithm, preferred};
}

inline dense_mlp::Layer to_layer(
    const std::tuple<int, int64_t, int64_t, int64_t, int64_t, bool, bool, Activation>& from) {
  const auto& [dtype, rows, depth, outputs, intermediate, up_t, down_t, activation] = from;
  return {static_cast<DType>(dtype), rows, depth, outputs, intermediate, up_t, down_t, activation};
}

// For a struct of nothing but addresses.
template <class T>
T to_addresses(const std::array<uintptr_t, sizeof(T) / sizeof(void*)>& from) {
  T addresses;
  std::memcpy(&addresses, from.data(), sizeof(T));
  return addresses;
}

template <auto convert>
struct Caster;

template <class T, class From, T (*convert)(const From&)>
struct Caster<convert> {
  static constexpr auto name = pybind11::detail::const_name("tuple");
  template <class>
  using cast_op_type = T&;

  bool load(pybind11::handle source, bool) {
    value = convert(source.cast<From>());
    return true;
  }

  operator T&() { return value; }
  T value;
};

}  // namespace grouped_gemm

#define GG_CAST(Type, convert) \
  template <>                  \
  struct type_caster<grouped_gemm::Type> : grouped_gemm::Caster<grouped_gemm::convert> {}

namespace pybind11::detail {
GG_CAST(Stack, to_stack);
GG_CAST(Queue, to_queue);
GG_CAST(Problem, to_problem);
GG_CAST(Gather, to_gather);
GG_CAST(Activation, to_activation);
GG_CAST(QuantizedWeights, to_weights);
GG_CAST(QuantizedProduct, to_quantized);
GG_CAST(blaslt::Finish, to_finish);
GG_CAST(blaslt::Matmul, to_matmul);
GG_CAST(dense_mlp::Layer, to_layer);
GG_CAST(dense_mlp::Forward, to_addresses<grouped_gemm::dense_mlp::Forward>);
GG_CAST(dense_mlp::Backward, to_addresses<grouped_gemm::dense_mlp::Backward>);
}  // namespace pybind11::detail
