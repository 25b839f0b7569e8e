package moekern_test

import (
	"errors"
	"math"
	"runtime"
	"sync"
	"testing"
	"time"

	. "moekern"
)

func together(count int, work func(i int)) {
	var group sync.WaitGroup
	for i := range count {
		group.Add(1)
		go func() {
			defer group.Done()
			work(i)
		}()
	}
	group.Wait()
}

// collected wants the finalizers to send this name, and no other.
func collected(t *testing.T, freed chan string, name string) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); len(freed) == 0 && time.Now().Before(deadline); {
		runtime.GC()
	}
	runtime.GC()
	if len(freed) != 1 || <-freed != name {
		t.Errorf("the memory named %q, and only that, must be collected", name)
	}
}

func TestBadTensorsAreRefused(t *testing.T) {
	ctx, six := cpu(t), make([]float32, 6)
	strided := func(strides ...int) Tensor {
		return Tensor{Data: Host(six), DType: DTypeF32, Shape: []int{2, 3}, Strides: strides}
	}
	for words, source := range map[string]Tensor{
		"source spans 24 bytes, but must fit in the 20": f32(six[:5], 2, 3),
		"source spans 24 bytes, but must fit in the 0":  f32(six[6:], 2, 3),
		"source spans 28 bytes":                         strided(4, 1),
		"source spans 18446744073709551615 bytes":       f32(six, 1<<32, 1<<32),
		"strides [-3 1], but none may be negative":      strided(-3, 1),
		"source has shape [-2 -3]":                      f32(six, -2, -3),
		"source has 2 sides and 1 strides":              strided(1),
		"source has 5 sides":                            f32(six, 1, 1, 1, 2, 3),
		"source.data":                                   f32(nil, 2, 3),
	} {
		err := ctx.Repack(RepackArgs{Source: source, Destination: f32(make([]float32, 6), 3, 2)}, Stream{})
		refused(t, err, StatusInvalidArgument, words)
	}
	refused(t, ctx.Copy(Host(six[:1]), Host(six[1:]), Stream{}), StatusInvalidArgument, "source has 20 bytes")
}

func TestIntegersAreNotTruncated(t *testing.T) {
	_, err := NewContext(ContextOptions{Threads: math.MaxUint32 + 2})
	refused(t, err, StatusInvalidArgument, "threads is 4294967297")
	_, err = cpu(t).NewBuffer(-1)
	refused(t, err, StatusInvalidArgument, "bytes is -1")
}

func TestCUDARefusesGoMemoryAndTheCPUDeviceMemory(t *testing.T) {
	gpu := cuda(t)
	_, err := gpu.NewLayer(share(0, 1))
	refused(t, err, StatusInvalidArgument, "is in host memory")
	memory := owned(t, must(gpu.NewBuffer(16))).Memory()
	refused(t, Rebalance(RebalanceArgs{Load: memory.Tensor(DTypeF32, 4)}), StatusInvalidArgument, "is in device memory")
	refused(t, cpu(t).Copy(Host(make([]byte, 16)), memory, Stream{}), StatusInvalidArgument, "device memory")
}

func TestSlicesMayLieBesideGoPointers(t *testing.T) {
	ctx := cpu(t)
	mixed := &struct {
		pointer  *int
		from, to [2]float32
	}{pointer: new(int), from: [2]float32{1, 2}}
	check(ctx.Copy(Host(mixed.to[:1]), Host(mixed.from[1:]), Stream{}))
	equal(t, mixed.to[:], []float32{2, 0})
	check(ctx.Repack(RepackArgs{Source: f32(mixed.from[:], 2, 1), Destination: f32(mixed.to[:], 1, 2)}, Stream{}))
	equal(t, mixed.to[:], []float32{1, 2})
}

func TestClosedAndNilHandlesAreRefused(t *testing.T) {
	ctx := cpu(t)
	r, buffer := whole(t, ctx), must(ctx.NewBuffer(4))
	check(errors.Join(r.layer.Close(), r.layer.Close(), buffer.Close(), (*Layer)(nil).Close(), new(Buffer).Close()))
	for _, r.layer = range []*Layer{r.layer, nil, new(Layer)} {
		_, err := r.run(Stream{})
		refused(t, err, StatusInvalidHandle, "layer")
	}
	refused(t, ctx.Copy(buffer.Memory(), Host([]int32{1}), Stream{}), StatusInvalidHandle, "destination")
}

func TestALayerKeepsWhatItWasMadeFrom(t *testing.T) {
	ctx, options := cpu(t), share(0, 1)
	values := &options.Banks[0].Up.Values
	buffer := must(ctx.NewBuffer(values.Data.Len()))
	check(ctx.Copy(buffer.Memory(), values.Data, Stream{}))
	values.Data = buffer.Memory()
	r := newRunner(t, ctx, must(ctx.NewLayer(options)), nil)
	check(buffer.Close())
	for range 8 { // over whatever was freed
		runtime.GC()
		other := owned(t, must(ctx.NewBuffer(buffer.Memory().Len())))
		check(ctx.Copy(other.Memory(), Host(seeded(9, experts*width*hidden)), Stream{}))
	}
	check(ctx.Close())
	matchesOracle(t, must(r.run(Stream{})))
}

