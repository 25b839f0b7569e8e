#include "scenarios.h"

#include <array>
#include <optional>

namespace sanitized {
namespace {

// What decides how a bank takes its input.
struct Style {
  Format format;
  int quantization = 0;
  bool static_scale = false;

  bool quantizes() const {
    return format.for_e4m3 || (format.is_scaled() && quantization != MOEKERN_QUANTIZATION_NONE);
  }
};

class LayerScenario {
public:
  explicit LayerScenario(Scene &scene) : scene_(scene), choices_(scene.choices) {}

  void scenario() {
    auto *layer = scene_.output<moekern_layer>();
    const moekern_layer_options *options = scene_.describe(draw_options());
    if (choices_.one_in(8)) {
      scene_.call(ENTRY(layer_check), scene_.context, options);
    }
    if (!scene_.call(ENTRY(layer_create), scene_.context, options, layer)) {
      return;
    }
    scene_.descriptors.clear();
    draw_input_format();
    if (ranks_ > 1 || choices_.one_in(16)) {
      join_exchange();
    }
    auto *bytes = scene_.output<size_t>();
    const moekern_batch_limits limits{.tokens = tokens_,
                                      .top_k = routed_ && choices_.flip() ? 0 : top_k_,
                                      .exchange = exchange()};
    if ((rank_ && !scene_.is_live(exchange())) ||
        !scene_.call(ENTRY(layer_scratch_size), *layer, scene_.describe(limits), bytes) ||
        choices_.vast || *bytes > kMostScratch) {
      return;
    }
    const moekern_workspace workspace = make_workspace(scene_, *bytes);
    run(*layer, workspace, tokens_);
    if (choices_.one_in(8)) {
      run(*layer, workspace, choices_.from(0, tokens_));
    }
  }

private:
  static constexpr size_t kMostScratch = size_t{64} << 20U;

  Style draw_style() {
    Style style{draw_format(choices_, dtype_)};
    if (style.format.is_scaled() || style.format.for_e4m3) {
      style.quantization = choices_.up_to(style.format.for_e4m3 ? MOEKERN_QUANTIZATION_TOKENS
                                                                : MOEKERN_QUANTIZATION_NONE);
      style.static_scale = style.quantizes() && choices_.one_in(3);
    }
    return style;
  }

  // As a rule there is none.
  const moekern_norm *draw_norm(Shape weights) {
    if (!choices_.one_in(6)) {
      return nullptr;
    }
    return scene_.describe(
        moekern_norm{.weights = tensor_if(scene_, choices_.flip(), kF32, weights),
                     .epsilon = 1e-6F,
                     .order = choices_.up_to(MOEKERN_NORM_WEIGHTS_BEFORE)});
  }

  const moekern_latent *draw_latent() {
    const Format format{.dtype = choices_.pick({dtype_, kF32})};
    return scene_.describe(
        moekern_latent{.input = draw_matrix(scene_, format, {1, routed_hidden_, hidden_}),
                       .output = draw_matrix(scene_, format, {1, hidden_, routed_hidden_}),
                       .input_norm = draw_norm({routed_hidden_}),
                       .output_norm = draw_norm({routed_hidden_})});
  }

  const moekern_bank *draw_bank(size_t experts, size_t hidden) {
    const bool alike = banks_drawn_++ == 0 || choices_.flip();
    all_alike_ &= alike;
    const Style other = alike ? style_ : draw_style();
    const Style &style = other.format.fit(hidden) == hidden ? other : style_;
    const Format &format = style.format;
    const size_t width = format.fit(choices_.width());
    const MatrixShape up{experts, width, hidden, format.is_scaled() ? format.first : 0};
    const bool gated = !choices_.one_in(3);
    return scene_.describe(moekern_bank{
        .gate = gated ? draw_matrix(scene_, format, up) : nullptr,
        .up = draw_matrix(scene_, format, up),
        .down = draw_matrix(scene_, format, {experts, hidden, width, 0, format.first}),
        .activation = draw_activation(scene_, gated),
        .input_scale = tensor_if(scene_, style.static_scale, kF32, {1}),
        .down_input_scale = tensor_if(scene_, style.quantizes() && choices_.flip(), kF32, {1}),
        .quantization = style.quantization,
        .norm = choices_.flip() ? draw_norm({experts, hidden}) : draw_norm({hidden})});
  }

  void draw_banks(moekern_layer_options &options) {
    std::array<const moekern_bank *, MOEKERN_MAX_BANKS> banks{};
    const size_t wanted = choices_.one_in(8) ? choices_.from(2, banks.size()) : 1;
    for (size_t room = MOEKERN_MAX_EXPERTS / ranks_; room > 0 && options.bank_count < wanted;) {
      const size_t experts = std::min(choices_.experts(), room);
      banks[options.bank_count++] = draw_bank(experts, routed_hidden_);
      experts_ += experts * ranks_;
      room -= experts;
    }
    options.banks = scene_.descriptors.array(banks.data(), options.bank_count);
    if (choices_.one_in(6)) {
      options.shared = draw_bank(1, hidden_);
      options.shared_gate = tensor_if(scene_, !latent_ && choices_.flip(), dtype_, {hidden_});
    }
    options.latent = latent_ ? draw_latent() : nullptr;
  }

  void draw_routing_and_router(moekern_layer_options &options) {
    const size_t slots = choices_.one_in(4) ? ids_ : 0;
    logits_ = slots != 0 ? choices_.experts() : ids_;
    top_k_ = std::min(top_k_, logits_);
    routing_ = draw_routing(scene_, logits_, top_k_, slots);
    options.routing = scene_.describe(routing_);
    if (choices_.flip()) {
      router_inputs_ = choices_.flip() ? choices_.any_width() : hidden_;
      const Format format{.dtype = choices_.pick({dtype_, kF32})};
      options.router = draw_matrix(scene_, format, {1, logits_, router_inputs_});
    }
  }

