"""Public calls reach every function, field and choice of the header, as the library sees them."""

import contextlib
import ctypes
import gc
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import moekern
import numpy as np
import pytest
from moekern import _abi, _blocks, _layer, _library

BF16, E4M3, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
T, E, K, H = 2, 4, 2, 128
STRUCTS = [kind for kind in vars(_abi).values() if hasattr(kind, "_fields_")]
# The structs that the library fills in.
ANSWERS = [_abi.Error, _abi.LibraryInfo, _abi.ContextInfo, _abi.Plan, _abi.Transfer]
# The field that takes an enum, where its name is not the enum's.
FIELDS = {
    "ACTIVATION": "function",
    "BALANCE": "policy",
    "EXCHANGE": "mode",
    "MAP": "map_mode",
    "NORM_WEIGHTS": "order",
    "PACKED_ENCODING": "encoding",
    "WEIGHT": "weight_order",
}


def ones(*shape: int, dtype: Any = "f") -> Any:
    return np.ones(shape, dtype)


X, IDS, WEIGHTS, ONE = ones(T, H, dtype=BF16), ones(T, K, dtype="i"), ones(T, K), ones(1)
FP8 = ones(E, 2 * H, H, dtype=E4M3), ones(E, H, H, dtype=E4M3), ones(E), ones(E)


def use_contexts() -> None:
    moekern.version(), moekern.library_info()
    context = moekern.Context(threads=1, portable=True, pinned=True)
    assert context.info.workers == 1
    context.upload(ONE), context.synchronize()
    moekern.Context(threads=1, kernels="avx2"), moekern.Context(threads=1, kernels="avx512")
    with pytest.raises(moekern.Error):
        moekern.Context("cuda:999", pdl=False, max_sms=1)


def use_routing() -> None:
    logits = ones(T, E, dtype="e")
    for score in _abi.SCORE_BY_NAME:
        moekern.route(logits, K, score, renormalize=False)
    moekern.route(logits, K, "given", keys=logits, masked_scores=ones(T, E), renormalize="floored")
    moekern.route(logits, K, bias=ones(E), groups=2, top_groups=1, group_rank="max")
    moekern.route(logits, 1, ties="higher", expert_scales=ones(E), load=ones(E, dtype="I"))
    moekern.route(logits, K, type_ranges=[range(1, E)], token_types=ones(T, dtype="i"))
    moekern.route(logits, K, token_table=IDS, token_ids=ones(T, dtype="i"))
    moekern.route(logits, K, rank_by="logit", logit_scale=2, logit_softcap=3, renormalize_epsilon=1)
    placed, slots, counts = moekern.rebalance(ones(E), E, 1, 1, 1)
    moekern.rebalance(ones(E), E, 1, 1, 1, policy="refined", previous=placed, slack=0.5)
    moekern.route(logits, K, replica_slots=slots, replica_counts=counts, replica_offset=1)


def use_stages() -> None:
    moekern.align_batched(ones(E, dtype="i"), T, 16, tail=0)
    blocks = moekern.align(IDS, E, 16, expert_map=ones(E, dtype="i"), map_mode="ids"), 16
    moekern.quantize(X, ONE), moekern.quantize(X, quantization="tokens")
    x, x_scale = moekern.quantize(X)
    w, scale = FP8[1], ones(E, 1, 1)
    gated = {"up": w, "weight_scale": scale, "up_scale": scale, "activation": "relu"}
    gated |= {"routes_per_row": K, "quantize_output": True}
    moekern.gemm(x, w, *blocks, **gated, x_scale=x_scale, quantization="power_of_two")
    moekern.gemm(x, w, *blocks, **gated, x_scale=ONE, output_scale=ONE)
    shard = {"weight_scale": ones(E, 2, 2), "first_row": 16, "first_col": 16, "bias": ones(E, H)}
    weighed = {"route_weights": WEIGHTS, "weight_order": "after_bias", "routes_per_row": K}
    rows = moekern.gemm(X, w, *blocks, **shard, **weighed)
    moekern.combine(
        rows, WEIGHTS, IDS, E, identity_experts=1, x=X, shared=X, shared_weights=ones(T)
    )
    for function in _abi.ACTIVATION_BY_NAME:
        moekern.linear(X, moekern.repack(X.T.copy()), activation=function, settled=True)
    scales = dict.fromkeys(("x_scale", "weight_scale", "up_scale", "output_scale"), ONE)
    moekern.linear(x, x, up=x, **scales, positions=ones(T, dtype="i"))


