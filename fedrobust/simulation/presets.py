"""Named sets of settings."""

from typing import Any

from fedrobust.settings import PAPER_MODELS

_QUICK = {"rounds": 200, "users_per_round": 20, "lr": 0.4, "lr_schedule": "cosine"}
_PAPER = {"rounds": 1000, "users_per_round": 100, "lr": 0.32, "lr_schedule": "step"}
# The published protocol, and those tuned against it, test on unseen writers whatever the files say.
_UNSEEN = {"split": "users"}
# Nothing is known about the data or the model, so this errs on the side of not diverging.
_CAUTIOUS = {"rounds": 100, "users_per_round": 20, "lr": 0.05, "lr_schedule": "cosine"}
# Tuned on Shakespeare's validation roles. The rate is only safe with the clipping.
_TEXT = {"rounds": 50, "users_per_round": 10, "batch_size": 8, "lr": 8.0, "clip_norm": 0.25}
# Without clipping, this network is slow to leave chance on users who favour a few classes.
_RESNET = _CAUTIOUS | {"lr": 0.1, "clip_norm": 1.0}
_TENTH = {"rounds": 1000, "users_per_round": 10, "lr": 0.3, "lr_schedule": "cosine"}
_TENTH |= {"augment": 0.04, "weight_decay": 5e-4}
_BEST = _TENTH | {"rounds": 2500, "users_per_round": 20, "weight_decay": 3e-4}

# By preset: the settings, and how the reference networks differ.
PRESETS: dict[str, tuple[dict[str, Any], dict[str, dict[str, Any]]]] = {
    "quick": (_QUICK, {"linear": {"lr": 0.8}, "char-gru": _TEXT, "resnet-gn": _RESNET}),
    "paper": (
        _PAPER | _UNSEEN,
        {"linear": {"rounds": 3000, "batch_size": 32, "lr": 1.0, "lr_schedule": "constant"}},
    ),
    "tenth": (_TENTH | _UNSEEN, {}),
    "best": (_BEST | _UNSEEN, {}),
}
# By preset and rule: the parameters that were tuned with it, unless a strategy's text sets them.
TUNED_RULES: dict[tuple[str | None, str], dict[str, Any]] = {
    (preset, "minmax"): {"regularization": 0.12} for preset in ("tenth", "best")
}


def preset_settings(preset: str | None, model: str = "", has_pixels: bool = True) -> dict[str, Any]:
    if preset is None:
        return {}
    was_tuned = model in ("char-gru", "resnet-gn") or (model in PAPER_MODELS and has_pixels)
    if preset == "quick" and not was_tuned:
        return _CAUTIOUS
    settings, by_model = PRESETS[preset]
    return settings | by_model.get(model, {})