  moekern_layer_options draw_options() {
    moekern_layer_options options{.ranks = ranks_ - choices_.below(ranks_ == 1 ? 2 : 1)};
    draw_banks(options);
    options.identity_experts = experts_ < MOEKERN_MAX_EXPERTS && choices_.one_in(4) ? 1 : 0;
    options.weighting = options.identity_experts == 0 && choices_.one_in(4)
                            ? MOEKERN_WEIGHTING_INPUT
                            : MOEKERN_WEIGHTING_OUTPUT;
    ids_ = experts_ + options.identity_experts;
    if (choices_.one_in(4)) {
      const Fill own_ids = ids_below(ids_);
      ids_ = choices_.experts();
      options.expert_map = scene_.tensor(kI32, {ids_}, own_ids);
    }
    if (routed_) {
      draw_routing_and_router(options);
    }
    takes_e4m3_ = all_alike_ && style_.quantizes() && options.identity_experts == 0 &&
                  !present(options.shared_gate) && !latent_;
    return options;
  }

  void draw_input_format() {
    const bool by_token = style_.quantization == MOEKERN_QUANTIZATION_TOKENS;
    takes_e4m3_ &= choices_.flip();
    scales_ = style_.static_scale ? 0 : by_token ? 1 : ceil_div(routed_hidden_, kScaleBlock);
  }

  void join_exchange() {
    const bool quantizes =
        all_alike_ && style_.quantizes() && (banks_drawn_ == 1 || !style_.static_scale);
    const bool e4m3 = takes_e4m3_ || (quantizes && choices_.flip());
    rank_.emplace(scene_, moekern_exchange_options{.ranks = ranks_,
                                                   .experts = experts_,
                                                   .top_k = top_k_,
                                                   .hidden = routed_hidden_,
                                                   .capacity = std::max<size_t>(tokens_, 1),
                                                   .payload_scales = e4m3 ? scales_ : 0,
                                                   .dtype = dtype_,
                                                   .payload = e4m3 ? kE4m3 : 0});
    rank_->connect();
  }

  moekern_exchange exchange() const { return rank_ ? rank_->handle() : moekern_exchange{}; }

  moekern_layer_args draw_args(size_t tokens) {
    // With f32 the experts may work in bf16, which an exchange of f16 would not carry.
    const int dtype = (!rank_ || dtype_ != kF16) && choices_.one_in(4) ? kF32 : dtype_;
    moekern_layer_args args{
        .input = scene_.tensor(takes_e4m3_ ? kE4m3 : dtype, {tokens, hidden_}),
        .input_scales = tensor_if(scene_, takes_e4m3_ && scales_ != 0, kF32, {tokens, scales_}),
        .exchange = exchange()};
    args.output =
        !takes_e4m3_ && choices_.one_in(4) ? args.input : scene_.tensor(dtype, {tokens, hidden_});
    if (!routed_ || choices_.one_in(8)) {
      args.ids = scene_.tensor(choices_.index(), {tokens, top_k_}, ids_below(ids_));
      args.weights = scene_.tensor(kF32, {tokens, top_k_});
      return args;
    }
    args.token_routing = draw_token_routing(scene_, routing_, tokens, logits_);
    if (choices_.one_in(4)) {
      args.chosen_ids = tensor_if(scene_, choices_.flip(), choices_.index(), {tokens, top_k_});
      args.chosen_weights = tensor_if(scene_, choices_.flip(), kF32, {tokens, top_k_});
    }
    if (router_inputs_ == 0 || choices_.one_in(8)) {
      args.logits = scene_.tensor(choices_.real(), {tokens, logits_});
    } else if (router_inputs_ == hidden_ && choices_.one_in(4)) {
      args.router_input = args.output;
    } else if (router_inputs_ != hidden_ || takes_e4m3_) {
      args.router_input = scene_.tensor(dtype, {tokens, router_inputs_});
    }
    return args;
  }

  void run(moekern_layer layer, moekern_workspace workspace, size_t tokens) {
    const moekern_layer_args *args = scene_.describe(draw_args(tokens));
    meddle(scene_);
    if (rank_) {
      rank_->expect(Rank::Step::other);
    }
    scene_.call(ENTRY(layer_run), layer, workspace, args, kNoStream);
    if (rank_) {
      rank_->note(Rank::Step::other);
    }
  }

  Scene &scene_;
  Choices &choices_;
  int dtype_ = choices_.real();
  Style style_ = draw_style(); // of the first bank
  size_t ranks_ = choices_.one_in(16) ? 2 : 1;
  size_t hidden_ = style_.format.fit(choices_.width());
  bool latent_ = choices_.one_in(8);
  size_t routed_hidden_ = latent_ ? style_.format.fit(choices_.width()) : hidden_;
  size_t tokens_ = choices_.tokens();
  size_t top_k_ = choices_.top_k();
  bool routed_ = choices_.flip();

  int banks_drawn_ = 0;
  bool all_alike_ = true;
  size_t experts_ = 0; // of all ranks
  size_t ids_ = 0;     // that callers may name
  size_t logits_ = 0;
  size_t router_inputs_ = 0;
  moekern_routing routing_{};
  bool takes_e4m3_ = false;
  size_t scales_ = 0; // of each e4m3 row
  std::optional<Rank> rank_;
};

} // namespace

void layer_scenario(Scene &scene) { LayerScenario(scene).scenario(); }

} // namespace sanitized