def use_packing() -> None:
    values = ones(1, 16, 16, dtype="B")
    moekern.pack(values, ones(1, 16, 1, dtype=E8M0), "mxfp4", input_dtype=E4M3)
    nvfp4 = moekern.pack(values, ones(1, 16, 2, dtype=E4M3), "nvfp4", global_scales=ONE)
    moekern.gemm(X[:, :32], nvfp4, moekern.align(IDS[:, :1], 1, 16), 16)
    moekern.pack(ones(16, 16, dtype=BF16), encoding="lossless")
    for encoding in _abi.PACKED_ENCODING_BY_NAME:
        with pytest.raises(moekern.Error):  # f32 arrays suit none, but the library must be asked
            moekern.pack(ones(1, 1, 1), ones(1, 1, 1), encoding, zero_points=ones(1, 1, 1))


def use_blocks() -> None:
    x, blocks = ones(T, 256, dtype=BF16), (moekern.align(IDS[:, :1], 1, 16), 16)
    for weights in (
        moekern.Blocks(ones(16, 256, dtype="b"), "int8", ones(16, 2), input_dtype="int8"),
        moekern.Blocks(ones(16, 256, dtype=E4M3), "mxfp8", ones(16, 8, dtype=E8M0)),
        *(
            moekern.Blocks(ones(16, 256 // count * size, dtype="B"), encoding)
            for encoding, (count, size) in _blocks.GGUF_BLOCKS.items()
        ),
    ):
        moekern.gemm(x, weights, *blocks)


def use_layers() -> None:
    plain = ones(E, 2 * H, H, dtype=BF16), ones(E, H, H, dtype=BF16)
    bank = moekern.Bank(*plain, activation=moekern.Activation(limit=7, alpha=2, up_offset=1))
    shared = {"shared": moekern.Bank(plain[0][0], plain[1][0]), "shared_gate": X[0]}
    mapped = {"expert_map": ones(E, dtype="i"), "identity_experts": 1}
    layer = moekern.Layer(bank, top_k=K, router=ones(E, H), **shared, **mapped)
    layer(X, router_input=X, masked_scores=ones(T, E)), layer(X, logits=ones(T, E)), layer.plan(X)
    layer(X, chosen_ids=IDS.copy(), chosen_weights=WEIGHTS.copy()), moekern.Layer.check(bank)
    norm, situ = moekern.Norm(ones(H), epsilon=1), moekern.Activation(softcap=4, up_softcap=25)
    latent = moekern.Latent(
        ones(H, H), ones(H, H), norm, moekern.Norm(epsilon=1, weights_first=True)
    )
    moekern.Layer(moekern.Bank(*plain, activation=situ, norm=norm), latent=latent)
    moekern.Layer(moekern.Bank(*FP8, input_scale=ONE, down_input_scale=ONE))
    moekern.Layer(*FP8, quantization="none", weighting="input")(X, ids=IDS, weights=WEIGHTS)


def use_exchanges() -> None:
    context, (transport,) = moekern.Context(threads=1), moekern.thread_transports(1)
    sizes, (x, x_scale) = (E, K, H, T), moekern.quantize(X)
    with pytest.raises(moekern.Error):  # the CPU has no NCCL
        moekern.Exchange(1, 2, *sizes, context=context, transport="nccl", nccl_comm=1, mode="lean")
    options = {"payload": "float8_e4m3fn", "counts": "exact", "route_capacity": T * K}
    with moekern.Exchange(
        0, 1, *sizes, context=context, transport=transport, **options
    ) as exchange:
        moekern.connect([exchange])
        exchange.dispatch(x, IDS, WEIGHTS, x_scale=x_scale)
        exchange.combine(ones(T * K, H, dtype=BF16), WEIGHTS)
        layer = moekern.Layer(*FP8, context=context)
        layer(x, x_scale=x_scale, ids=IDS, weights=WEIGHTS, exchange=exchange)
        exchange.sum(ones(E, dtype="i")), exchange.check()


class Seen:
    """What crossed the ABI."""

    def __init__(self) -> None:
        self.functions: set[str] = set()
        self.fields: set[str] = set()  # given other than as zero, or read from an answer
        self.numbers: set[tuple[str, int]] = set()

    def spy(self, name: str, function: Callable[..., int]) -> Callable[..., int]:
        def call(*arguments: Any) -> int:
            self.functions.add(name)
            for argument in arguments:
                self.walk(argument)
            return function(*arguments)

        return call

    def walk(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, ctypes._Pointer) and value:
            self.walk(value.contents)
        elif isinstance(value, ctypes.Array):
            for item in value:
                self.walk(item)
        elif kind in STRUCTS and kind not in ANSWERS:
            for name, _ in kind._fields_:
                field, content = getattr(kind, name), getattr(value, name)
                if any(bytes(value)[field.offset : field.offset + field.size]):
                    self.fields.add(f"{kind.__name__}.{name}")
                if isinstance(content, int):
                    self.numbers.add((name, content))
                self.walk(content)

    def watched(self, kind: type, name: str) -> property:
        field = getattr(kind, name)

        def read(struct: Any) -> Any:
            self.fields.add(f"{kind.__name__}.{name}")
            return field.__get__(struct)

        return property(read, field.__set__)


@contextlib.contextmanager
def watching() -> Iterator[Seen]:
    seen, functions = Seen(), _library._functions()
    with pytest.MonkeyPatch.context() as patch:
        for name, function in functions.items():
            patch.setitem(functions, name, seen.spy(name, function))
        # A layer's usual call goes past that table, with its arguments as bytes.
        describe = moekern.Layer._describe

        def describing(*arguments: Any) -> Any:
            args, out = describe(*arguments)
            return _layer._as_struct(args), out

        patch.setattr(moekern.Layer, "_describe", describing)
        for kind in ANSWERS:
            for name, _ in kind._fields_:
                patch.setattr(kind, name, seen.watched(kind, name))
        yield seen
        gc.collect()  # destroys the handles


@pytest.fixture(scope="module")
def seen() -> Seen:
    with watching() as seen:
        use_contexts(), use_routing(), use_stages(), use_packing(), use_blocks()
        use_layers(), use_exchanges()
    return seen


def test_every_function_is_called(seen: Seen) -> None:
    assert _abi.FUNCTIONS.keys() - seen.functions == {"status_name"}  # Status has the names itself


def test_every_field_is_given_or_read(seen: Seen) -> None:
    fields = {f"{kind.__name__}.{name}" for kind in STRUCTS for name, _ in kind._fields_}
    fields -= {f"{kind.__name__}.struct_size" for kind in ANSWERS}
    assert {field for field in fields - seen.fields if not field.endswith(".reserved")} == {
        "Error.status",  # calls return it too
        "RepackArgs.layout",  # its only value is zero
        "Transfer.ranks",  # the exchange's
        "Transfer.stream",  # a transport runs in the current one
    }


def test_every_choice_is_offered(seen: Seen) -> None:
    missing = [
        f"{prefix}_{name.upper()}"
        for key, choices in vars(_abi).items()
        if (prefix := key.removesuffix("_BY_NAME")) not in (key, "STATUS")
        for name, value in choices.items()
        if value and (FIELDS.get(prefix, prefix.lower()), value) not in seen.numbers
    ]
    assert missing == []


def test_statuses_have_the_librarys_names() -> None:
    for status in moekern.Status:
        name = _library._functions()["status_name"](status).decode()
        assert name.upper().replace(" ", "_").removesuffix("_ERROR") == status.name.removesuffix(
            "_ERROR"
        )
