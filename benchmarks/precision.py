"""Trains each model in float32 and in the GPU's precision, with the same seeds, and prints CSV.

    python -m benchmarks.precision --data femnist

A card takes the path of a run of this length. A CPU rounds to bf16: where the GPU's fused kernels
do if they cover the model, and else as `torch.autocast` does.
"""

import argparse
from contextlib import nullcontext

import fedrobust as fr
from benchmarks.cases import Case
from benchmarks.gpu_rounding import gpu_rounding
from benchmarks.nets import NETS
from fedrobust.runtime.placement import resolve_device

MODELS = ["cnn-dropout", "cnn-batchnorm", "resnet20-batchnorm"]


def train(
    data: fr.Federation, model: str, seed: int, precision: str, flags: argparse.Namespace
) -> fr.Result:
    is_emulated = precision != "float32" and resolve_device("auto") == "cpu"
    with gpu_rounding() if is_emulated else nullcontext():
        return fr.simulate(
            data,
            Case(model).network(),
            rounds=flags.rounds,
            users_per_round=flags.users,
            lr=0.1,
            lr_schedule="cosine",
            test_fraction=0.1,
            evaluate_every=flags.rounds + 1,
            seed=seed,
            precision="bf16" if is_emulated else precision,
            workers=0,
            progress=False,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="femnist", help="a name or a file")
    parser.add_argument("--model", nargs="+", choices=NETS, default=MODELS)
    parser.add_argument("--seed", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--users", type=int, default=10)
    flags = parser.parse_args()
    data = fr.load(flags.data)
    print("model,seed,mean,p90,path")
    for model in flags.model:
        for seed in flags.seed:
            for precision in ("float32", "auto"):
                summary = train(data, model, seed, precision, flags).summary
                mean, p90 = (100 * summary["metrics"]["error"][it] for it in ("mean", "p90"))
                path = summary["training_path"].partition(";")[0]
                print(f'{model},{seed},{mean:.2f},{p90:.2f},"{path}"', flush=True)


if __name__ == "__main__":
    main()
