"""Small federations, and the oracle that every training path is held to."""

import copy
import csv
import gzip
import io
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch
from PIL import Image
from pyarrow import parquet
from torch import nn

import fedrobust as fr
from fedrobust._util.randomness import user_keys
from fedrobust.models.loss import Loss
from fedrobust.models.state import read_state
from fedrobust.training.examples import Examples
from fedrobust.training.local_step import LocalStep
from fedrobust.training.paths.base import Workload
from fedrobust.training.schedule import shuffled_epochs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_federation(sizes, shape=(6,), classes=3, seed=0):
    """Noisy classes around means that each user shifts in their own way."""
    random = np.random.default_rng(seed)
    users = np.repeat(np.arange(len(sizes)), sizes)
    labels = random.permutation(len(users)) % classes
    x = random.normal(size=(classes, *shape))[labels] + random.normal(size=(len(users), *shape))
    x += 0.5 * random.normal(size=(len(sizes), *shape))[users]
    return fr.Federation.from_arrays(x, labels, users)


def handwriting(writers=12, seed=0, sizes=(5, 30)):
    """The arrays of a small FEMNIST-like archive, in shuffled row order."""
    random = np.random.default_rng(seed)
    writer = random.permutation(np.repeat(np.arange(writers), random.integers(*sizes, writers)))
    labels = np.arange(len(writer)) % 4
    shapes = random.integers(0, 200, (4, 28, 28))
    images = (shapes[labels] + random.integers(0, 56, (len(writer), 28, 28))).astype(np.uint8)
    names = np.array([f"f{number:04}_{number % 7}" for number in range(writers)])
    return {"images": images, "labels": labels, "writer": writer, "writer_names": names}


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return gzip.compress(header + array.astype(np.uint8).tobytes())


def parquet_bytes(arrays):
    """The same handwriting in the layout of Hugging Face's flwrlabs/femnist."""

    def png(image):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    table = {
        "image": [png(image) for image in arrays["images"]],
        "writer_id": arrays["writer_names"][arrays["writer"]],
        "hsf_id": np.zeros(len(arrays["labels"]), int),
        "character": arrays["labels"],
    }
    parquet.write_table(pa.table(table), file := io.BytesIO())
    return file.getvalue()


@contextmanager
def data_host(content, status=200, stall=False, cut=None):
    """Serve one file, or several by name, on loopback. Yields an address and the requests."""
    requests, finished = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if stall:
                finished.wait()
            body = content[self.path.rpartition("/")[2]] if isinstance(content, dict) else content
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:cut])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/femnist.parquet", requests
        finally:
            finished.set()
            server.shutdown()


def quietly(data, model="linear", aggregator="fedavg", **options):
    defaults = {"rounds": 3, "users_per_round": 4, "precision": "float32", "progress": False}
    defaults["split"] = "users"  # whatever their number
    return fr.simulate(data, model, aggregator, **defaults | options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.002)


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def stop_tree(daemon):
    if daemon.poll() is None:
        for process in (*psutil.Process(daemon.pid).children(recursive=True), daemon):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    daemon.wait()


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def flat(module):
    return torch.cat([value.detach().flatten() for value in module.parameters()]).numpy()


def build_path(
    kind, module, data, batch_size, precision="float32", device="cpu", cohort=None, loss=None
):
    place = torch.device(device, 0) if device == "cuda" else torch.device(device)
    examples = Examples(data, place, tokens=data.features.dtype == np.int64)
    cohort = cohort or len(data.users)
    return kind(Workload(module, examples, batch_size, cohort, precision, Loss(loss)))


def schedule_for(data, batch_size, epochs=1, lr=0.1, **step):
    keys, step = user_keys(data.users), LocalStep(lr, **step)
    return shuffled_epochs(
        data.offsets[:-1], data.sizes, keys, epochs=epochs, batch_size=batch_size, step=step
    )


