package moekern

// #include "abi.h"
import "C"

import (
	"cmp"
	"time"
	"unsafe"
)

// Exchange joins ranks that each hold a share of the experts.
type Exchange handle

// Card is what the other ranks must know of one. Carry it to them by any means.
type Card [C.sizeof_moekern_exchange_card]byte

// ExchangeOptions must agree on all ranks, from Ranks to Transport.
type ExchangeOptions struct {
	Rank          int
	Ranks         int
	Experts       int
	TopK          int
	Hidden        int
	Capacity      int
	RouteCapacity int
	PayloadScales int
	DType         DType
	Payload       DType
	Mode          ExchangeMode
	Counts        Counts
	Transport     Transport
	Timeout       time.Duration  // rounded up to milliseconds; 0 means 30 s
	NCCLComm      unsafe.Pointer // an ncclComm_t that outlives the exchange, or nil
	AllToAll      AllToAll       // exactly with TransportCallback
}

func (a *ExchangeOptions) c(c *call) *C.moekern_exchange_options {
	return pinned(c, C.moekern_exchange_options{
		struct_size:    C.sizeof_moekern_exchange_options,
		rank:           c.size("rank", a.Rank),
		ranks:          c.size("ranks", a.Ranks),
		experts:        c.size("experts", a.Experts),
		top_k:          c.size("top_k", a.TopK),
		hidden:         c.size("hidden", a.Hidden),
		capacity:       c.size("capacity", a.Capacity),
		route_capacity: c.size("route_capacity", a.RouteCapacity),
		payload_scales: c.size("payload_scales", a.PayloadScales),
		dtype:          C.int(a.DType),
		payload:        C.int(a.Payload),
		mode:           C.int(a.Mode),
		counts:         C.int(a.Counts),
		transport:      C.int(a.Transport),
		timeout_ms:     c.milliseconds(a.Timeout),
		nccl_comm:      a.NCCLComm,
	})
}

// milliseconds rounds away from 0, which would mean the default.
func (c *call) milliseconds(timeout time.Duration) C.size_t {
	whole := int(timeout.Milliseconds())
	return c.size("timeout_ms", whole+cmp.Compare(timeout%time.Millisecond, 0))
}

// NewExchange allocates this rank's buffers, and waits for nobody.
func (ctx *Context) NewExchange(options ExchangeOptions) (*Exchange, Card, error) {
	var c call
	var exchange C.moekern_exchange
	var card C.moekern_exchange_card
	context, chosen, x := c.context(ctx), options.c(&c), new(Exchange)
	if options.AllToAll != nil {
		chosen.all_to_all, chosen.user = c.callback(transport{options.AllToAll, (*handle)(x)})
	}
	x, err := opened(x, c.create((*handle)(x), func(e *C.moekern_error) C.size_t {
		C.moekern_exchange_create(context, chosen, &exchange, &card, e)
		return exchange.opaque
	}, func(e *C.moekern_error) { C.moekern_exchange_destroy(exchange, e) }))
	return x, *(*Card)(unsafe.Pointer(&card)), err
}

// Connect joins the ranks that this goroutine drives to the others, given every rank's card.
func Connect(exchanges []*Exchange, cards []Card) error {
	var c call
	own := array(&c, exchanges, c.useExchange)
	all := array(&c, cards, func(card Card) (aligned C.moekern_exchange_card) {
		*(*Card)(unsafe.Pointer(&aligned)) = card
		return aligned
	})
	return c.run(func(e *C.moekern_error) {
		C.moekern_exchange_connect(own, C.size_t(len(exchanges)), all, C.size_t(len(cards)), e)
	})
}

// Close needs no call of any peer, and does not end a step that is waiting for one.
func (x *Exchange) Close() error { return (*handle)(x).close() }

func (c *call) useExchange(x *Exchange) C.moekern_exchange {
	c.exchange = (*handle)(x)
	id := c.on("exchange", c.exchange)
	if c.refusal == nil && x.cause.Load() == &errGoexit { // the library cannot know
		c.refusal = &Error{Status: StatusPeerFailed, Message: "a step of the exchange never ended", Cause: errGoexit}
	}
	return C.moekern_exchange{opaque: id}
}

func (c *call) optionalExchange(x *Exchange) C.moekern_exchange {
	if x == nil {
		return C.moekern_exchange{}
	}
	return c.useExchange(x)
}

// Status is the failure that the work done so far has met, or nil. It never waits.
func (x *Exchange) Status() error {
	var c call
	exchange := c.useExchange(x)
	return c.run(func(e *C.moekern_error) { C.moekern_exchange_status(exchange, e) })
}

// DispatchArgs are those of [Exchange.Dispatch].
type DispatchArgs struct {
	Input           Tensor
	InputScales     Tensor
	IDs             Tensor
	Weights         Tensor
	Received        Tensor
	ReceivedScales  Tensor
	ReceivedIDs     Tensor
	ReceivedWeights Tensor
	ReceivedCounts  Tensor
}

func (a *DispatchArgs) c(c *call) *C.moekern_dispatch_args {
	return pinned(c, C.moekern_dispatch_args{
		struct_size:      C.sizeof_moekern_dispatch_args,
		input:            c.tensor("input", a.Input),
		input_scales:     c.tensor("input_scales", a.InputScales),
		ids:              c.tensor("ids", a.IDs),
		weights:          c.tensor("weights", a.Weights),
		received:         c.tensor("received", a.Received),
		received_scales:  c.tensor("received_scales", a.ReceivedScales),
		received_ids:     c.tensor("received_ids", a.ReceivedIDs),
		received_weights: c.tensor("received_weights", a.ReceivedWeights),
		received_counts:  c.tensor("received_counts", a.ReceivedCounts),
	})
}

// Dispatch enqueues a step that takes tokens to the ranks of their experts.
func (x *Exchange) Dispatch(args DispatchArgs, s Stream) error {
	var c call
	exchange, a, stream := c.useExchange(x), args.c(&c), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_exchange_dispatch(exchange, a, stream, e) })
}

// Combine enqueues a step that brings the last dispatch's results back and sums them.
func (x *Exchange) Combine(args CombineArgs, s Stream) error {
	var c call
	exchange, a, stream := c.useExchange(x), args.c(&c), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_exchange_combine(exchange, a, stream, e) })
}

// SumArgs are those of [Exchange.Sum].
type SumArgs struct {
	Input  Tensor
	Output Tensor
}

func (a *SumArgs) c(c *call) *C.moekern_sum_args {
	return pinned(c, C.moekern_sum_args{
		struct_size: C.sizeof_moekern_sum_args,
		input:       c.tensor("input", a.Input),
		output:      c.tensor("output", a.Output),
	})
}

// Sum enqueues a step that gives every rank the sum of all inputs.
func (x *Exchange) Sum(args SumArgs, s Stream) error {
	var c call
	exchange, a, stream := c.useExchange(x), args.c(&c), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_exchange_sum(exchange, a, stream, e) })
}
