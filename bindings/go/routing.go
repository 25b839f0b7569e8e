package moekern

// #include "abi.h"
import "C"

// ExpertRange is the experts from First to First + Count - 1.
type ExpertRange struct{ First, Count int }

func (c *call) expertRange(r ExpertRange) C.moekern_expert_range {
	return C.moekern_expert_range{
		first: c.size("first", r.First),
		count: c.size("count", r.Count),
	}
}

// Routing says how logits become ids and weights.
type Routing struct {
	Bias               Tensor
	TopK               int
	Score              Score
	Groups             int
	TopGroups          int
	GroupRank          GroupRank
	Renormalize        Renormalize
	Scale              float32
	Ties               Ties
	SparseMixerEpsilon float32
	ExpertScales       Tensor
	TypeRanges         []ExpertRange
	TokenTable         Tensor
	ReplicaSlots       Tensor
	ReplicaCounts      Tensor
	Load               Tensor
	RenormalizeEpsilon float32
	RankBy             RankBy
	LogitScale         float32
	LogitSoftcap       float32
}

func (a *Routing) c(c *call) *C.moekern_routing {
	if a == nil {
		return nil
	}
	return pinned(c, C.moekern_routing{
		struct_size:         C.sizeof_moekern_routing,
		bias:                c.tensor("bias", a.Bias),
		top_k:               c.size("top_k", a.TopK),
		score:               C.int(a.Score),
		groups:              c.size("groups", a.Groups),
		top_groups:          c.size("top_groups", a.TopGroups),
		group_rank:          C.int(a.GroupRank),
		renormalize:         C.int(a.Renormalize),
		scale:               C.float(a.Scale),
		ties:                C.int(a.Ties),
		sparsemixer_epsilon: C.float(a.SparseMixerEpsilon),
		expert_scales:       c.tensor("expert_scales", a.ExpertScales),
		type_ranges:         array(c, a.TypeRanges, c.expertRange),
		type_count:          C.size_t(len(a.TypeRanges)),
		token_table:         c.tensor("token_table", a.TokenTable),
		replica_slots:       c.tensor("replica_slots", a.ReplicaSlots),
		replica_counts:      c.tensor("replica_counts", a.ReplicaCounts),
		load:                c.tensor("load", a.Load),
		renormalize_epsilon: C.float(a.RenormalizeEpsilon),
		rank_by:             C.int(a.RankBy),
		logit_scale:         C.float(a.LogitScale),
		logit_softcap:       C.float(a.LogitSoftcap),
	})
}

// TokenRouting is what a call adds to its logits.
type TokenRouting struct {
	Keys          Tensor
	Types         Tensor
	TokenIDs      Tensor
	MaskedScores  Tensor
	ReplicaOffset int
}

func (a *TokenRouting) c(c *call) *C.moekern_token_routing {
	if a == nil {
		return nil
	}
	return pinned(c, C.moekern_token_routing{
		struct_size:    C.sizeof_moekern_token_routing,
		keys:           c.tensor("keys", a.Keys),
		types:          c.tensor("types", a.Types),
		token_ids:      c.tensor("token_ids", a.TokenIDs),
		masked_scores:  c.tensor("masked_scores", a.MaskedScores),
		replica_offset: c.size("replica_offset", a.ReplicaOffset),
	})
}

// RouteArgs are those of [Context.Route].
type RouteArgs struct {
	Routing      *Routing
	Logits       Tensor
	IDs          Tensor
	Weights      Tensor
	TokenRouting *TokenRouting
}

func (a *RouteArgs) c(c *call) *C.moekern_route_args {
	return pinned(c, C.moekern_route_args{
		struct_size:   C.sizeof_moekern_route_args,
		routing:       a.Routing.c(c),
		logits:        c.tensor("logits", a.Logits),
		ids:           c.tensor("ids", a.IDs),
		weights:       c.tensor("weights", a.Weights),
		token_routing: a.TokenRouting.c(c),
	})
}

// Route enqueues the choice of experts.
func (ctx *Context) Route(args RouteArgs, s Stream) error {
	var c call
	context, a, stream := c.context(ctx), args.c(&c), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_route(context, a, stream, e) })
}

// RebalanceArgs are those of [Rebalance], all in host memory.
type RebalanceArgs struct {
	Load          Tensor
	Groups        int
	Nodes         int
	GPUs          int
	SlotExperts   Tensor
	ReplicaSlots  Tensor
	ReplicaCounts Tensor
	Previous      Tensor
	Slack         float32
	Policy        BalancePolicy
}

func (a *RebalanceArgs) c(c *call) *C.moekern_rebalance_args {
	return pinned(c, C.moekern_rebalance_args{
		struct_size:    C.sizeof_moekern_rebalance_args,
		load:           c.tensor("load", a.Load),
		groups:         c.size("groups", a.Groups),
		nodes:          c.size("nodes", a.Nodes),
		gpus:           c.size("gpus", a.GPUs),
		slot_experts:   c.tensor("slot_experts", a.SlotExperts),
		replica_slots:  c.tensor("replica_slots", a.ReplicaSlots),
		replica_counts: c.tensor("replica_counts", a.ReplicaCounts),
		previous:       c.tensor("previous", a.Previous),
		slack:          C.float(a.Slack),
		policy:         C.int(a.Policy),
	})
}

// Rebalance places experts, and replicas of the busy ones, in the slots of several GPUs.
func Rebalance(args RebalanceArgs) error {
	c := call{space: hostSpace}
	a := args.c(&c)
	return c.run(func(e *C.moekern_error) { C.moekern_rebalance(a, e) })
}
