"""`load` with the arguments of `from_pretrained`, against that method."""

import diffusers
import pytest
import safetensors.torch
import torch
import transformers as tf

import headrace
from headrace.streaming.handle import Handle
from support.models import assert_agrees, tokens, transformers_model

CLASSIFIER = tf.AutoModelForSequenceClassification


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    transformers_model("llama")[0].bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def assert_same_state(ours, plain):
    state, expected = ours.state_dict(), plain.state_dict()
    assert state.keys() == expected.keys()
    assert all(torch.equal(state[name].clone(), values) for name, values in expected.items())
    assert all(isinstance(each, Handle) for each in ours.parameters())


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"dtype": "auto"}, torch.bfloat16),
        ({"torch_dtype": "auto"}, torch.bfloat16),
        ({"torch_dtype": torch.float16}, torch.float16),
        ({"torch_dtype": torch.float16, "dtype": "float64"}, torch.float64),
        ({"dtype": {"": torch.float16}}, torch.float16),
    ],
)
def test_dtypes(options, dtype, llama):
    model = headrace.load(llama, **options)
    assert model.dtype == model.config.dtype == dtype


def test_auto_follows_the_configuration_and_without_one_the_weights(llama):
    config = tf.AutoConfig.from_pretrained(llama, dtype=torch.float16)
    assert headrace.load(llama, dtype="auto", config=config).dtype == torch.float16
    config.dtype = None
    assert headrace.load(llama, dtype="auto", config=config).dtype == torch.bfloat16


@pytest.mark.parametrize("model_class", [tf.AutoModelForCausalLM, tf.LlamaForCausalLM])
@pytest.mark.parametrize("how", ["overrides", "object", "folder"])
def test_the_configuration_and_its_overrides(how, model_class, llama, tmp_path):
    changes = {"rms_norm_eps": 0.5, "use_cache": False}
    config = tf.AutoConfig.from_pretrained(llama, **changes)
    config.save_pretrained(tmp_path)
    options = {"overrides": changes, "object": {"config": config}, "folder": {"config": str(tmp_path)}}[how]
    options |= {"attn_implementation": "eager", "dtype": torch.float32, "low_cpu_mem_usage": True}
    ours = headrace.load(llama, model_class=model_class, **options)
    assert (ours.config.rms_norm_eps, ours.config._attn_implementation, ours.config is config) == (0.5, "eager", False)
    if how == "folder" and model_class is tf.AutoModelForCausalLM:  # An Auto class passes over a name.
        options["config"] = config
    plain = model_class.from_pretrained(llama, **options)
    assert ours.generation_config.use_cache == plain.generation_config.use_cache
    for actual, expected in zip(*(m(tokens(), output_attentions=True).attentions for m in (ours, plain)), strict=True):
        assert_agrees(actual, expected)


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_a_new_head_gets_the_values_that_transformers_would_draw(kind, tmp_path):
    transformers_model(kind)[0].save_pretrained(tmp_path)
    with pytest.raises(headrace.CheckpointError, match="allow_missing"):
        headrace.load(tmp_path, model_class=CLASSIFIER, num_labels=3)
    torch.manual_seed(3)
    plain, after = CLASSIFIER.from_pretrained(tmp_path, num_labels=3), torch.rand(1)
    torch.manual_seed(3)
    with pytest.warns(UserWarning, match="have initial values|does not use"):
        ours = headrace.load(tmp_path, model_class=CLASSIFIER, num_labels=3, allow_missing=True)
    assert torch.rand(1) == after
    assert_same_state(ours, plain)


def test_another_number_of_labels(tmp_path):
    transformers_model("vit")[0].save_pretrained(tmp_path)
    with pytest.raises(headrace.CheckpointError, match=r"'classifier\.weight' with the shape"):
        headrace.load(tmp_path, num_labels=5)
    options = {"num_labels": 5, "ignore_mismatched_sizes": True, "output_loading_info": True}
    torch.manual_seed(3)
    plain, expected = tf.AutoModelForImageClassification.from_pretrained(tmp_path, **options)
    torch.manual_seed(3)
    with pytest.warns(UserWarning, match=r"other shapes for 'classifier\.weight', 'classifier\.bias'"):
        ours, report = headrace.load(tmp_path, **options)
    assert report == expected
    assert_same_state(ours, plain)


