package moekern

// #include "abi.h"
import "C"

// Layer is an immutable layer. Goroutines may share it, each with its own workspace.
type Layer handle

// Latent is the projections around the routed experts.
type Latent struct {
	Input      *Matrix
	Output     *Matrix
	InputNorm  *Norm
	OutputNorm *Norm
}

func (a *Latent) c(c *call) *C.moekern_latent {
	if a == nil {
		return nil
	}
	return pinned(c, C.moekern_latent{
		struct_size: C.sizeof_moekern_latent,
		input:       a.Input.c(c),
		output:      a.Output.c(c),
		input_norm:  a.InputNorm.c(c),
		output_norm: a.OutputNorm.c(c),
	})
}

// LayerOptions are a layer's weights and recipe.
type LayerOptions struct {
	Banks           []Bank
	Routing         *Routing
	Router          *Matrix
	Shared          *Bank
	SharedGate      Tensor
	ExpertMap       Tensor
	IdentityExperts int
	Weighting       Weighting
	Ranks           int
	Latent          *Latent
}

func (a *LayerOptions) c(c *call) *C.moekern_layer_options {
	return pinned(c, C.moekern_layer_options{
		struct_size:      C.sizeof_moekern_layer_options,
		banks:            array(c, a.Banks, func(b Bank) *C.moekern_bank { return b.c(c) }),
		bank_count:       C.size_t(len(a.Banks)),
		routing:          a.Routing.c(c),
		router:           a.Router.c(c),
		shared:           a.Shared.c(c),
		shared_gate:      c.tensor("shared_gate", a.SharedGate),
		expert_map:       c.tensor("expert_map", a.ExpertMap),
		identity_experts: c.size("identity_experts", a.IdentityExperts),
		weighting:        C.int(a.Weighting),
		ranks:            c.size("ranks", a.Ranks),
		latent:           a.Latent.c(c),
	})
}

// NewLayer copies no tensor, but holds their slices and buffers until the layer is closed.
func (ctx *Context) NewLayer(options LayerOptions) (*Layer, error) {
	var c call
	var layer C.moekern_layer
	context, chosen, l := c.context(ctx), options.c(&c), new(Layer)
	return opened(l, c.create((*handle)(l), func(e *C.moekern_error) C.size_t {
		C.moekern_layer_create(context, chosen, &layer, e)
		return layer.opaque
	}, func(e *C.moekern_error) { C.moekern_layer_destroy(layer, e) }))
}

// CheckLayer fails as NewLayer would for these shapes and options. Tensors need no Data.
func (ctx *Context) CheckLayer(options LayerOptions) error {
	var c call
	context, chosen := c.context(ctx), options.c(&c)
	return c.run(func(e *C.moekern_error) { C.moekern_layer_check(context, chosen, e) })
}

// Close lets go of the weights once no call uses them. Unsafe memory must outlive enqueued work.
func (l *Layer) Close() error { return (*handle)(l).close() }

func (c *call) layer(l *Layer) C.moekern_layer {
	return C.moekern_layer{opaque: c.on("layer", (*handle)(l))}
}

// BatchLimits bound the runs that a workspace is for.
type BatchLimits struct {
	Tokens   int
	TopK     int
	Exchange *Exchange
}

func (a *BatchLimits) c(c *call) *C.moekern_batch_limits {
	return pinned(c, C.moekern_batch_limits{
		struct_size: C.sizeof_moekern_batch_limits,
		tokens:      c.size("tokens", a.Tokens),
		top_k:       c.size("top_k", a.TopK),
		exchange:    c.optionalExchange(a.Exchange),
	})
}

// ScratchSize is the bytes that suffice for every run within the limits.
func (l *Layer) ScratchSize(limits BatchLimits) (int, error) {
	var c call
	var bytes C.size_t
	layer, a := c.layer(l), limits.c(&c)
	err := c.run(func(e *C.moekern_error) { C.moekern_layer_scratch_size(layer, a, &bytes, e) })
	return int(bytes), err
}

// LayerArgs have Logits, or IDs with Weights, or neither if the layer has a router.
type LayerArgs struct {
	Input         Tensor
	Output        Tensor
	Logits        Tensor
	IDs           Tensor
	Weights       Tensor
	RouterInput   Tensor
	InputScales   Tensor
	TokenRouting  *TokenRouting
	Exchange      *Exchange
	ChosenIDs     Tensor
	ChosenWeights Tensor
}

func (a *LayerArgs) c(c *call) *C.moekern_layer_args {
	return pinned(c, C.moekern_layer_args{
		struct_size:    C.sizeof_moekern_layer_args,
		input:          c.tensor("input", a.Input),
		output:         c.tensor("output", a.Output),
		logits:         c.tensor("logits", a.Logits),
		ids:            c.tensor("ids", a.IDs),
		weights:        c.tensor("weights", a.Weights),
		router_input:   c.tensor("router_input", a.RouterInput),
		input_scales:   c.tensor("input_scales", a.InputScales),
		token_routing:  a.TokenRouting.c(c),
		exchange:       c.optionalExchange(a.Exchange),
		chosen_ids:     c.tensor("chosen_ids", a.ChosenIDs),
		chosen_weights: c.tensor("chosen_weights", a.ChosenWeights),
	})
}

// Plan names the kernels that Run would run for args, in order, as text for people.
func (l *Layer) Plan(args LayerArgs) (string, error) {
	var c call
	plan := C.moekern_plan{struct_size: C.sizeof_moekern_plan}
	layer, a := c.layer(l), args.c(&c)
	err := c.run(func(e *C.moekern_error) { C.moekern_layer_plan(layer, a, &plan, e) })
	return C.GoString(&plan.kernels[0]), err
}

// Run enqueues the whole layer.
func (l *Layer) Run(w *Workspace, args LayerArgs, s Stream) error {
	var c call
	layer, workspace, a, stream := c.layer(l), c.workspace(w), args.c(&c), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_layer_run(layer, workspace, a, stream, e) })
}
