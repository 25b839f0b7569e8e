#include "trip.h"

#include <algorithm>

namespace test {
namespace {

Batch blank_rows(const moekern_exchange_options &options, size_t rows) {
  return {.input =
              Table(options.payload != 0 ? options.payload : options.dtype, rows, options.hidden),
          .ids = Table(kI32, rows, options.top_k),
          .weights = Table(kF32, rows, options.top_k),
          .input_scales =
              options.payload_scales > 0 ? Table(kF32, rows, options.payload_scales) : Table{}};
}

} // namespace

Trip::Trip(const Rank &rank, const moekern_exchange_options &options, Indices counts, Load load,
           size_t room, size_t identity_experts)
    : received(blank_rows(options, room)), received_counts(kI32, 1, options.ranks),
      output(options.dtype, counts[rank.index], options.hidden), rank_(rank), options_(options) {
  Random random(text("trip ", static_cast<int>(load), " ", counts.back()));
  for (const size_t tokens : counts) {
    const Shape shape{tokens, options.experts + identity_experts, options.top_k, options.hidden};
    Batch &batch = batches_.emplace_back(
        batch_with_ids(random, shape, kBf16, load, tokens % 2 == 0 ? kI32 : kI64));
    batch.input = normal_table(random, received.input.dtype, tokens, options.hidden);
    if (options.payload_scales > 0) {
      batch.input_scales = scale_table(random, tokens, options.payload_scales, 1);
    }
    route_rows_.push_back(normal_table(random, options.dtype, shape.routes(), options.hidden));
  }
  const Batch &own = batches_[rank.index];
  own_terms_ = {route_rows_[rank.index], own.weights, own.ids, options.experts, identity_experts};
  if (identity_experts > 0) {
    own_terms_.identity_input = normal_table(random, output.dtype, output.rows, output.cols);
    own_terms_.shared = normal_table(random, output.dtype, output.rows, output.cols);
    own_terms_.shared_weights = scale_table(random, 1, output.rows, 1);
  }
}

size_t Trip::owner(size_t sender, size_t token, size_t slot) const {
  const double id = batches_[sender].ids.at(token, slot);
  return id >= 0 && id < static_cast<double>(options_.experts)
             ? static_cast<size_t>(id) / (options_.experts / options_.ranks)
             : options_.ranks;
}

std::vector<Trip::Arrival> Trip::arrivals() const {
  std::vector<Arrival> all;
  for (size_t sender = 0; sender < options_.ranks; ++sender) {
    for (size_t token = 0; token < batches_[sender].ids.rows; ++token) {
      if (std::ranges::any_of(range(0, options_.top_k), [&](size_t slot) {
            return owner(sender, token, slot) == rank_.index;
          })) {
        all.push_back({sender, token});
      }
    }
  }
  return all;
}

Ending Trip::dispatch(const Exchange &exchange) {
  const Batch &own = batches_[rank_.index];
  Frame frame(rank_.device, rank_.index % 2 == 1);
  const moekern_dispatch_args args{sizeof args,
                                   frame.in(own.input, Padding::wide),
                                   frame.in(own.input_scales),
                                   frame.in(own.ids),
                                   frame.in(own.weights),
                                   frame.out(received.input, Padding::wide),
                                   frame.out(received.input_scales),
                                   frame.out(received.ids),
                                   frame.out(received.weights),
                                   flat(frame.out(received_counts))};
  Ending ending = exchange.step(moekern_exchange_dispatch, exchange.handle, &args);
  frame.finish(rank_.stream);
  return ending;
}

void Trip::check_received() const {
  const size_t rows = received.ids.rows;
  const size_t top_k = options_.top_k;
  const size_t first_expert = rank_.index * options_.experts / options_.ranks;
  Batch want = blank_rows(options_, rows);
  want.ids = Table(kI32, rows, top_k, Values(rows * top_k, -1));
  want.weights = Table(kF32, rows, top_k, Values(rows * top_k, 0));
  Values counts(options_.ranks);
  for (size_t row = 0; const auto [sender, token] : arrivals()) {
    const Batch &batch = batches_[sender];
    want.input.set_raw(row, batch.input.raw(token));
    if (want.input_scales.present()) {
      want.input_scales.set_raw(row, batch.input_scales.raw(token));
    }
    for (size_t slot = 0; slot < top_k; ++slot) {
      if (owner(sender, token, slot) == rank_.index) {
        want.ids.set(row, slot, batch.ids.at(token, slot) - static_cast<double>(first_expert));
        want.weights.set(row, slot, batch.weights.at(token, slot));
      }
    }
    ++counts[sender];
    ++row;
  }
  require(received_counts.values() == counts, "the counts are those of the rows from each rank");
  require(same_bits("ids", received.ids, want.ids), "dispatch");
  require(same_bits("weights", received.weights, want.weights), "dispatch");
  require(same_bits("payloads", received.input, want.input), "dispatch");
  require(received.input_scales.bytes == want.input_scales.bytes, "the scales came with them");
}

// A lean result is the row of the first of the token's routes here. All other rows are poison.
Table Trip::results() const {
  const size_t top_k = options_.top_k;
  const bool lean = options_.mode == MOEKERN_EXCHANGE_LEAN;
  Table rows(options_.dtype, received.ids.rows * (lean ? 1 : top_k), options_.hidden);
  for (size_t row = 0; const auto [sender, token] : arrivals()) {
    for (size_t slot = top_k; slot-- > 0;) {
      if (owner(sender, token, slot) == rank_.index) {
        rows.set_raw(lean ? row : row * top_k + slot,
                     route_rows_[sender].raw(token * top_k + slot));
      }
    }
    ++row;
  }
  return rows;
}

Ending Trip::combine(const Exchange &exchange) {
  const Table input = results();
  Frame frame(rank_.device, rank_.index % 2 == 1);
  auto args = sized<moekern_combine_args>();
  args.input = frame.in(input, Padding::wide);
  args.weights = frame.in(own_terms_.weights);
  args.output = frame.out(output, Padding::wide);
  if (own_terms_.identity_experts > 0) {
    args.ids = frame.in(own_terms_.ids);
    args.experts = own_terms_.experts;
    args.identity_experts = own_terms_.identity_experts;
    args.identity_input = frame.in(own_terms_.identity_input, Padding::wide);
    args.shared = frame.in(own_terms_.shared, Padding::wide);
    args.shared_weights = flat(frame.in(own_terms_.shared_weights));
  }
  Ending ending = exchange.step(moekern_exchange_combine, exchange.handle, &args);
  frame.finish(rank_.stream);
  return ending;
}

// What moekern_combine gives on one rank.
Table Trip::expected_output() const {
  Terms terms = own_terms_;
  for (size_t token = 0; token < output.rows && options_.mode == MOEKERN_EXCHANGE_LEAN; ++token) {
    std::vector<bool> seen(options_.ranks);
    for (size_t slot = 0; slot < options_.top_k; ++slot) {
      if (const size_t rank = owner(rank_.index, token, slot); rank < options_.ranks) {
        terms.weights.set(token, slot, 1);
        terms.ids.set(token, slot, seen[rank] ? -1 : 0);
        seen[rank] = true;
      }
    }
  }
  return test::combine(rank_.device, terms);
}

void Trip::run(const Exchange &exchange) {
  require(dispatch(exchange), MOEKERN_STATUS_OK);
  check_received();
  require(combine(exchange), MOEKERN_STATUS_OK);
  require(same_bits("output", output, expected_output()), "combine");
}

} // namespace test
