"""However moekern is chosen for a model, it runs or says why not."""

import copy
import types

import moekern
import pytest
from moekern._check import oracle

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from experts_modules import class_of, error  # noqa: E402
from moekern.transformers import install  # noqa: E402
from small_models import SMALL, small_model, small_tokens  # noqa: E402
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts  # noqa: E402


def from_pretrained(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, experts_implementation="moekern")


def from_config(model, _):
    config = copy.deepcopy(model.config)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="moekern")


def construct(model, _):
    config = model.config.from_dict(model.config.to_dict() | {"experts_implementation": "moekern"})
    return type(model)(config)


SWITCHES = {
    "install": lambda model, _: install(model),
    "set": lambda model, _: model.set_experts_implementation("moekern"),
    "set by a dict": lambda model, _: model.set_experts_implementation({"": "moekern"}),
}
WAYS = SWITCHES | {way.__name__: way for way in (from_pretrained, from_config, construct)}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("llama", "LlamaForCausalLM has no MoE layer"),
        ("llama4_text", r"\(Llama4TextExperts\) does not use transformers' experts interface"),
        ("jetmoe", r"\(JetMoeParallelExperts\) does not use"),
    ],
)
def test_a_model_that_would_never_call_moekern_is_refused(way, kind, message, tmp_path):
    model = small_model(kind, head_dim=16, intermediate_size_mlp=48) if kind != "jetmoe" else None
    model = model or small_model(kind, num_experts_per_tok=2, kv_channels=16)
    own = model.get_experts_implementation()
    with pytest.raises(moekern.Error, match=message):
        WAYS[way](model, tmp_path)
    assert model.get_experts_implementation() == own


def quantize(model, layers):
    for layer in model.model.layers[:layers]:
        layer.mlp.experts = Mxfp4GptOssExperts(model.config)
    return model


def gpt_oss(**options):
    return small_model("gpt_oss", head_dim=16, intermediate_size=64, **options)


@pytest.mark.parametrize("way", SWITCHES)
def test_quantised_experts_are_refused(way):
    model = quantize(gpt_oss(), 2)
    own = model.get_experts_implementation()
    with pytest.raises(moekern.Error, match="Mxfp4GptOssExperts"):
        SWITCHES[way](model, None)
    assert model.get_experts_implementation() == own


def test_experts_that_are_replaced_while_loading_are_refused(tmp_path, monkeypatch):
    model = gpt_oss()
    monkeypatch.setattr(type(model), "eval", lambda self: quantize(self, 2))  # after the weights
    with pytest.raises(moekern.Error, match="Mxfp4GptOssExperts"):
        from_pretrained(model, tmp_path)


def test_layers_that_are_left_out_are_named():
    with pytest.warns(UserWarning, match=r"not run 1 of .* model.layers.0.mlp.experts \(Mxfp4"):
        assert install(quantize(gpt_oss(), 1)) == 1


def test_a_kernel_in_place_of_the_block_is_named():
    def kernel(block, x):
        return x @ block.experts.down_proj[0]

    model = gpt_oss()
    for layer in model.model.layers:
        layer.mlp.forward = types.MethodType(kernel, layer.mlp)
    with pytest.raises(moekern.Error, match=r"is computed by .*kernel instead"):
        install(model)


def test_only_models_are_installed_on():
    with pytest.raises(moekern.Error, match="model has type Linear; it must be a transformers"):
        install(torch.nn.Linear(1, 1))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("way", ["from_pretrained", "construct", "install"])
def test_a_dense_vision_tower_is_no_obstacle(way, tmp_path):
    text = SMALL | {"model_type": "mixtral"}
    vision = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=127)
    model = transformers.LlavaForConditionalGeneration(config).eval().requires_grad_(False)
    model.set_experts_implementation("eager")
    exact = model(small_tokens()[:1, :8]).logits
    chosen = WAYS[way](model, tmp_path)
    if way != "install":
        chosen.load_state_dict(model.state_dict())
        model = chosen.eval()
    assert 0 < error(model(small_tokens()[:1, :8]).logits, exact) < oracle.F32_BOUND


def test_a_subclass_may_add_the_experts():
    class Sparse(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            self.layers[0].mlp = class_of("mixtral", "MixtralSparseMoeBlock")(config)
            self.post_init()

    config = transformers.LlamaConfig(**SMALL, experts_implementation="moekern")
    vars(config).update(num_local_experts=4, num_experts_per_tok=2, router_jitter_noise=0)
    assert Sparse(config).config._experts_implementation == "moekern"


def test_longcat():
    from checkpoints import model_of

    model, block = model_of("LongCat")
    if not hasattr(block.experts, "is_concatenated"):
        with pytest.raises(moekern.Error, match=r"\(LongcatFlashExperts\) does not use"):
            install(model)
        return
    x = torch.randn(1, 9, model.config.hidden_size)
    exact = block(x)
    assert install(model) == 2
    assert 0 < error(block(x), exact) < oracle.F32_BOUND