def textbook_change(module, data, schedule, weights, loss=None):
    """The weighted change from torch.optim.SGD on a float64 copy per user."""
    batches = iter(zip(schedule.rows, schedule.counts, strict=True))
    x, y = (torch.from_numpy(array) for array in (data.features, data.labels))
    x, y = (tensor.double() if tensor.is_floating_point() else tensor for tensor in (x, y))
    change, step, loss = 0, schedule.step, loss or nn.CrossEntropyLoss()
    for steps, weight in zip(schedule.steps, weights, strict=True):
        local = copy.deepcopy(module).double().train()
        optimizer = torch.optim.SGD(
            local.parameters(), step.lr, step.momentum, weight_decay=step.weight_decay
        )
        for _ in range(steps):
            rows, count = next(batches)
            optimizer.zero_grad()
            loss(local(x[rows[:count]]), y[rows[:count]]).backward()
            nn.utils.clip_grad_norm_(local.parameters(), step.clip_norm or np.inf)
            pairs = zip(local.parameters(), module.parameters(), strict=True)
            distance = sum((now - start.detach()).square().sum() for now, start in pairs)
            (step.proximal_mu / 2 * distance).backward()
            optimizer.step()
        pairs = zip(local.parameters(), module.parameters(), strict=True)
        moved = [(after - before).flatten() for after, before in pairs if before.requires_grad]
        change = change + weight * torch.cat(moved).detach().numpy()
    return change


def assert_matches_textbook(path, module, data, schedule, tolerance=2e-5, loss=None):
    """Compare every tensor's change, and the logits, relative to their own size."""
    weights = np.random.default_rng(0).dirichlet(np.full(len(data.users), 5.0))
    state = read_state(module)
    update = path.train(state, schedule, weights)
    assert not update.failed.any()
    cuts = np.cumsum([value.numel() for value in module.parameters() if value.requires_grad])[:-1]
    expected = textbook_change(module, data, schedule, weights, loss)
    parts = (
        np.split(vector, cuts) for vector in (update.change.parameters, expected, state.parameters)
    )
    for ours, theirs, start in zip(*parts, strict=True):
        rounding = 3e-7 * np.linalg.norm(start)
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs) + rounding

    rows = torch.arange(len(data.labels), device=path.device)
    logits = torch.cat([chunk.cpu().clone() for chunk in path.logits(state, rows)])
    wanted = copy.deepcopy(module).eval()(torch.from_numpy(data.features)).detach()
    assert (logits - wanted).norm() <= tolerance * wanted.norm()


def random_network(seed):
    """Return a chain of blocks of random shapes, an example's shape and the classes."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    shape = (pick(1, 2, 3, 16), pick(7, 10, 13), pick(8, 9, 12))
    layers, probe = [], torch.zeros(1, *shape)
    for _ in range(pick(0, 1, 2, 2, 3)):
        kernel = [min(side, pick(1, 2, 3, 5)) for side in probe.shape[2:]]
        padding, outputs = (pick(0, 0, 1, 2), pick(0, 0, 1)), pick(3, 6, 16, 20, 32, 70)
        conv = nn.Conv2d(
            probe.shape[1], outputs, kernel, padding=padding, bias=pick(True, True, False)
        )
        pool = min(pick(1, 2, 2, 3, 4), *conv(probe).shape[2:])
        after = [nn.ReLU()] * pick(0, 1, 1) + [nn.MaxPool2d(pool)] * (pool > 1)
        block = [conv, *pick(after, after[::-1])]
        layers, probe = layers + block, nn.Sequential(*block)(probe)
    layers.append(nn.Flatten())
    features, classes = probe.numel(), pick(2, 10, 17, 62)
    for _ in range(pick(0, 0, 1, 2)):
        width = pick(5, 32, 70)
        layers += [nn.Linear(features, width, bias=pick(True, False)), nn.ReLU()]
        features = width
    layers += [nn.Linear(features, classes, bias=pick(True, True, False))] + [nn.ReLU()] * (
        seed % 7 == 6
    )
    return nn.Sequential(*layers), shape, classes
