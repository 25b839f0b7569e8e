package moekern_test

import (
	"errors"
	"runtime"
	"strings"
	"testing"
	"time"

	. "moekern"
)

const ranks = 2

func connected(t *testing.T, ctx *Context, carry func(rank int, transfer Transfer) error) []*Exchange {
	exchanges, cards := make([]*Exchange, ranks), make([]Card, ranks)
	for rank := range ranks {
		x, card, err := ctx.NewExchange(ExchangeOptions{
			Rank: rank, Ranks: ranks, Experts: experts, TopK: topK, Hidden: hidden, Capacity: tokens,
			DType: DTypeF32, Transport: TransportCallback, Timeout: time.Minute - time.Microsecond,
			AllToAll: func(transfer Transfer) error { return carry(rank, transfer) },
		})
		exchanges[rank], cards[rank] = owned(t, must(x, err)), card
	}
	check(Connect(exchanges, cards))
	return exchanges
}

func overChannels(t *testing.T, ctx *Context) []*Exchange {
	var links [ranks * ranks]chan []byte
	for i := range links {
		links[i] = make(chan []byte, 1)
	}
	return connected(t, ctx, func(rank int, transfer Transfer) error {
		for peer, part := range transfer.Send {
			message := make([]byte, part.Len())
			check(ctx.Copy(Host(message), part, transfer.Stream))
			links[rank*ranks+peer] <- message
		}
		for peer, part := range transfer.Receive {
			select {
			case message := <-links[peer*ranks+rank]:
				check(ctx.Copy(part, Host(message), transfer.Stream))
			case <-time.After(transfer.Timeout):
				return errors.New("a peer is silent")
			}
		}
		return nil
	})
}

func TestALayerOverRanksHasTheBitsOfOne(t *testing.T) {
	ctx := cpu(t)
	want, exchanges := must(whole(t, ctx).run(Stream{})), overChannels(t, ctx)
	together(ranks, func(rank int) {
		r := newRunner(t, ctx, must(ctx.NewLayer(share(rank, ranks))), exchanges[rank])
		equal(t, must(r.run(Stream{})), want)
		check(r.exchange.Status())
	})
}

func TestSteps(t *testing.T) {
	exchanges := overChannels(t, cpu(t))
	together(ranks, func(rank int) {
		x, peer := exchanges[rank], 1-rank
		row, counts := make([]float32, hidden), make([]int32, ranks)
		results := make([]float32, topK*hidden) // the first route's is the row that arrives
		weights := f32([]float32{1, 1}, 1, topK)
		check(x.Dispatch(DispatchArgs{
			Input:           f32(seeded(int64(rank), hidden), 1, hidden),
			IDs:             i32([]int32{int32(peer * experts / ranks), -1}, 1, topK),
			Weights:         weights,
			Received:        f32(results, 1, hidden),
			ReceivedIDs:     i32(make([]int32, topK), 1, topK),
			ReceivedWeights: f32(make([]float32, topK), 1, topK),
			ReceivedCounts:  i32(counts, ranks),
		}, Stream{}))
		equal(t, results[:hidden], seeded(int64(peer), hidden))
		check(x.Combine(CombineArgs{Input: f32(results, topK, hidden), Weights: weights, Output: f32(row, 1, hidden)}, Stream{}))
		equal(t, row, seeded(int64(rank), hidden))
		check(x.Sum(SumArgs{Input: i32(counts, ranks), Output: i32(counts, ranks)}, Stream{}))
		equal(t, counts, []int32{1, 1})
	})
}

func TestATransportsErrorOrPanicFailsTheExchange(t *testing.T) {
	ctx, broken := cpu(t), errors.New("the link broke")
	var kept Transfer
	var exchanges []*Exchange
	exchanges = connected(t, ctx, func(rank int, transfer Transfer) error {
		if kept = transfer; rank == 1 {
			check(exchanges[rank].Close()) // during its own step
			panic("out of cable")
		}
		return broken
	})
	load := i32([]int32{1}, 1)
	sum := SumArgs{Input: load, Output: load}
	for _, err := range []error{exchanges[0].Sum(sum, Stream{}), exchanges[0].Status()} {
		if !errors.Is(err, StatusPeerFailed) || !errors.Is(err, broken) {
			t.Error(err)
		}
	}
	if err := exchanges[1].Sum(sum, Stream{}); !errors.Is(err, StatusPeerFailed) || !strings.Contains(err.Error(), "out of cable") {
		t.Error(err)
	}
	if kept.Timeout != time.Minute {
		t.Errorf("the timeout is %v", kept.Timeout)
	}
	refused(t, ctx.Copy(kept.Receive[0], Memory{}, Stream{}), StatusInvalidHandle, "destination")
}

func TestGoexitInATransportFailsTheExchange(t *testing.T) {
	ctx := cpu(t)
	x := connected(t, ctx, func(int, Transfer) error {
		runtime.Goexit() // as t.Fatal does
		return nil
	})[0]
	r := newRunner(t, ctx, must(ctx.NewLayer(share(0, ranks))), x)
	together(1, func(int) {
		_, err := r.run(Stream{})
		t.Errorf("the step returned %v", err)
	})
	for range 3 { // the runtime panics if it finds memory that was left pinned
		runtime.GC()
	}
	load := i32([]int32{1}, 1)
	for _, err := range []error{x.Status(), x.Sum(SumArgs{Input: load, Output: load}, Stream{})} {
		if !errors.Is(err, StatusPeerFailed) || !strings.Contains(err.Error(), "Goexit") {
			t.Fatal(err)
		}
	}
	other := whole(t, ctx)
	matchesOracle(t, must(other.run(Stream{})))
	other.workspace = r.workspace
	_, err := other.run(Stream{})
	refused(t, err, StatusInvalidHandle, "workspace")
}
