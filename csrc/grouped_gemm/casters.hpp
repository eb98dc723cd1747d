// How Python's tuples become our structs. See _program.py and vendor.py in grouped_gemm/backends.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>
#include <tuple>

#include "grouped_gemm/blaslt/blaslt.hpp"
#include "grouped_gemm/runtime/program.hpp"

namespace grouped_gemm {

inline Size to_size(const std::array<int64_t, 3>& from) { return {from[0], from[1], from[2]}; }

inline View to_view(const std::tuple<int, std::string, int64_t, std::array<Size, 3>,
                                     std::array<int64_t, 3>>& from) {
  const auto& [buffer, dtype, offset, shape, strides] = from;
  return {buffer,
          from_name<DType>(kDTypeNames, dtype),
          offset,
          {shape[0], shape[1], shape[2]},
          {strides[0], strides[1], strides[2]}};
}

inline Temporary to_temporary(const std::tuple<int, int, Size>& from) {
  return {std::get<0>(from), std::get<1>(from), std::get<2>(from)};
}

// (address, type, shape, strides) in three dimensions, or None.
inline Stack to_stack(const std::optional<std::tuple<uintptr_t, std::string, std::array<int64_t, 3>,
                                                     std::array<int64_t, 3>>>& from) {
  if (!from) return {};
  const auto& [address, dtype, shape, strides] = *from;
  return {reinterpret_cast<void*>(address),
          from_name<DType>(kDTypeNames, dtype),
          shape[0],
          shape[1],
          shape[2],
          strides[0],
          strides[1],
          strides[2]};
}

inline blaslt::Finish to_finish(
    const std::tuple<int, double, double, Stack, Stack, Stack, Stack, Stack>& from) {
  return std::apply([](const auto&... fields) { return blaslt::Finish{fields...}; }, from);
}

inline blaslt::Matmul to_matmul(const std::tuple<Stack, Stack, Stack, Stack, Stack, Stack,
                                                 blaslt::Finish, bool, int, std::string>& from) {
  const auto& [a, b, c, out, bias, aux, finish, tf32, algorithm, preferred] = from;
  return {a, b, c, out, bias, aux, finish, tf32, algorithm, preferred};
}

template <auto convert>
struct Caster;

template <class T, class From, T (*convert)(const From&)>
struct Caster<convert> {
  static constexpr auto name = pybind11::detail::const_name("tuple");
  template <class>
  using cast_op_type = T&;

  bool load(pybind11::handle source, bool implicit) {
    pybind11::detail::make_caster<From> from;
    if (!from.load(source, implicit)) return false;
    value = convert(pybind11::detail::cast_op<From>(std::move(from)));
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
GG_CAST(Size, to_size);
GG_CAST(View, to_view);
GG_CAST(Temporary, to_temporary);
GG_CAST(Stack, to_stack);
GG_CAST(blaslt::Finish, to_finish);
GG_CAST(blaslt::Matmul, to_matmul);
}  // namespace pybind11::detail
