package moekern_test

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	. "moekern"
)

func TestVersionAndDescription(t *testing.T) {
	ctx := owned(t, must(NewContext(ContextOptions{Backend: BackendCPU, Kernels: KernelsPortable, Threads: 3})))
	info := must(ctx.Describe())
	if LibraryVersion() != Version || info.Backend != BackendCPU || info.Workers != 3 || info.Kernels != "portable" {
		t.Errorf("version %d, %+v", LibraryVersion(), info)
	}
}

func TestAPinnedContextKeepsItsWorkerToOneProcessor(t *testing.T) {
	owned(t, must(NewContext(ContextOptions{Backend: BackendCPU, Threads: 2, Pinning: PinningOn})))
	pinned := regexp.MustCompile(`Cpus_allowed_list:\s+\d+\n`)
	for _, path := range must(filepath.Glob("/proc/self/task/*/status")) {
		if status, err := os.ReadFile(path); err == nil && pinned.Match(status) {
			return
		}
	}
	t.Error("no thread is pinned")
}

func TestTheLibraryDescribesItself(t *testing.T) {
	info, want := must(DescribeLibrary()), []Backend{BackendCPU}
	if info.CUDAVersion > 0 {
		want = append(want, BackendCUDA)
	}
	equal(t, info.Backends, want)
	onGPU := must(owned(t, must(NewContext(ContextOptions{}))).Describe()).Backend == BackendCUDA
	if (len(info.GPUArchitectures) > 0) != (info.CUDAVersion > 0) || onGPU && info.GPUs == 0 {
		t.Errorf("%+v", info)
	}
}

func TestLayerEqualsTheOracleAndItsStages(t *testing.T) {
	const routes = tokens * topK
	ctx, options := cpu(t), share(0, 1)
	want := must(whole(t, ctx).run(Stream{}))
	matchesOracle(t, want)

	ids, weights := i32(make([]int32, routes), tokens, topK), f32(make([]float32, routes), tokens, topK)
	check(ctx.Route(RouteArgs{Routing: options.Routing, Logits: f32(logits(), tokens, experts), IDs: ids, Weights: weights}, Stream{}))

	alignment := &Alignment{BlockSize: 4, PaddedCount: i32(make([]int32, 1), 1)}
	align := AlignArgs{IDs: ids, Experts: experts, Alignment: alignment}
	sorted, blocks, err := AlignLengths(align)
	check(err)
	alignment.SortedIDs, alignment.BlockExperts = i32(make([]int32, sorted), sorted), i32(make([]int32, blocks), blocks)
	check(workspace(t, ctx, must(ctx.AlignScratchSize(align))).Align(align, Stream{}))

	bank := options.Banks[0]
	middle, rows := f32(make([]float32, routes*width), routes, width), f32(make([]float32, routes*hidden), routes, hidden)
	for _, gemm := range []GEMMArgs{
		{Matrix: bank.Up, Alignment: alignment, Input: f32(input(), tokens, hidden), Output: middle, RoutesPerRow: topK, Activation: bank.Activation},
		{Matrix: bank.Down, Alignment: alignment, Input: middle, Output: rows},
	} {
		check(workspace(t, ctx, must(ctx.GEMMScratchSize(gemm))).GEMM(gemm, Stream{}))
	}
	got := make([]float32, tokens*hidden)
	check(ctx.Combine(CombineArgs{Input: rows, Weights: weights, Output: f32(got, tokens, hidden)}, Stream{}))
	equal(t, got, want)
}

