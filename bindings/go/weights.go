package moekern

// #include "abi.h"
import "C"

// Matrix is one weight matrix per expert, N outputs by K inputs.
type Matrix struct {
	Values       Tensor
	Scales       Tensor
	BlockRows    int
	BlockCols    int
	Encoding     Encoding
	Contents     Contents
	Bias         Tensor
	FirstRow     int
	FirstCol     int
	ZeroPoints   Tensor
	GlobalScales Tensor
	Packed       Tensor
	InputDType   DType
}

func (a *Matrix) c(c *call) *C.moekern_matrix {
	if a == nil {
		return nil
	}
	return pinned(c, C.moekern_matrix{
		struct_size:   C.sizeof_moekern_matrix,
		values:        c.tensor("values", a.Values),
		scales:        c.tensor("scales", a.Scales),
		block_rows:    c.size("block_rows", a.BlockRows),
		block_cols:    c.size("block_cols", a.BlockCols),
		encoding:      C.int(a.Encoding),
		contents:      C.int(a.Contents),
		bias:          c.tensor("bias", a.Bias),
		first_row:     c.size("first_row", a.FirstRow),
		first_col:     c.size("first_col", a.FirstCol),
		zero_points:   c.tensor("zero_points", a.ZeroPoints),
		global_scales: c.tensor("global_scales", a.GlobalScales),
		packed:        c.tensor("packed", a.Packed),
		input_dtype:   C.int(a.InputDType),
	})
}

// Activation is what lies between an expert's GEMMs. The zero value is SwiGLU.
type Activation struct {
	Function  ActivationFunction
	Limit     float32
	Alpha     float32
	UpOffset  float32
	Softcap   float32
	UpSoftcap float32
}

func (a *Activation) c(c *call) *C.moekern_activation {
	if a == nil {
		return nil
	}
	return pinned(c, C.moekern_activation{
		struct_size: C.sizeof_moekern_activation,
		function:    C.int(a.Function),
		limit:       C.float(a.Limit),
		alpha:       C.float(a.Alpha),
		up_offset:   C.float(a.UpOffset),
		softcap:     C.float(a.Softcap),
		up_softcap:  C.float(a.UpSoftcap),
	})
}

// Norm is an RMS norm.
type Norm struct {
	Weights Tensor
	Epsilon float32
	Order   NormWeights
}

func (a *Norm) c(c *call) *C.moekern_norm {
	if a == nil {
		return nil
	}
	return pinned(c, C.moekern_norm{
		struct_size: C.sizeof_moekern_norm,
		weights:     c.tensor("weights", a.Weights),
		epsilon:     C.float(a.Epsilon),
		order:       C.int(a.Order),
	})
}

// Bank is experts of one width and format.
type Bank struct {
	Gate           *Matrix
	Up             *Matrix
	Down           *Matrix
	Activation     *Activation
	InputScale     Tensor
	DownInputScale Tensor
	Quantization   Quantization
	Norm           *Norm
}

func (a *Bank) c(c *call) *C.moekern_bank {
	if a == nil {
		return nil
	}
	return pinned(c, C.moekern_bank{
		struct_size:      C.sizeof_moekern_bank,
		gate:             a.Gate.c(c),
		up:               a.Up.c(c),
		down:             a.Down.c(c),
		activation:       a.Activation.c(c),
		input_scale:      c.tensor("input_scale", a.InputScale),
		down_input_scale: c.tensor("down_input_scale", a.DownInputScale),
		quantization:     C.int(a.Quantization),
		norm:             a.Norm.c(c),
	})
}

// PackSize is the bytes that Pack writes for one expert; for lossless weights, the least.
func (ctx *Context) PackSize(matrix Matrix) (int, error) {
	var c call
	var bytes C.size_t
	context, m := c.context(ctx), matrix.c(&c)
	err := c.run(func(e *C.moekern_error) { C.moekern_pack_size(context, m, &bytes, e) })
	return int(bytes), err
}

// PackMeasure enqueues the count of the bytes that each expert needs, into int64 [E].
func (ctx *Context) PackMeasure(matrix Matrix, bytes Tensor, s Stream) error {
	var c call
	context, m, stream := c.context(ctx), matrix.c(&c), c.stream(s)
	b := pinned(&c, c.tensor("bytes", bytes))
	return c.run(func(e *C.moekern_error) { C.moekern_pack_measure(context, m, b, stream, e) })
}

// Pack enqueues the copy of a matrix into its Packed.
func (ctx *Context) Pack(matrix Matrix, s Stream) error {
	var c call
	context, m, stream := c.context(ctx), matrix.c(&c), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_pack(context, m, stream, e) })
}

// RepackArgs are those of [Context.Repack].
type RepackArgs struct {
	Source      Tensor
	Destination Tensor
	Layout      Layout
}

func (a *RepackArgs) c(c *call) *C.moekern_repack_args {
	return pinned(c, C.moekern_repack_args{
		struct_size: C.sizeof_moekern_repack_args,
		source:      c.tensor("source", a.Source),
		destination: c.tensor("destination", a.Destination),
		layout:      C.int(a.Layout),
	})
}

// Repack enqueues a copy into the layout of [Matrix].
func (ctx *Context) Repack(args RepackArgs, s Stream) error {
	var c call
	context, a, stream := c.context(ctx), args.c(&c), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_repack(context, a, stream, e) })
}
