package moekern

// #include "abi.h"
import "C"

// Alignment is routes sorted by expert, in blocks that each belong to one.
type Alignment struct {
	SortedIDs    Tensor
	BlockExperts Tensor
	PaddedCount  Tensor
	BlockSize    int
}

func (a *Alignment) c(c *call) *C.moekern_alignment {
	if a == nil {
		return nil
	}
	return pinned(c, C.moekern_alignment{
		struct_size:   C.sizeof_moekern_alignment,
		sorted_ids:    c.tensor("sorted_ids", a.SortedIDs),
		block_experts: c.tensor("block_experts", a.BlockExperts),
		padded_count:  c.tensor("padded_count", a.PaddedCount),
		block_size:    c.size("block_size", a.BlockSize),
	})
}

// AlignArgs have IDs, or for the batched form Counts and Capacity.
type AlignArgs struct {
	IDs       Tensor
	Experts   int
	Alignment *Alignment
	ExpertMap Tensor
	MapMode   MapMode
	Tail      Tail
	Counts    Tensor
	Capacity  int
}

func (a *AlignArgs) c(c *call) *C.moekern_align_args {
	return pinned(c, C.moekern_align_args{
		struct_size: C.sizeof_moekern_align_args,
		ids:         c.tensor("ids", a.IDs),
		experts:     c.size("experts", a.Experts),
		alignment:   a.Alignment.c(c),
		expert_map:  c.tensor("expert_map", a.ExpertMap),
		map_mode:    C.int(a.MapMode),
		tail:        C.int(a.Tail),
		counts:      c.tensor("counts", a.Counts),
		capacity:    c.size("capacity", a.Capacity),
	})
}

// AlignLengths gives the shortest SortedIDs and BlockExperts that Align accepts.
func AlignLengths(args AlignArgs) (sortedIDs, blockExperts int, err error) {
	var c call
	var sorted, blocks C.size_t
	a := args.c(&c)
	err = c.run(func(e *C.moekern_error) { C.moekern_align_lengths(a, &sorted, &blocks, e) })
	return int(sorted), int(blocks), err
}

// AlignScratchSize is the bytes that suffice for these arguments, and for fewer tokens.
func (ctx *Context) AlignScratchSize(args AlignArgs) (int, error) {
	var c call
	var bytes C.size_t
	context, a := c.context(ctx), args.c(&c)
	err := c.run(func(e *C.moekern_error) { C.moekern_align_scratch_size(context, a, &bytes, e) })
	return int(bytes), err
}

// Align enqueues the sort of routes by expert.
func (w *Workspace) Align(args AlignArgs, s Stream) error {
	var c call
	workspace, a, stream := c.workspace(w), args.c(&c), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_align(workspace, a, stream, e) })
}

// QuantizeArgs are those of [Context.Quantize].
type QuantizeArgs struct {
	Input        Tensor
	Output       Tensor
	Scales       Tensor
	Scale        Tensor
	Quantization Quantization
}

func (a *QuantizeArgs) c(c *call) *C.moekern_quantize_args {
	return pinned(c, C.moekern_quantize_args{
		struct_size:  C.sizeof_moekern_quantize_args,
		input:        c.tensor("input", a.Input),
		output:       c.tensor("output", a.Output),
		scales:       c.tensor("scales", a.Scales),
		scale:        c.tensor("scale", a.Scale),
		quantization: C.int(a.Quantization),
	})
}

// Quantize enqueues the conversion of activations to e4m3.
func (ctx *Context) Quantize(args QuantizeArgs, s Stream) error {
	var c call
	context, a, stream := c.context(ctx), args.c(&c), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_quantize(context, a, stream, e) })
}

// GEMMArgs are those of [Workspace.GEMM].
type GEMMArgs struct {
	Matrix       *Matrix
	Up           *Matrix
	Alignment    *Alignment
	Input        Tensor
	InputScales  Tensor
	Output       Tensor
	OutputScales Tensor
	RoutesPerRow int
	Activation   *Activation
	InputScale   Tensor
	OutputScale  Tensor
	RouteWeights Tensor
	Quantization Quantization
	WeightOrder  WeightOrder
}