func TestALayerReturnsTheRoutesThatItChose(t *testing.T) {
	ctx, x, scores := cpu(t), f32(input(), tokens, hidden), f32(logits(), tokens, experts)
	var ids [2][tokens * topK]int32
	var weights [2][tokens * topK]float32
	check(ctx.Route(RouteArgs{Routing: &Routing{TopK: topK}, Logits: scores, IDs: i32(ids[0][:], tokens, topK), Weights: f32(weights[0][:], tokens, topK)}, Stream{}))
	r := whole(t, ctx)
	check(r.layer.Run(r.workspace, LayerArgs{Input: x, Output: x, Logits: scores, ChosenIDs: i32(ids[1][:], tokens, topK), ChosenWeights: f32(weights[1][:], tokens, topK)}, Stream{}))
	equal(t, ids[1][:], ids[0][:])
	equal(t, weights[1][:], weights[0][:])
}

func TestALayerIsCheckedWithoutWeights(t *testing.T) {
	ofWidth := func(width int) LayerOptions {
		return LayerOptions{Banks: []Bank{{
			Up:   &Matrix{Values: Memory{}.Tensor(DTypeBF16, 256, width, 7168)},
			Down: &Matrix{Values: Memory{}.Tensor(DTypeBF16, 256, 7168, width)},
		}}}
	}
	check(cpu(t).CheckLayer(ofWidth(2048)))
	refused(t, cpu(t).CheckLayer(ofWidth(2040)), StatusInvalidArgument, "up.values.shape[1] is 2040")
}

func TestARouteIsWeighedBeforeOrAfterItsBias(t *testing.T) {
	ctx, zero := cpu(t), i32([]int32{0}, 1)
	matrix, bias, x, y := [256]float32{8}, [16]float32{4}, [16]float32{1}, make([]float32, 16)
	for order, want := range map[WeightOrder]float32{WeightBeforeBias: 4 + 4, WeightAfterBias: 4 + 2} {
		gemm := GEMMArgs{
			Matrix:       &Matrix{Values: f32(matrix[:], 16, 16), Bias: f32(bias[:], 16)},
			Alignment:    &Alignment{SortedIDs: zero, BlockExperts: zero, PaddedCount: i32([]int32{1}, 1), BlockSize: 1},
			Input:        f32(x[:], 1, 16),
			Output:       f32(y, 1, 16),
			RouteWeights: f32([]float32{0.5}, 1, 1),
			WeightOrder:  order,
		}
		check(workspace(t, ctx, must(ctx.GEMMScratchSize(gemm))).GEMM(gemm, Stream{}))
		equal(t, y[:2], []float32{want, 0})
	}
}

func TestRoutingByTokenType(t *testing.T) {
	ids := make([]int32, 2)
	check(cpu(t).Route(RouteArgs{
		Routing:      &Routing{TopK: 1, TypeRanges: []ExpertRange{{First: 0, Count: 2}, {First: 2, Count: 2}}},
		TokenRouting: &TokenRouting{Types: i32([]int32{0, 1}, 2)},
		Logits:       f32([]float32{1, 2, 3, 4, 4, 3, 2, 1}, 2, 4),
		IDs:          i32(ids, 2, 1),
		Weights:      f32(make([]float32, 2), 2, 1),
	}, Stream{}))
	equal(t, ids, []int32{1, 2})
}

func TestRepackAndStridedLinear(t *testing.T) {
	ctx, matrix, product := cpu(t), make([]float32, 6), make([]float32, 2)
	check(ctx.Repack(RepackArgs{Source: f32([]float32{1, 2, 3, 4, 5, 6}, 3, 2), Destination: f32(matrix, 2, 3)}, Stream{}))
	equal(t, matrix, []float32{1, 3, 5, 2, 4, 6})
	lastColumns := Tensor{Data: Host(matrix).Slice(4, 24), DType: DTypeF32, Shape: []int{2, 2}, Strides: []int{3, 1}}
	check(ctx.Linear(LinearArgs{Matrix: &Matrix{Values: lastColumns}, Input: f32([]float32{1, 10}, 1, 2), Output: f32(product, 1, 2)}, Stream{}))
	equal(t, product, []float32{53, 64})
}

