"""Frozen backbones, Hugging Face's models as they come, and the scaling that they expect."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedrobust as fr
from fedrobust.models.constants import constants, share_frozen_parameters
from fedrobust.models.copying import copied
from tests.models.plain_loop import DATA, assert_same_model, plain_loop, seeded, simulated
from tests.support.data import random_federation
from tests.support.runs import quietly

pytestmark = pytest.mark.usefixtures("no_kernels", "no_report")


def with_backbone():
    backbone = nn.Sequential(nn.Linear(6, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh())
    return nn.Sequential(backbone.requires_grad_(False), nn.Linear(256, 3))


class Drifting(nn.Module):
    """Its frozen layer is large, but no constant."""

    def __init__(self, rebinds):
        super().__init__()
        self.layers, self._rebinds = with_backbone(), rebinds

    def forward(self, x):
        weight = self.layers[0][2].weight
        if self.training and self._rebinds:
            weight.data = 0.9 * weight.data
        elif self.training:
            weight.data.mul_(0.9)
        return self.layers(x)


@pytest.mark.parametrize("build", [with_backbone, lambda: Drifting(True), lambda: Drifting(False)])
def test_a_frozen_backbone_trains_as_in_a_plain_loop_and_is_left_alone(build):
    module = seeded(build)
    result = simulated(module, DATA)
    training = result.users["user"][result.users["split"] == "train"]
    wanted = plain_loop(lambda: (seeded(build), nn.CrossEntropyLoss()), DATA, training)
    assert_same_model(result, wanted)
    torch.testing.assert_close(module.state_dict(), seeded(build).state_dict(), atol=0, rtol=0)


def test_every_copy_of_a_backbone_is_one_until_a_result_hands_its_model_out():
    addresses, module = set(), with_backbone()
    module[0][2].forward = lambda x, layer=module[0][2]: (
        addresses.add(layer.weight.data_ptr()) or nn.Linear.forward(layer, x)
    )
    options = {"rounds": 2, "split": "within", "progress": False}
    first, second = fr.sweep(DATA, module, ["fedavg"], seeds=[0, 1], **options).results
    assert len(addresses) == 1
    before = second.outputs(DATA.features)
    first.model[0][2].weight.data.zero_()  # as merging LoRA's weights would change it
    assert torch.equal(second.outputs(DATA.features), before)
    assert type(first.model[0][2].weight) is nn.Parameter


def test_a_pickled_backbone_is_a_view_of_the_buffer_that_ray_shares():
    module, buffers = with_backbone(), []
    share_frozen_parameters(module)
    content = pickle.dumps(module, protocol=5, buffer_callback=buffers.append)
    arrived = copied(pickle.loads(content, buffers=buffers))
    assert len(content) < 10_000
    places = [[it.data_ptr() for it in constants(each).values()] for each in (module, arrived)]
    assert places[0] == places[1] != []


def test_only_what_trains_is_stored_and_another_backbone_is_noticed(tmp_path):
    module = seeded(with_backbone)
    result = quietly(DATA, module, out=tmp_path)
    (run,) = tmp_path.glob("runs/*")
    assert set(load_file(run / "model.safetensors")) == {"1.weight", "1.bias"}
    loaded = fr.load_model(tmp_path, model=module)
    assert torch.equal(loaded.outputs(DATA.features), result.outputs(DATA.features))
    with pytest.raises(fr.InputError, match="frozen backbone differs"):
        fr.load_model(tmp_path, model=seeded(with_backbone, 1))


@pytest.mark.slow
@pytest.mark.xdist_group("transformers")
def test_an_unwrapped_transformer_with_lora_trains_as_in_a_plain_loop(tmp_path):
    import peft
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=4000, hidden_size=64, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=64, hidden_dropout_prob=0, attention_probs_dropout_prob=0,
    )  # fmt: skip
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=16))
    random = np.random.default_rng(0)
    x = {"input_ids": random.integers(4000, size=(16, 6))}
    x["attention_mask"] = (np.arange(6) < random.integers(2, 7, (16, 1))).astype(int)
    y, users = np.arange(16) % 2, np.arange(16) // 8
    options = {"local_optimizer": "adamw", "lr": 0.01, "local_epochs": 3, "rounds": 1}
    data = fr.Federation.from_arrays(x, y, users)
    result = quietly(data, model, users_per_round=1, out=tmp_path, **options)

    assert "the model changes" not in result.summary["training_path"]
    wanted, rows = copy.deepcopy(model), result.rows("train")
    optimizer = torch.optim.AdamW(wanted.parameters(), 0.01, weight_decay=0)
    batch = {name: torch.from_numpy(it[rows]) for name, it in (x | {"labels": y}).items()}
    for _ in range(3):
        optimizer.zero_grad()
        wanted(**batch).loss.backward()
        optimizer.step()
    torch.testing.assert_close(result.model.state_dict(), wanted.state_dict(), atol=2e-4, rtol=0)
    trainable = sum(it.nbytes for it in model.parameters() if it.requires_grad)
    assert sum(it.stat().st_size for it in tmp_path.glob("runs/*/*")) <= 5 * trainable


def images():
    data = random_federation([6] * 8, (3, 8, 8))
    pixels = (40 * data.features + 128).clip(0, 255).astype(np.uint8)
    return fr.Federation.from_arrays(pixels, data.labels, data.users.repeat(data.sizes))


def assert_gets_pixels_scaled(model, mean, std, **options):
    data = images()
    result = quietly(data, model, rounds=1, **options)
    mean, std = (np.reshape(it, (3, 1, 1)) for it in (mean, std))
    wanted = (data.features / 255 - mean) / std
    assert result.scaling(data.features) == pytest.approx(wanted, abs=1e-5)


def test_a_model_that_says_how_it_was_pretrained_gets_that_scaling():
    model = nn.Sequential(nn.Sequential(nn.Flatten(), nn.Linear(192, 4)), nn.Linear(4, 3))
    assert_gets_pixels_scaled(
        model, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], scaling="imagenet"
    )
    model[0].pretrained_cfg = {"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.6, 0.7)}  # as timm's have
    assert_gets_pixels_scaled(model, [0.1, 0.2, 0.3], [0.5, 0.6, 0.7])
    with pytest.raises(fr.InputError, match="8-bit images"):
        quietly(DATA, scaling="imagenet")


@pytest.mark.slow
@pytest.mark.xdist_group("transformers")
def test_a_hugging_face_model_gets_its_image_processors_scaling(tmp_path):
    import transformers

    config = transformers.ViTConfig(
        image_size=8, patch_size=4, hidden_size=8, num_hidden_layers=1, num_attention_heads=1,
        intermediate_size=8, num_labels=3,
    )  # fmt: skip
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    with pytest.raises(fr.InputError, match=r"cannot tell how .* expects its images scaled"):
        quietly(images(), model)
    settings = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.25, 0.2]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert_gets_pixels_scaled(model, *settings.values())