func TestCloseAloneLetsGoOfWeights(t *testing.T) {
	ctx, freed := cpu(t), make(chan string, 2)
	layer := func(name string) *Layer {
		options, values := share(0, 1), up()
		runtime.SetFinalizer(&values[0], func(*float32) { freed <- name })
		options.Banks[0].Up.Values.Data = Host(values)
		return must(ctx.NewLayer(options))
	}
	layer("forgotten")
	closed := layer("closed")
	check(closed.Close())
	collected(t, freed, "closed")
	runtime.KeepAlive(closed)
}

func TestAWorkspaceHoldsOnlyItsPresentScratch(t *testing.T) {
	ctx, freed := cpu(t), make(chan string, 4)
	r := whole(t, ctx)
	bytes := must(r.layer.ScratchSize(BatchLimits{Tokens: tokens}))
	scratch := func(name string, bytes int) Memory {
		values := make([]byte, max(bytes, 4096)) // so that it is aligned
		runtime.SetFinalizer(&values[0], func(*byte) { freed <- name })
		return Host(values[:bytes])
	}
	r.workspace = must(ctx.NewWorkspace(scratch("small", 16)))
	_, err := r.run(Stream{})
	refused(t, err, StatusInvalidArgument, "scratch_bytes is 16")
	check(r.workspace.Rebind(scratch("large", bytes)))
	collected(t, freed, "small")
	refused(t, r.workspace.Rebind(scratch("askew", 16).Slice(1, 16)), StatusInvalidArgument, "aligned")
	collected(t, freed, "askew")
	closed := must(ctx.NewBuffer(16))
	check(closed.Close())
	refused(t, r.workspace.Rebind(closed.Memory()), StatusInvalidHandle, "scratch")
	matchesOracle(t, must(r.run(Stream{})))
	check(r.workspace.Close())
	collected(t, freed, "large")
	refused(t, r.workspace.Rebind(Memory{}), StatusInvalidHandle, "workspace")
	refused(t, (*Workspace)(nil).Rebind(Memory{}), StatusInvalidHandle, "workspace")
}

func TestGoroutinesRebindAWorkspaceInUse(t *testing.T) {
	ctx := cpu(t)
	r := whole(t, ctx)
	want, bytes := must(r.run(Stream{})), must(r.layer.ScratchSize(BatchLimits{Tokens: tokens}))
	together(4, func(int) {
		for range 50 {
			scratch := must(ctx.NewBuffer(bytes))
			check(errors.Join(r.workspace.Rebind(scratch.Memory()), scratch.Close()))
			equal(t, must(r.run(Stream{})), want)
		}
	})
}

func TestClosingAWorkspaceWaitsForItsWork(t *testing.T) {
	const routes = MaxTokens * MaxTopK
	ctx, got := cuda(t), []int32{0}
	zeros := func(count int) Tensor {
		memory := owned(t, must(ctx.NewBuffer(4*count))).Memory()
		check(ctx.Copy(memory, Host(make([]int32, count)), Stream{}))
		return memory.Tensor(DTypeI32, count)
	}
	align := AlignArgs{
		IDs: zeros(routes).Data.Tensor(DTypeI32, MaxTokens, MaxTopK), Experts: 1,
		Alignment: &Alignment{SortedIDs: zeros(routes), BlockExperts: zeros(routes), BlockSize: 1},
	}
	early, last := zeros(1), zeros(1)
	w := must(ctx.NewWorkspace(owned(t, must(ctx.NewBuffer(must(ctx.AlignScratchSize(align))))).Memory()))
	check(ctx.WithThreadStream(func(s Stream) error {
		align.Alignment.PaddedCount = early
		for range 200 {
			check(w.Align(align, s))
		}
		align.Alignment.PaddedCount = last
		check(errors.Join(w.Align(align, s), w.Close()))
		together(1, func(int) { // in a stream that does not wait for s
			check(ctx.WithThreadStream(func(s Stream) error { return ctx.Copy(Host(got), last.Data, s) }))
		})
		return nil
	}))
	equal(t, got, []int32{routes})
}

func TestGoroutinesShareALayerWhileItIsClosed(t *testing.T) {
	ctx := cpu(t)
	first := whole(t, ctx)
	want := must(first.run(Stream{}))
	together(8, func(i int) {
		r := runner{first.layer, whole(t, ctx).workspace, nil}
		for round := 0; ; round++ {
			if i == 0 && round == 20 {
				check(r.layer.Close())
			}
			got, err := r.run(Stream{})
			if err != nil {
				refused(t, err, StatusInvalidHandle, "layer")
				return
			}
			equal(t, got, want)
			runtime.Gosched()
		}
	})
}

func TestAThreadStreamStaysOnItsThread(t *testing.T) {
	ctx, done := cpu(t), errors.New("done")
	r := whole(t, ctx)
	var kept Stream
	err := ctx.WithThreadStream(func(s Stream) error {
		for range 50 { // each wait lets an unlocked goroutine change threads
			together(2, func(int) { refused(t, ctx.Synchronize(s), StatusInvalidArgument, "thread's own") })
			check(ctx.Synchronize(s))
		}
		matchesOracle(t, must(r.run(s)))
		kept = s
		return done
	})
	if err != done {
		t.Error(err)
	}
	refused(t, ctx.Synchronize(kept), StatusInvalidArgument, "thread's own")
	refused(t, ctx.Synchronize(UnsafeStream(2)), StatusInvalidArgument, "WithThreadStream")
	refused(t, ctx.Synchronize(UnsafeStream(1)), StatusInvalidArgument, "stream is 0x1")
}
