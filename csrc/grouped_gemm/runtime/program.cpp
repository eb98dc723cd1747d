#include "grouped_gemm/runtime/program.hpp"

#include <numeric>
#include <set>
#include <sstream>

namespace grouped_gemm {
namespace {

constexpr size_t kRegionAlignment = 256;  // what cuBLASLt asks of its workspace
static_assert(Counters::kBytes % kRegionAlignment == 0);

template <class T>
const T* find(const Arguments& arguments, std::string_view name) {
  const auto found = arguments.find(name);
  return found == arguments.end() ? nullptr : &std::get<T>(found->second);
}

}  // namespace

void Launcher::check(const std::string& name, const Arguments& arguments) const {
  auto fail = [&](const char* fault, const std::string& argument) {
    throw std::logic_error("the launcher " + name + fault + argument);
  };
  std::set<std::string> known;
  std::istringstream words(takes);
  bool wanted = true;
  for (std::string word; words >> word;) {
    const bool opens = word.front() == '[', closes = word.back() == ']';
    word = word.substr(opens, word.size() - opens - closes);
    const size_t kind = word[0] == '#' ? 1 : word[0] == '$' ? 2 : 0;  // its index in the variant
    word.erase(0, kind != 0);
    const auto found = arguments.find(word);
    const bool given = found != arguments.end();
    if (opens) wanted = given;
    if (wanted && !given) fail(" needs ", word);
    if (given && found->second.index() != kind) fail(" takes another kind of ", word);
    if (wanted) known.insert(word);
    if (closes) wanted = true;
  }
  for (const auto& [given, value] : arguments) {
    if (!known.count(given)) fail(" would ignore ", given);
  }
}

Stack Step::tensor(std::string_view name) const {
  const View* x = find<View>(arguments, name);
  if (!x) return {};
  const uintptr_t address = addresses ? addresses[x->buffer] + x->offset * size_of(x->dtype) : 0;
  return {reinterpret_cast<void*>(address),
          x->dtype,
          x->shape[0](counts),
          x->shape[1](counts),
          x->shape[2](counts),
          x->strides[0],
          x->strides[1],
          x->strides[2]};
}

double Step::number(std::string_view name) const {
  const double* value = find<double>(arguments, name);
  return value ? *value : 0;
}

std::string_view Step::text(std::string_view name) const {
  const std::string* value = find<std::string>(arguments, name);
  return value ? std::string_view(*value) : std::string_view();
}

Program::Program(std::vector<Launch> launches, std::vector<Temporary> temporaries)
    : launches_(std::move(launches)), temporaries_(std::move(temporaries)) {
  for (const Temporary& each : temporaries_) regions_ = std::max(regions_, each.region + 1);
}

std::vector<size_t> Program::place_regions(const Counts& counts) const {
  std::vector<size_t> starts(regions_ + 1);
  for (const Temporary& each : temporaries_) {
    const size_t units = (each.bytes(counts) + kRegionAlignment - 1) / kRegionAlignment;
    starts[each.region + 1] = std::max(starts[each.region + 1], units * kRegionAlignment);
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  return starts;
}

size_t Program::scratch_bytes(const Queue& queue, const Counts& counts) const {
  size_t own = 0;
  bool counts_tiles = false;
  for (const auto& [launcher, arguments] : launches_) {
    const Step step{queue, arguments, counts};
    if (launcher.scratch_bytes) own = std::max(own, launcher.scratch_bytes(step));
    counts_tiles = counts_tiles || (launcher.takes_counter && launcher.takes_counter(step));
  }
  const size_t bytes = place_regions(counts).back() + own;
  return bytes || counts_tiles ? Counters::kBytes + bytes : 0;
}

void Program::run(const Queue& queue, const Counts& counts, std::vector<uintptr_t> addresses,
                  uintptr_t scratch, size_t bytes) const {
  Counters counters(reinterpret_cast<void*>(scratch));
  if (bytes) scratch += Counters::kBytes, bytes -= Counters::kBytes;
  const std::vector<size_t> starts = place_regions(counts);
  for (const Temporary& each : temporaries_) addresses[each.buffer] = scratch + starts[each.region];
  Stack own{reinterpret_cast<void*>(scratch + starts.back()), DType::kUInt8};
  own.columns = bytes - starts.back();
  own.column_stride = 1;
  for (const auto& [launcher, arguments] : launches_) {
    launcher.launch({queue, arguments, counts, addresses.data(), own, &counters});
  }
}

}  // namespace grouped_gemm