func TestQuantize(t *testing.T) {
	values, codes := [16]float32{2, -4}, make([]uint8, 16)
	check(cpu(t).Quantize(QuantizeArgs{
		Input:  f32(values[:], 1, 16),
		Output: Host(codes).Tensor(DTypeF8E4M3, 1, 16),
		Scale:  f32([]float32{2}, 1),
	}, Stream{}))
	equal(t, codes[:3], []uint8{0x38, 0xC0, 0}) // 1, -2 and 0
}

func TestPackedWeights(t *testing.T) {
	checkPackedWeights(t, DTypeNone, "sort, gemm(dequantize: gate_up), gemm(dequantize: down), combine")
}

func TestFourBitWeightsArePackedForE4M3(t *testing.T) {
	checkPackedWeights(t, DTypeF8E4M3, "sort, quantize, gemm(expand: gate_up), gemm(expand: down), combine")
}

func checkPackedWeights(t *testing.T, input DType, plan string) {
	const side = 32
	ctx := cpu(t)
	ones := Matrix{
		Encoding:   EncodingMXFP4,
		Values:     Host(bytes.Repeat([]byte{0x22}, side*side/2)).Tensor(DTypeU8, 1, side, side/2),
		Scales:     Host(bytes.Repeat([]byte{127}, side)).Tensor(DTypeF8E8M0, 1, side, 1),
		InputDType: input,
	}
	size := must(ctx.PackSize(ones))
	ones.Packed = Host(make([]byte, size)).Tensor(DTypeU8, 1, size)
	check(ctx.Pack(ones, Stream{}))
	stored := ones
	ones.Values.Data, ones.Scales.Data = Memory{}, Memory{}
	layer := owned(t, must(ctx.NewLayer(LayerOptions{Banks: []Bank{{Up: &ones, Down: &ones, Activation: &Activation{Function: ActivationReLU}}}})))
	values := [side]uint16{0x3F80} // 1, and zeros
	row := Host(values[:]).Tensor(DTypeBF16, 1, side)
	w := workspace(t, ctx, must(layer.ScratchSize(BatchLimits{Tokens: 1, TopK: 1})))
	args := LayerArgs{Input: row, Output: row, IDs: i32([]int32{0}, 1, 1), Weights: f32([]float32{1}, 1, 1)}
	equal(t, []string{must(layer.Plan(args))}, []string{plan})
	check(layer.Run(w, args, Stream{}))
	equal(t, values[:2], []uint16{0x4200, 0x4200}) // 32

	// The layer runs what is packed into its memory later.
	stored.Scales.Data = Host(bytes.Repeat([]byte{128}, side))
	check(ctx.Pack(stored, Stream{}))
	values = [side]uint16{0x3F80}
	check(layer.Run(w, args, Stream{}))
	equal(t, values[:2], []uint16{0x4300, 0x4300}) // 128
}

func TestLosslessWeightsAreMeasured(t *testing.T) {
	const side = 16
	ctx := cpu(t)
	values := make([]uint16, 2*side*side)
	for i := side * side; i < len(values); i += 2 {
		values[i] = 0x3F80 // the second expert has ones among its zeros
	}
	matrix := Matrix{Encoding: EncodingLossless, Values: Host(values).Tensor(DTypeBF16, 2, side, side)}
	needed := make([]int64, 2)
	check(ctx.PackMeasure(matrix, Host(needed).Tensor(DTypeI64, 2), Stream{}))
	least := int64(must(ctx.PackSize(matrix)))
	equal(t, needed, []int64{least, least + 512})
}

func TestRebalance(t *testing.T) {
	counts := make([]int32, 3)
	check(Rebalance(RebalanceArgs{
		Load:          f32([]float32{1, 9, 1}, 3),
		GPUs:          2,
		SlotExperts:   i32(make([]int32, 4), 4),
		ReplicaSlots:  i32(make([]int32, 6), 3, 2),
		ReplicaCounts: i32(counts, 3),
	}))
	equal(t, counts, []int32{1, 2, 1})
}
