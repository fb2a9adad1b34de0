"""A generator trained by regularised optimal transport, on a grid of 25 Gaussians."""

import argparse

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from fedrobust._util.errors import require_count
from fedrobust.cli.script import Findings, run_script, script_parser
from fedrobust.minmax import RegularizedTransport
from fedrobust.report.tables import Table

MODES = torch.cartesian_prod(*[torch.arange(-4.0, 5, 2)] * 2)
SPREAD, REGULARIZATION = 0.05, 0.1
BATCH_SIZE, WIDTH, SAMPLES = 400, 128, 10_000
# A mode is covered if it has a quarter of its fair share within three standard deviations.
MIN_NEAR_A_MODE = SAMPLES / len(MODES) / 4


def real(count: int) -> Tensor:
    return MODES[torch.randint(len(MODES), (count,))] + SPREAD * torch.randn(count, 2)


def experiment(flags: argparse.Namespace) -> Findings:
    steps = flags.steps or (60_000 if flags.full else 8000)
    require_count("steps", steps)
    torch.manual_seed(flags.seed)
    hidden = (layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))
    generator = nn.Sequential(nn.Linear(2, WIDTH), nn.ReLU(), *hidden, nn.Linear(WIDTH, 2))
    transport = RegularizedTransport(torch.cdist, REGULARIZATION, steps=3)
    optimizer = torch.optim.Adam(generator.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        transport(real(BATCH_SIZE), generator(torch.randn(BATCH_SIZE, 2))).backward()
        optimizer.step()
        schedule.step()

    samples = generator(torch.randn(SAMPLES, 2)).detach()
    near = (torch.cdist(samples, MODES) <= 3 * SPREAD).sum(dim=0)
    figure = Figure(figsize=(8, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, name, points in zip(
        panels, ("data", "generated"), (real(SAMPLES), samples), strict=True
    ):
        panel.plot(*points.T.numpy(), ".", markersize=1.5, alpha=0.4)
        panel.set(title=name, aspect=1, xlim=(-5, 5), ylim=(-5, 5))
    row = [
        f"{steps:,}",
        f"{int((near >= MIN_NEAR_A_MODE).sum())} of 25",
        f"{near.sum() / SAMPLES:.1%}",
    ]
    note = (
        f"A mode is covered if {MIN_NEAR_A_MODE:.0f} of {SAMPLES:,} samples lie within three "
        "standard deviations of it. The talk publishes no numbers, and this protocol is our own."
    )
    head = ["steps", "modes covered", "samples within three standard deviations"]
    return Findings(figure, [Table("25 Gaussians", note, head, [row])])


if __name__ == "__main__":
    parser = script_parser(__doc__, "60,000 steps")
    parser.add_argument("--steps", type=int, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    run_script("transport_gan", parser, experiment)
