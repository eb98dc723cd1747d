// A run of a plan's launches, made once and run many times. It holds no address and no row count.
// Python builds it in grouped_gemm/backends/_program.py.
#pragma once

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm {

template <class Enum, size_t N>
Enum from_name(const char* const (&names)[N], std::string_view name) {
  const auto found = std::find(names, names + N, name);
  if (found == names + N) throw std::logic_error("the kernels do not know " + std::string(name));
  return static_cast<Enum>(found - names);
}

// What changes from call to call, besides the addresses.
struct Counts {
  int64_t tokens, rows;
};

// fixed + per_token * tokens + per_row * rows.
struct Size {
  int64_t fixed = 1, per_token = 0, per_row = 0;

  int64_t operator()(const Counts& counts) const {
    return fixed + per_token * counts.tokens + per_row * counts.rows;
  }
};

// A Stack that lies in one of the call's buffers. The offset and the strides count elements.
struct View {
  int buffer;
  DType dtype;
  int64_t offset;
  Size shape[3];
  int64_t strides[3];
};

using Arguments = std::map<std::string, std::variant<View, double, std::string>, std::less<>>;

// One launch's arguments in one call. An optional one that is absent reads as null, zero or empty.
struct Step : Queue {
  const Arguments& arguments;
  Counts counts;
  const uintptr_t* addresses;  // by buffer; null while the scratch is being measured
  Stack scratch;               // bytes that are the launch's own
  Counters* counters;

  bool has(std::string_view name) const { return arguments.find(name) != arguments.end(); }
  Stack tensor(std::string_view name) const;
  double number(std::string_view name) const;
  std::string_view text(std::string_view name) const;
};

struct Launcher {
  void (*launch)(const Step&);
  // Its arguments' names, as in "a #top_k $format [bias] [slots #top_k]". # marks a number and $ a
  // text. What is in one pair of brackets is given all together, or not at all.
  std::string takes;
  size_t (*scratch_bytes)(const Step&) = nullptr;
  bool (*takes_counter)(const Step&) = nullptr;

  // Throws unless those are what it takes.
  void check(const std::string& name, const Arguments& arguments) const;
};

struct Launch {
  Launcher launcher;
  Arguments arguments;
};

// A buffer that lives only within the program. Those of one region are never in use at once.
struct Temporary {
  int buffer, region;
  Size bytes;
};

class Program {
 public:
  Program(std::vector<Launch> launches, std::vector<Temporary> temporaries);

  // For the counters, the temporaries, and the launches' own scratch. Often it is 0.
  size_t scratch_bytes(const Queue& queue, const Counts& counts) const;

  // `addresses` has an entry for each buffer. Those of the temporaries are ignored.
  void run(const Queue& queue, const Counts& counts, std::vector<uintptr_t> addresses,
           uintptr_t scratch, size_t bytes) const;

 private:
  // Where each region starts, and last where they end.
  std::vector<size_t> place_regions(const Counts& counts) const;

  std::vector<Launch> launches_;
  std::vector<Temporary> temporaries_;
  int regions_ = 0;
};

}  // namespace grouped_gemm
