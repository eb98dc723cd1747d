// How Python's tuples become our structs. See grouped_gemm/dispatch/_extension.py.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>
#include <vector>

#include "grouped_gemm/hopper.hpp"

namespace grouped_gemm {

// (address, type, shape, strides), or None.
using Tensor = std::tuple<uintptr_t, int, std::vector<int64_t>, std::vector<int64_t>>;

inline Stack to_stack(const std::optional<Tensor>& tensor) {
  if (!tensor) return {};
  const auto& [address, dtype, shape, strides] = *tensor;
  auto from_end = [](const std::vector<int64_t>& values, size_t i, int64_t missing) {
    return i < values.size() ? values[values.size() - 1 - i] : missing;
  };
  return {reinterpret_cast<void*>(address),
          static_cast<DType>(dtype),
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

inline hopper::Gather to_gather(const std::tuple<Stack, int, bool>& from) {
  return {std::get<0>(from), std::get<1>(from), std::get<2>(from)};
}

inline Activation to_activation(const std::tuple<int, int, float, float, float>& from) {
  const auto& [function, gate, alpha, limit, up_offset] = from;
  return {static_cast<Function>(function), static_cast<Gate>(gate), alpha, limit, up_offset};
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

namespace pybind11::detail {
template <>
struct type_caster<grouped_gemm::Stack> : grouped_gemm::Caster<grouped_gemm::to_stack> {};
template <>
struct type_caster<grouped_gemm::Queue> : grouped_gemm::Caster<grouped_gemm::to_queue> {};
template <>
struct type_caster<grouped_gemm::Problem> : grouped_gemm::Caster<grouped_gemm::to_problem> {};
template <>
struct type_caster<grouped_gemm::hopper::Gather> : grouped_gemm::Caster<grouped_gemm::to_gather> {};
template <>
struct type_caster<grouped_gemm::Activation> : grouped_gemm::Caster<grouped_gemm::to_activation> {};
}  // namespace pybind11::detail
