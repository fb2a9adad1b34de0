"""A client as Flower's tutorials write it. It imports nothing from fedrobust."""

import copy

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp


def ordinary_client(module, batches_of, lr=0.1, mods=(), loss_key="train_loss"):
    """`batches_of(partition, round)` gives a user's batches, as pairs of tensors."""
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        model, config = copy.deepcopy(module), message.content["config"]
        model.load_state_dict(message.content.pop("arrays").to_torch_state_dict())
        start = [parameter.detach().clone() for parameter in model.parameters()]
        batches = batches_of(context.node_config["partition-id"], config["server-round"])
        x, y = map(torch.cat, zip(*batches, strict=True))
        before = torch.nn.functional.cross_entropy(model.eval()(x), y).item()
        optimizer = torch.optim.SGD(model.train().parameters(), lr)
        for inputs, labels in batches:
            optimizer.zero_grad()
            pairs = zip(model.parameters(), start, strict=True)
            pull = config.get("proximal-mu", 0) / 2 * sum((a - b).square().sum() for a, b in pairs)
            (torch.nn.functional.cross_entropy(model(inputs), labels) + pull).backward()
            optimizer.step()
        metrics = MetricRecord({"num-examples": len(y), loss_key: before})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    return app