def test_the_constructors_arguments_renamed_keys_and_a_generation_configuration(tmp_path):
    plain = tf.BertModel(transformers_model("bert")[0].config, add_pooling_layer=False)
    plain.config.save_pretrained(tmp_path)
    tensors = {name.replace("encoder.", "body."): values for name, values in plain.state_dict().items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    options = {"add_pooling_layer": False, "key_mapping": {r"^body\.": "encoder."}}
    assert_same_state(headrace.load(tmp_path, model_class=tf.BertModel, **options), plain)
    with headrace.enable():
        assert_same_state(tf.BertModel.from_pretrained(tmp_path, False, key_mapping=options["key_mapping"]), plain)

    transformers_model("llama")[0].save_pretrained(tmp_path)
    model = headrace.load(tmp_path, generation_config=tf.GenerationConfig(max_new_tokens=3))
    assert model.generate(tokens()).shape == (2, 10)


def test_a_device_map_and_max_memory_become_a_device_and_a_budget(llama, tmp_path):
    for device_map in ("auto", "cpu", {"model": "cpu", "lm_head": "disk"}):
        memory = {0: "20GiB", "cpu": "200KB", "disk": "1TB"}
        model = headrace.load(llama, device_map=device_map, max_memory=memory, offload_folder=tmp_path)
        assert (model.device.type, headrace.stats(model).budget_bytes) == ("cpu", 200_000)
    assert model.lm_head.weight._cell.store.offload_dir == tmp_path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization_config": tf.BitsAndBytesConfig(load_in_4bit=True)}, "quantization_config=.*storage_dtype"),
        ({"state_dict": {}}, "state_dict="),
        ({"tp_plan": "auto"}, "tp_plan="),
        ({"force_download": True}, "force_download="),
        ({"use_safetensors": False}, "use_safetensors=False"),
        ({"device_map": "cuda:0"}, "no device 'cuda:0'"),
        ({"budget": "1MB", "max_memory": {"cpu": "2MB"}}, "budget= and max_memory="),
        ({"max_memory": "2MB"}, "a size for each device"),
        ({"config": 3}, "config is a int"),
        ({"bugdet": "1MB"}, "takes 'bugdet'"),
        ({"attn_implementation": "quick"}, "'attn_implementation'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, message, llama):
    with pytest.raises(headrace.HeadraceError, match=message):
        headrace.load(llama, **options)


def test_a_diffusers_model_takes_overrides_too(tmp_path):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (32,)}
    plain = diffusers.UNet2DModel(layers_per_block=1, **blocks)
    plain.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"other shapes for 'conv_in\.weight'"):
        ours = headrace.load(tmp_path, in_channels=5, ignore_mismatched_sizes=True, torch_dtype=torch.bfloat16)
    assert ours(torch.ones(1, 5, 8, 8).bfloat16(), 1).sample.isfinite().all()
    assert torch.equal(ours.conv_out.weight.clone(), plain.conv_out.weight.bfloat16())
    with pytest.raises(TypeError, match="takes 'in_chanels'"):
        headrace.load(tmp_path, in_chanels=5)


def test_resized_heads_in_a_list_join_the_budget():
    sizes = {"hidden_size": 64, "num_layers": 1, "num_heads": 2, "input_vocab_size": 300, "output_vocab_size": 300}
    model = tf.BarkFineModel(tf.BarkFineConfig(n_codes_total=3, tie_word_embeddings=False, **sizes))
    headrace.stream(model, budget="2MB").resize_token_embeddings(320, mean_resizing=False)
    assert {(type(head.weight).__name__, len(head.weight)) for head in model.lm_heads} == {("Handle", 320)}


def test_a_resized_head_joins_the_budget_and_the_programs_own_does_not(llama):
    ours, plain = headrace.load(llama, budget="200KB"), tf.AutoModelForCausalLM.from_pretrained(llama, dtype="float32")
    for model in (ours, plain):
        torch.manual_seed(0)
        model.resize_token_embeddings(320, mean_resizing=False)
    assert_same_state(ours, plain)
    assert ours.lm_head.weight._cell.layout.name == "lm_head.weight"
    ours.lm_head = torch.nn.Linear(64, 2)
    assert type(ours.lm_head.weight) is torch.nn.Parameter
