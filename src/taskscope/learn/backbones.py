"""Networks by name, from this package, torchvision or timm, with their weights."""

from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from taskscope.core.errors import InputError
from taskscope.core.step import ImageShape
from taskscope.io.paths import existing_file
from taskscope.learn.networks import NETWORKS

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TORCHVISION = {"squeezenet": "squeezenet1_1", "googlenet": "googlenet"}
_SAVED_MODELS = ".pt", ".pth", ".ckpt", ".pkl", ".h5", ".keras", ".safetensors"
# Networks made for ImageNet halve the picture five times.
_LEAST_IMAGENET_SIDE = 64


@dataclass(frozen=True)
class Backbone:
    """A network, with the input that it expects."""

    network: nn.Module
    shape: ImageShape
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)


def check_name(name: str) -> None:
    if name in NETWORKS or name in _TORCHVISION:
        return
    if name.endswith(_SAVED_MODELS):
        raise InputError(
            f"model is {name!r}, but the only model files that are opened are ONNX. Export it as one; or give the "
            "network's timm name as model, and a safetensors file as weights."
        )
    import timm

    if not timm.is_model(name):
        ours = [*NETWORKS, *_TORCHVISION]
        nearest = get_close_matches(name, ours + timm.list_models(), n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise InputError(f"Unknown model {name!r}.{hint} Use {', '.join(ours)}, a timm name or an .onnx file.")
    if "." in name and name not in timm.list_pretrained():
        known = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")) or "none"
        raise InputError(f"timm has no weights named {name!r}. For this network it has: {known}.")


def load_backbone(
    name: str, shape: ImageShape, *, input_size: int | None, pretrained: bool, weights: Path | None, head: bool = False
) -> Backbone:
    """The named network for pictures of `shape`. It gives features, or with `head` the class scores of `weights`.

    Pretrained weights come from `weights`, or else from their publisher.
    """
    if input_size:
        shape = ImageShape(shape.channels, input_size, input_size)
    if name in NETWORKS:
        return Backbone(NETWORKS[name](shape), shape)
    state = None if weights is None else _read_weights(weights)
    try:
        create = _from_torchvision if name in _TORCHVISION else _from_timm
        network, usual = create(name, pretrained and state is None, state, head)
    except Exception as error:
        # Each hub client and HTTP library has errors of its own, and PyTorch reports a mismatch as a RuntimeError.
        cause = str(error).strip().replace("\n\t", " ")[:300]
        if weights is not None:
            raise InputError(f"{weights} doesn't hold weights for {name}: {cause} Check the model's name.") from error
        if not pretrained:
            raise
        raise InputError(
            f"The pretrained weights of {name} could not be downloaded ({cause}). Fetch them as a safetensors file "
            'elsewhere, and set weights = "FILE" and mode under [classifier]; or set mode = "scratch".'
        ) from error
    if input_size is None and (pretrained or usual.get("fixed_input_size")):
        return Backbone(network, ImageShape(*usual["input_size"]), usual["mean"], usual["std"])
    sides = shape[1:] if input_size else [max(side, _LEAST_IMAGENET_SIDE) for side in shape[1:]]
    return Backbone(network, ImageShape(usual["input_size"][0], *sides), usual["mean"], usual["std"])


def _read_weights(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(existing_file(path))
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"Can't read {path} as safetensors ({error}). Pickled files (.pt, .pth) can run code and are never "
            "opened: save the weights with safetensors.torch.save_file(model.state_dict(), FILE)."
        ) from None


def _from_timm(
    name: str, download: bool, state: dict[str, torch.Tensor] | None, head: bool
) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    network = timm.create_model(name, pretrained=download, num_classes=0)
    usual = dict(network.pretrained_cfg)
    if state is not None:
        scores, first = state.get(f"{usual['classifier']}.weight"), state.get(f"{usual['first_conv']}.weight")
        channels = 3 if first is None else first.shape[1]
        network = timm.create_model(name, num_classes=0 if scores is None else len(scores), in_chans=channels)
        network.load_state_dict(state)
        if channels == 1:
            means = {key: (sum(usual[key]) / len(usual[key]),) for key in ("mean", "std")}
            usual |= means | {"input_size": (1, *usual["input_size"][1:])}
        if not head:
            network.reset_classifier(0)
    return network, usual


def _from_torchvision(
    name: str, download: bool, state: dict[str, torch.Tensor] | None, head: bool
) -> tuple[nn.Module, dict[str, Any]]:
    from torchvision import models

    options: dict[str, Any] = {"weights": "DEFAULT"} if download else {}
    if name == "googlenet" and not download:
        # Its published weights expect the input transform.
        options |= {"aux_logits": False, "init_weights": True, "transform_input": state is not None and not head}
    if state is not None:
        options["num_classes"] = len(state["fc.weight" if name == "googlenet" else "classifier.1.weight"])
    network = models.get_model(_TORCHVISION[name], **options)
    if state is not None:
        network.load_state_dict({key: value for key, value in state.items() if not key.startswith("aux")})
    if not head and name == "googlenet":
        network.fc = nn.Identity()
    elif not head:
        network.classifier = nn.AdaptiveAvgPool2d(1)
    return network, {"input_size": (3, 224, 224), "mean": IMAGENET_MEAN, "std": IMAGENET_DEVIATION}
