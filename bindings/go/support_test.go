package moekern_test

import (
	"errors"
	"io"
	"math"
	"math/rand"
	"os"
	"slices"
	"strings"
	"testing"

	. "moekern"
)

const experts, topK, hidden, width, tokens = 4, 2, 32, 16, 5

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func owned[T io.Closer](t *testing.T, handle T) T {
	t.Cleanup(func() { check(handle.Close()) })
	return handle
}

func cpu(t *testing.T) *Context {
	return owned(t, must(NewContext(ContextOptions{Backend: BackendCPU, Threads: 2})))
}

func cuda(t *testing.T) *Context {
	ctx, err := NewContext(ContextOptions{Backend: BackendCUDA})
	if errors.Is(err, StatusUnavailable) && os.Getenv("MOEKERN_TEST_REQUIRE_GPU") != "1" {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	return owned(t, ctx)
}

func refused(t *testing.T, err error, status Status, words string) {
	t.Helper()
	var failure *Error
	if !errors.Is(err, status) || !errors.As(err, &failure) || !strings.Contains(failure.Message, words) {
		t.Errorf("got %v, want %v with %q", err, status, words)
	}
}

func equal[T comparable](t *testing.T, got, want []T) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func f32(values []float32, shape ...int) Tensor { return Host(values).Tensor(DTypeF32, shape...) }
func i32(values []int32, shape ...int) Tensor   { return Host(values).Tensor(DTypeI32, shape...) }

func seeded(seed int64, count int) []float32 {
	random, values := rand.New(rand.NewSource(seed)), make([]float32, count)
	for i := range values {
		values[i] = random.Float32() - 0.5
	}
	return values
}

func up() []float32     { return seeded(1, experts*width*hidden) }
func down() []float32   { return seeded(2, experts*hidden*width) }
func input() []float32  { return seeded(3, tokens*hidden) }
func logits() []float32 { return seeded(4, tokens*experts) }

// share is one rank's part of a layer of ReLU experts, in slices that nothing else refers to.
func share(rank, ranks int) LayerOptions {
	count := experts / ranks
	first := rank * count * width * hidden
	return LayerOptions{Ranks: ranks, Routing: &Routing{TopK: topK}, Banks: []Bank{{
		Up:         &Matrix{Values: f32(up()[first:], count, width, hidden)},
		Down:       &Matrix{Values: f32(down()[first:], count, hidden, width)},
		Activation: &Activation{Function: ActivationReLU},
	}}}
}

func workspace(t *testing.T, ctx *Context, bytes int) *Workspace {
	scratch := must(ctx.NewBuffer(bytes))
	defer scratch.Close()
	return owned(t, must(ctx.NewWorkspace(scratch.Memory())))
}

type runner struct {
	layer     *Layer
	workspace *Workspace
	exchange  *Exchange
}

func newRunner(t *testing.T, ctx *Context, layer *Layer, x *Exchange) runner {
	bytes := must(layer.ScratchSize(BatchLimits{Tokens: tokens, Exchange: x}))
	return runner{owned(t, layer), workspace(t, ctx, bytes), x}
}

func whole(t *testing.T, ctx *Context) runner {
	return newRunner(t, ctx, must(ctx.NewLayer(share(0, 1))), nil)
}

func (r runner) run(s Stream) ([]float32, error) {
	output := make([]float32, tokens*hidden)
	return output, r.layer.Run(r.workspace, LayerArgs{
		Input:    f32(input(), tokens, hidden),
		Logits:   f32(logits(), tokens, experts),
		Output:   f32(output, tokens, hidden),
		Exchange: r.exchange,
	}, s)
}

// matchesOracle compares with the layer of share(0, 1) in fp64.
func matchesOracle(t *testing.T, output []float32) {
	t.Helper()
	x, ups, downs := input(), up(), down()
	for token := range tokens {
		row := logits()[token*experts:][:experts]
		ranked := slices.Clone(row)
		slices.Sort(ranked)
		var want [hidden]float64
		var total float64
		for _, logit := range ranked[experts-topK:] {
			expert, score := slices.Index(row, logit), math.Exp(float64(logit))
			total += score
			for i := range width {
				var sum float64
				for h := range hidden {
					sum += float64(ups[(expert*width+i)*hidden+h]) * float64(x[token*hidden+h])
				}
				for h := range hidden {
					want[h] += score * max(sum, 0) * float64(downs[(expert*hidden+h)*width+i])
				}
			}
		}
		for h := range hidden {
			if got := float64(output[token*hidden+h]); !(math.Abs(got-want[h]/total) < 1e-5) {
				t.Errorf("output[%d][%d] is %v, want %v", token, h, got, want[h]/total)
				return
			}
		}
	}
}
