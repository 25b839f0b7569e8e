package moekern_test

import (
	"bytes"
	"slices"
	"testing"

	. "moekern"
)

const side = 32

// throughTwice runs 127, 0.25 and zeros through a ReLU expert with m as both up and down.
func throughTwice(t *testing.T, ctx *Context, m Matrix) float32 {
	bank := Bank{Up: &m, Down: &m, Activation: &Activation{Function: ActivationReLU}}
	layer := owned(t, must(ctx.NewLayer(LayerOptions{Banks: []Bank{bank}})))
	values := [side]float32{127, 0.25}
	row := f32(values[:], 1, side)
	w := workspace(t, ctx, must(layer.ScratchSize(BatchLimits{Tokens: 1, TopK: 1})))
	check(layer.Run(w, LayerArgs{Input: row, Output: row, IDs: i32([]int32{0}, 1, 1), Weights: f32([]float32{1}, 1, 1)}, Stream{}))
	return values[0]
}

func TestEightBitAndGGUFWeightsRunWhereTheyLie(t *testing.T) {
	// Every row of each is 0, 4 and zeros.
	codes := func(four byte) []byte { return append([]byte{0, four}, make([]byte, side-2)...) }
	rows := func(row []byte, dtype DType) Tensor {
		return Host(bytes.Repeat(row, side)).Tensor(dtype, 1, side, len(row))
	}
	signed, scales := make([]int8, side*side), make([]float32, side)
	for row := range side {
		signed[row*side+1], scales[row] = -2, -2
	}
	int8s := Matrix{Encoding: EncodingInt8, Values: Host(signed).Tensor(DTypeI8, 1, side, side), Scales: f32(scales, 1, side, 1)}
	mxfp8 := Matrix{Encoding: EncodingMXFP8, Values: rows(codes(0x40), DTypeF8E4M3), Scales: rows([]byte{128}, DTypeF8E8M0)}
	gguf := Matrix{Encoding: EncodingGGUFQ8_0, Values: rows(append([]byte{0x00, 0x40}, codes(2)...), DTypeU8)}
	ctx := cpu(t)
	for _, m := range []Matrix{int8s, mxfp8, gguf} {
		if got := throughTwice(t, ctx, m); !(got > 3.9 && got < 4.1) {
			t.Errorf("encoding %d gives %v, want 4", m.Encoding, got)
		}
	}
	for _, m := range []Matrix{int8s, gguf} {
		m.InputDType = DTypeI8 // in steps of 1, 0.25 is 0
		equal(t, []float32{throughTwice(t, ctx, m)}, []float32{0})
	}
}

func TestKernelsGoNoFurtherThanAsked(t *testing.T) {
	order := []string{"portable", "neon", "avx2", "avx512", "avx512_bf16"}
	for kernels, count := range map[Kernels]int{KernelsPortable: 1, KernelsAVX2: 3, KernelsAVX512: 5} {
		ctx := owned(t, must(NewContext(ContextOptions{Backend: BackendCPU, Threads: 1, Kernels: kernels})))
		if name := must(ctx.Describe()).Kernels; !slices.Contains(order[:count], name) {
			t.Errorf("kernels %d are %s", kernels, name)
		}
		matchesOracle(t, must(whole(t, ctx).run(Stream{})))
	}
}
