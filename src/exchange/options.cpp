#include "src/exchange/options.h"

#include "src/core/structs.h"
#include "src/core/tensors.h"

namespace moekern {
namespace {

constexpr Name kOptions = "options";
constexpr int kDefaultTimeoutMs = 30000;

DType read_dtype(int dtype, const Name &name, DTypes allowed) {
  if (!allowed.holds(dtype)) {
    refuse({name, " is ", dtype, ", but must be ", text_of(allowed)});
  }
  return static_cast<DType>(dtype);
}

void read_sizes(const moekern_exchange_options &given, ExchangeShape &shape) {
  shape.ranks =
      check_count(given.ranks, kOptions / "ranks", {1, MOEKERN_MAX_EXCHANGE_RANKS, "ranks"});
  shape.experts = check_count(given.experts, kOptions / "experts", kExperts);
  if (shape.experts % shape.ranks != 0) {
    refuse({kOptions / "ranks", " is ", shape.ranks, ", but must divide the ", shape.experts,
            " experts"});
  }
  shape.top_k = check_count(given.top_k, kOptions / "top_k", kTopK);
  shape.hidden = check_count(given.hidden, kOptions / "hidden", kWidth);
  const int most_tokens = std::min(MOEKERN_MAX_TOKENS, MOEKERN_MAX_EXCHANGE_ROWS / shape.ranks);
  shape.capacity =
      check_count(given.capacity, kOptions / "capacity", {1, most_tokens, "tokens of each rank"});
  const int routes = shape.capacity * shape.top_k;
  shape.route_capacity = check_count_or(routes, given.route_capacity, kOptions / "route_capacity",
                                        {1, routes, "up to capacity * top_k"});
}

void read_formats(const Backend &backend, const moekern_exchange_options &given,
                  ExchangeShape &shape) {
  shape.dtype = read_dtype(given.dtype, kOptions / "dtype", kFloatTypes);
  if (shape.dtype == DType::f32 && !backend.info().runs_f32) {
    fail(MOEKERN_STATUS_UNSUPPORTED, {kOptions / "dtype", " is ", given.dtype, " (f32), but the ",
                                      backend.info().kernels, " kernels lack f32 activations"});
  }
  shape.payload = given.payload == 0
                      ? shape.dtype
                      : read_dtype(given.payload, kOptions / "payload", {shape.dtype, DType::e4m3});
  const Name scales = kOptions / "payload_scales";
  if (shape.payload != DType::e4m3) {
    check_zero(given.payload_scales, scales, "unless options.payload is e4m3");
  }
  shape.payload_scales = check_count(given.payload_scales, scales,
                                     {0, shape.hidden / MOEKERN_WIDTH_MULTIPLE, "up to H / 16"});
}

void read_transport(const moekern_exchange_options &given, ExchangeOptions &options) {
  options.transport = static_cast<TransportKind>(check_enum(
      given.transport, kOptions / "transport", MOEKERN_TRANSPORT_CALLBACK, "MOEKERN_TRANSPORT_*"));
  options.timeout_ms = check_count_or(kDefaultTimeoutMs, given.timeout_ms, kOptions / "timeout_ms",
                                      {1, INT32_MAX, "milliseconds"});
  if (options.transport != TransportKind::nccl) {
    check_null(given.nccl_comm, kOptions / "nccl_comm", "for all but MOEKERN_TRANSPORT_NCCL");
  }
  const auto *function = reinterpret_cast<const void *>(given.all_to_all);
  if (options.transport == TransportKind::callback) {
    check_not_null(function, kOptions / "all_to_all");
  } else {
    check_null(function, kOptions / "all_to_all", "for all but MOEKERN_TRANSPORT_CALLBACK");
  }
  options.nccl_comm = given.nccl_comm;
  options.all_to_all = given.all_to_all;
  options.user = given.user;
  if (options.transport == TransportKind::peer_memory) {
    options.shape.route_capacity = options.shape.capacity * options.shape.top_k;
    options.shape.exact_counts = false;
  }
}

} // namespace

ExchangeOptions read_exchange_options(const Backend &backend,
                                      const moekern_exchange_options *source) {
  const moekern_exchange_options given = read_struct(source, kOptions);
  ExchangeOptions options;
  ExchangeShape &shape = options.shape;
  read_sizes(given, shape);
  options.rank = check_count(given.rank, kOptions / "rank", {0, shape.ranks - 1, "below ranks"});
  read_formats(backend, given, shape);
  shape.lean = check_enum(given.mode, kOptions / "mode", MOEKERN_EXCHANGE_LEAN,
                          "MOEKERN_EXCHANGE_*") == MOEKERN_EXCHANGE_LEAN;
  shape.exact_counts = check_enum(given.counts, kOptions / "counts", MOEKERN_COUNTS_EXACT,
                                  "MOEKERN_COUNTS_*") == MOEKERN_COUNTS_EXACT;
  read_transport(given, options);
  return options;
}

} // namespace moekern
