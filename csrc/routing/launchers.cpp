#include "grouped_gemm/runtime/arguments.hpp"
#include "routing/router.hpp"
#include "routing/routing.hpp"

namespace grouped_gemm::routing {
namespace {

size_t sort_bytes(const Step& step) {
  return sort_scratch_bytes(step, step.tensor("slots").columns, step.tensor("sizes").columns);
}

void sort_slots(const Step& step) {
  sort(step,
       {step.tensor("ids"), step.tensor("weights"), step.tensor("slots"), step.tensor("rows"),
        step.tensor("sizes"), step.tensor("row_weights")},
       step.scratch);
}

template <void (*function)(const Queue&, const Move&)>
void move(const Step& step) {
  function(step, {step.tensor("tokens"), step.tensor("sorted"), step.tensor("rows"),
                  step.tensor("weights"), step.number("by_row") != 0});
}

void activate_rows(const Step& step) {
  activate(step, activation_of(step), step.tensor("pre"), step.tensor("row_weights"),
           step.tensor("out"));
}

Stack partial_sums(const Step& step) {
  if (!step.has("grad_weights")) return {nullptr, DType::kFloat32, 1, 0, 0};
  const Stack grad = step.tensor("grad");
  const int64_t parts = divide_up(grad.columns, kPartFeatures);
  return {step.scratch.data, DType::kFloat32, 1, parts, grad.rows, 0, grad.rows, 1};
}

size_t partial_bytes(const Step& step) {
  const Stack sums = partial_sums(step);
  return sums.rows * sums.columns * sizeof(float);
}

void differentiate_rows(const Step& step) {
  const Stack sums = partial_sums(step);
  differentiate(step, activation_of(step),
                {step.tensor("grad"), step.tensor("pre"), step.tensor("row_weights"),
                 step.tensor("out"), step.tensor("scaled"), sums});
  if (!step.has("grad_weights")) return;
  sum_parts(step, sums, step.tensor("addend"), step.tensor("rows"), step.tensor("grad_weights"));
}

template <class T>
T* data(const Step& step, std::string_view name) {
  return static_cast<T*>(step.tensor(name).data);
}

Router router_of(const Step& step) {
  auto integer = [&](std::string_view name) { return static_cast<int>(step.number(name)); };
  const Stack logits = step.tensor("logits");
  const bool tallies = step.has("shares") || step.has("squares");
  return {data<float>(step, "logits"),
          static_cast<int>(logits.rows),
          tallies ? static_cast<int>(step.counts.rows) : 1,
          static_cast<int>(logits.columns),
          static_cast<Score>(integer("score")),
          integer("renormalize") != 0,
          static_cast<float>(step.number("scale")),
          integer("top_k"),
          integer("num_groups"),
          integer("top_groups"),
          integer("group_top_k"),
          data<int64_t>(step, "ids"),
          data<float>(step, "weights"),
          data<float>(step, "scores"),
          data<float>(step, "shares"),
          data<float>(step, "squares")};
}

size_t route_bytes(const Step& step) {
  return step.has("shares") ? route_scratch_bytes(router_of(step)) : 0;
}

void route_tokens(const Step& step) {
  const Stack given = step.tensor("given");
  route(step, router_of(step),
        {data<float>(step, "bias"),
         data<int8_t>(step, "padding"),
         {given.data, given.dtype == DType::kInt64},
         data<int64_t>(step, "counts"),
         data<int64_t>(step, "tokens")},
        static_cast<float*>(step.scratch.data));
}

void differentiate_route(const Step& step) {
  route_gradient(step, router_of(step), data<float>(step, "out"));
}

}  // namespace
}  // namespace grouped_gemm::routing

grouped_gemm::Launchers grouped_gemm::routing_launchers() {
  using namespace routing;
  const std::string moves = "tokens sorted rows ";
  const std::string router =
      "logits ids #score [#renormalize] #scale #top_k #num_groups #top_groups #group_top_k ";
  return {{"sort", {sort_slots, "ids slots rows sizes [weights row_weights]", sort_bytes}},
          {"gather", {move<gather>, moves + "[weights]"}},
          {"combine", {move<combine>, moves + "[weights] [#by_row]"}},
          {"dots", {move<dots>, moves + "weights"}},
          {"activate", {activate_rows, takes::kActivation + "pre [row_weights] out"}},
          {"differentiate", {differentiate_rows, takes::kDerivative + "grad out", partial_bytes}},
          {"route",
           {route_tokens,
            router + "weights scores [bias] [padding] [given] [shares squares counts tokens]",
            route_bytes}},
          {"route_gradient",
           {differentiate_route, router + "[weights] [scores] [shares] [squares] out"}}};
}