func (a *GEMMArgs) c(c *call) *C.moekern_gemm_args {
	return pinned(c, C.moekern_gemm_args{
		struct_size:    C.sizeof_moekern_gemm_args,
		matrix:         a.Matrix.c(c),
		up:             a.Up.c(c),
		alignment:      a.Alignment.c(c),
		input:          c.tensor("input", a.Input),
		input_scales:   c.tensor("input_scales", a.InputScales),
		output:         c.tensor("output", a.Output),
		output_scales:  c.tensor("output_scales", a.OutputScales),
		routes_per_row: c.size("routes_per_row", a.RoutesPerRow),
		activation:     a.Activation.c(c),
		input_scale:    c.tensor("input_scale", a.InputScale),
		output_scale:   c.tensor("output_scale", a.OutputScale),
		route_weights:  c.tensor("route_weights", a.RouteWeights),
		quantization:   C.int(a.Quantization),
		weight_order:   C.int(a.WeightOrder),
	})
}

// GEMMScratchSize is the bytes that suffice for these arguments, and for fewer routes.
func (ctx *Context) GEMMScratchSize(args GEMMArgs) (int, error) {
	var c call
	var bytes C.size_t
	context, a := c.context(ctx), args.c(&c)
	err := c.run(func(e *C.moekern_error) { C.moekern_gemm_scratch_size(context, a, &bytes, e) })
	return int(bytes), err
}

// GEMM enqueues the product of each route's row with its expert's matrix.
func (w *Workspace) GEMM(args GEMMArgs, s Stream) error {
	var c call
	workspace, a, stream := c.workspace(w), args.c(&c), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_gemm(workspace, a, stream, e) })
}

// CombineArgs are those of [Context.Combine] and [Exchange.Combine].
type CombineArgs struct {
	Input           Tensor
	Weights         Tensor
	IDs             Tensor
	Experts         int
	Output          Tensor
	IdentityExperts int
	IdentityInput   Tensor
	Shared          Tensor
	SharedWeights   Tensor
}

func (a *CombineArgs) c(c *call) *C.moekern_combine_args {
	return pinned(c, C.moekern_combine_args{
		struct_size:      C.sizeof_moekern_combine_args,
		input:            c.tensor("input", a.Input),
		weights:          c.tensor("weights", a.Weights),
		ids:              c.tensor("ids", a.IDs),
		experts:          c.size("experts", a.Experts),
		output:           c.tensor("output", a.Output),
		identity_experts: c.size("identity_experts", a.IdentityExperts),
		identity_input:   c.tensor("identity_input", a.IdentityInput),
		shared:           c.tensor("shared", a.Shared),
		shared_weights:   c.tensor("shared_weights", a.SharedWeights),
	})
}

// Combine enqueues the weighted sum of each token's rows.
func (ctx *Context) Combine(args CombineArgs, s Stream) error {
	var c call
	context, a, stream := c.context(ctx), args.c(&c), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_combine(context, a, stream, e) })
}

// LinearArgs are those of [Context.Linear].
type LinearArgs struct {
	Matrix         *Matrix
	Up             *Matrix
	Activation     *Activation
	Input          Tensor
	InputScale     Tensor
	Output         Tensor
	OutputScale    Tensor
	Positions      Tensor
	ScaledColumns  int
	PositionPeriod int
	PositionScale  float32
}

func (a *LinearArgs) c(c *call) *C.moekern_linear_args {
	return pinned(c, C.moekern_linear_args{
		struct_size:     C.sizeof_moekern_linear_args,
		matrix:          a.Matrix.c(c),
		up:              a.Up.c(c),
		activation:      a.Activation.c(c),
		input:           c.tensor("input", a.Input),
		input_scale:     c.tensor("input_scale", a.InputScale),
		output:          c.tensor("output", a.Output),
		output_scale:    c.tensor("output_scale", a.OutputScale),
		positions:       c.tensor("positions", a.Positions),
		scaled_columns:  c.size("scaled_columns", a.ScaledColumns),
		position_period: c.size("position_period", a.PositionPeriod),
		position_scale:  C.float(a.PositionScale),
	})
}

// Linear enqueues a dense GEMM, for routers and for few tokens.
func (ctx *Context) Linear(args LinearArgs, s Stream) error {
	var c call
	context, a, stream := c.context(ctx), args.c(&c), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_linear(context, a, stream, e) })
}
