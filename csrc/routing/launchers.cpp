#include "grouped_gemm/runtime/arguments.hpp"
#include "routing/exchange.hpp"
#include "routing/router.hpp"
#include "routing/routing.hpp"

namespace grouped_gemm::routing {
namespace {

size_t sort_bytes(const Step& step) {
  const Stack ids = step.tensor("ids");
  return sort_scratch_bytes(step, ids.rows * ids.columns, step.tensor("sizes").columns);
}

void sort_slots(const Step& step) {
  sort(step,
       {step.tensor("ids"), step.tensor("weights"), step.tensor("slots"), step.tensor("rows"),
        step.tensor("sizes"), step.tensor("row_weights")},
       step.scratch, *step.counters);
}

template <void (*function)(const Queue&, const Move&)>
void move(const Step& step) {
  function(step, {step.tensor("tokens"), step.tensor("sorted"), step.tensor("rows"),
                  step.tensor("weights"), step.number("by_row") != 0,
                  step.number("spares_unused") != 0, step.has("scale") ? step.number("scale") : 1});
}

void activate_rows(const Step& step) {
  activate(step, activation_of(step), step.tensor("pre"), step.tensor("row_weights"),
           step.tensor("out"), used_of(step));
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
                 step.tensor("out"), step.tensor("scaled"), sums, used_of(step)});
  if (!step.has("grad_weights")) return;
  sum_parts(step, sums, step.tensor("addend"), step.tensor("rows"), step.tensor("grad_weights"));
}

template <class T>
T* data(const Step& step, std::string_view name) {
  return static_cast<T*>(step.tensor(name).data);
}

size_t thin_bytes(const Step& step) {
  const Stack ids = step.tensor("ids");
  return ids.rows * ids.columns * step.tensor("a").rows * sizeof(float);
}

void adapt_slots(const Step& step) {
  adapt(step, {step.tensor("x"), step.tensor("a"), step.tensor("b"), step.tensor("ids"),
               step.tensor("out"), data<int>(step, "rows"), step.number("has_tokens") != 0,
               static_cast<float>(step.number("scale")), static_cast<float*>(step.scratch.data)});
}

void spans(const Step& step) {
  find_spans(step, {step.tensor("sizes"), step.tensor("starts"), step.number("by_capacity") != 0,
                    static_cast<int>(step.counts.rows), data<int>(step, "spans"),
                    step.counts.rows ? data<int>(step, "used") : nullptr});
}

void widen(const Step& step) {
  widen_rows(step, step.tensor("a"), step.tensor("scales"), step.tensor("out"), used_of(step));
}

void order(const Step& step) {
  order_rows(step, step.tensor("a"), step.tensor("out"), used_of(step));
}

Inboxes inboxes_of(const Step& step) {
  return {data<int64_t>(step, "inboxes"), static_cast<int>(step.tensor("inboxes").columns),
          static_cast<int>(step.number("rank")), static_cast<int>(step.number("room"))};
}

Notes notes_of(const Step& step) {
  return {step.tensor("ids"), step.tensor("weights"), step.tensor("places"),
          data<int64_t>(step, "tag"), static_cast<int>(step.number("experts"))};
}

void send(const Step& step) { send_notes(step, inboxes_of(step), notes_of(step)); }

void read(const Step& step) {
  read_notes(step, inboxes_of(step), notes_of(step), data<int>(step, "heads"));
}

void push(const Step& step) {
  push_rows(step, inboxes_of(step), step.number("offset"), step.tensor("a"), step.tensor("places"));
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
  const std::string inboxes = "inboxes #rank #room places ";
  const std::string notes = inboxes + "ids weights tag #experts ";
  const std::string router =
      "logits ids #score [#renormalize] #scale #top_k #num_groups #top_groups #group_top_k ";
  return {{"sort", {sort_slots, "ids slots rows sizes [weights row_weights]", sort_bytes}},
          {"gather", {move<gather>, moves + "[weights] [#spares_unused]"}},
          {"combine", {move<combine>, moves + "[weights] [#by_row] [#scale]"}},
          {"dots", {move<dots>, moves + "weights"}},
          {"activate", {activate_rows, takes::kActivation + "pre [row_weights] [used] out"}},
          {"differentiate",
           {differentiate_rows, takes::kDerivative + "grad [used] out", partial_bytes}},
          {"adapt", {adapt_slots, "x a b ids [rows] [#has_tokens] #scale out", thin_bytes}},
          {"spans", {spans, "sizes [starts] [#by_capacity] [spans] [used]"}},
          {"fp8.widen_rows", {widen, "a scales [used] out"}},
          {"fp8.order_rows", {order, "a [used] out"}},
          {"send_notes", {send, notes}},
          {"read_notes", {read, notes + "[heads]"}},
          {"push_rows", {push, inboxes + "#offset a"}},
          {"route",
           {route_tokens,
            router + "weights scores [bias] [padding] [given] [shares squares counts tokens]",
            route_bytes}},
          {"route_gradient",
           {differentiate_route, router + "[weights] [scores] [shares] [squares] out"}}};
}
