import moekern
import numpy as np
import pytest

LOAD = [
    [90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86],
    [20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27],
]
PUBLISHED = [
    [5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1],
    [7, 10, 6, 8, 6, 11, 8, 9, 2, 4, 5, 1, 5, 0, 3, 1],
]
LAYOUT = {"slots": 16, "groups": 4, "nodes": 2, "gpus": 8}


def hottest(load, slot_to_expert, gpus):
    shares = (np.asarray(load) / np.bincount(slot_to_expert))[slot_to_expert]
    return shares.reshape(gpus, -1).sum(1).max()


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
def test_published_example(arrays, dtype):
    results = moekern.rebalance(arrays.put(np.array(LOAD, dtype)), 16, 4, 2, 8)
    slot_to_expert, expert_to_slots, replicas = results = [arrays.get(one) for one in results]
    assert {one.dtype for one in results} == {np.dtype("int64")}
    assert slot_to_expert.tolist() == PUBLISHED
    assert replicas.tolist() == [np.bincount(layer).tolist() for layer in PUBLISHED]
    assert expert_to_slots.shape == (2, 12, 2)
    assert expert_to_slots[0, :2].tolist() == [[12, -1], [15, 13]]
    for layer, expert in np.ndindex(2, 12):
        listed = expert_to_slots[layer, expert]
        assert sorted(listed[listed >= 0]) == list(np.flatnonzero(slot_to_expert[layer] == expert))


def test_lists_views_one_layer_and_none():
    assert moekern.rebalance(LOAD, **LAYOUT)[0].tolist() == PUBLISHED
    assert moekern.rebalance(np.asfortranarray(LOAD), **LAYOUT)[0].tolist() == PUBLISHED
    one = moekern.rebalance(LOAD[1], **LAYOUT)
    assert [result.shape for result in one] == [(16,), (12, 2), (12,)]
    assert one[0].tolist() == PUBLISHED[1]
    none = moekern.rebalance(np.zeros((0, 12)), **LAYOUT)
    assert [result.shape for result in none] == [(0, 16), (0, 12, 1), (0, 12)]


@pytest.mark.parametrize("width", [2, 3, 9])
def test_fixed_width(width):
    narrow = moekern.rebalance(LOAD, **LAYOUT)[1]
    wide = moekern.rebalance(LOAD, **LAYOUT, width=width)[1]
    assert np.array_equal(
        wide, np.pad(narrow, [(0, 0), (0, 0), (0, width - 2)], constant_values=-1)
    )


def test_refined_and_previous(arrays):
    load = arrays.put(np.array(LOAD))
    placed = moekern.rebalance(load, **LAYOUT, policy="refined")[0]
    refined = arrays.get(placed)
    assert hottest(LOAD[0], refined[0], 8) < hottest(LOAD[0], PUBLISHED[0], 8)

    again = moekern.rebalance(load, **LAYOUT, policy="refined", previous=placed)[0]
    assert np.array_equal(arrays.get(again), refined)
    for slack, stays in [(0, False), (0.5, True)]:
        kept = moekern.rebalance(load, **LAYOUT, policy="refined", previous=PUBLISHED, slack=slack)
        assert (arrays.get(kept[0]).tolist() == PUBLISHED) is stays


def test_refined_holds_no_expert_twice_on_a_gpu():
    load = np.random.default_rng(0).lognormal(9, 0.7, (8, 256))
    load[-1] = 0

    def repeats(placed):
        return (np.diff(np.sort(placed.reshape(8, 32, 9))) == 0).sum()

    eplb = moekern.rebalance(load, 288, 16, 2, 32)[0]
    assert repeats(eplb) > 0
    for options in [{}, {"previous": eplb, "slack": 1}]:
        assert repeats(moekern.rebalance(load, 288, 16, 2, 32, policy="refined", **options)[0]) == 0


def test_counters_become_tables_that_routing_follows(arrays):
    random = np.random.default_rng(0)
    logits = random.normal(size=(600, 12)) + np.linspace(0, 2, 12)
    logits = arrays.put(logits.astype("float32"))
    load = arrays.put(np.zeros(12, "int32"))
    _, experts = moekern.route(logits, top_k=2, load=load)
    slot_to_expert, expert_to_slots, replicas = moekern.rebalance(load, 16, 1, 1, 4)
    _, slots = moekern.route(
        logits, top_k=2, replica_slots=expert_to_slots, replica_counts=replicas
    )
    experts, slots = arrays.get(experts), arrays.get(slots)
    assert np.array_equal(arrays.get(slot_to_expert)[slots], experts)
    assert np.bincount(slots.ravel() // 4).max() < np.bincount(experts.ravel() // 3).max() / 1.5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"load": [LOAD]}, r"load has shape \[1, 2, 12\]"),
        ({"load": [[1, 2], [3]]}, "load must be an array of numbers"),
        ({"load": ["1"] * 12}, "load must be an array of numbers"),
        ({"load": []}, "the expert count is 0"),
        ({"load": np.ones((1025, 12))}, "the layer count is 1025"),
        ({"load": [LOAD[0], [-1] * 12]}, r"in layer 1, args.load\[0\] is -1"),
        ({"load": [1e39] * 12}, r"args.load\[0\] is inf"),
        ({"slots": 8}, "slots is 8"),
        ({"groups": 5}, "args.groups is 5"),
        ({"nodes": 0}, "nodes is 0"),
        ({"gpus": 8.0}, "gpus is 8.0"),
        ({"policy": "best"}, "policy is 'best'"),
        ({"slack": -1}, "args.slack is -1"),
        ({"width": 1}, "is 1, but must be at least 2"),
        ({"previous": PUBLISHED[0]}, r"previous has shape \[16\]"),
        ({"previous": np.array(PUBLISHED, float)}, "previous must be an array of numbers"),
        ({"previous": np.zeros((2, 16), int)}, "has no slot for expert 1"),
    ],
)
def test_refusals(change, words):
    with pytest.raises(moekern.Error, match=words):
        moekern.rebalance(**{"load": LOAD, **LAYOUT, **change})
