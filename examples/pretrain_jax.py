"""Pretrain a small transformer in JAX on packed text, sharded over all devices. Needs optax."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import batchwright as bw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+", help="plain text; each paragraph is a document")
parser.add_argument("--tokenizer", default="bytes")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--work", type=Path, default=Path("data/pretrain-jax"))
args = parser.parse_args()

LENGTH, WIDTH, HEADS, LAYERS = 128, 64, 4, 2

store = bw.prepare(args.files, args.work / "store", tokenizer=args.tokenizer, input_format="text", split="blank_line")
sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "data"), jax.P("data"))
data = bw.pack(store, LENGTH)
loader = bw.Loader(data, 8, steps=args.steps, shift=True, with_num_targets=True, format="jax", device=sharding)


def normal(*shape, random=np.random.default_rng(0)):  # noqa: B008
    return jnp.asarray(random.normal(0, 0.02, shape), jnp.float32)


def loss_of(weights, batch):
    mask = bw.block_diagonal_mask(batch["segment_ids"])
    x = weights["tokens"][batch["input_ids"]] + weights["positions"][batch["position_ids"]]
    for attend, merge, widen, narrow in weights["layers"]:
        heads = (jax.nn.standardize(x) @ attend).reshape(*x.shape[:2], 3 * HEADS, -1)
        x += jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), mask=mask).reshape(x.shape) @ merge
        x += jax.nn.gelu(jax.nn.standardize(x) @ widen) @ narrow
    logits = jax.nn.standardize(x) @ weights["tokens"].T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"].clip(0))
    return losses.sum(where=batch["targets"] != -100) / batch["num_targets"]


@jax.jit
def train_step(weights, state, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    updates, state = optimizer.update(gradients, state, weights)
    return optax.apply_updates(weights, updates), state, loss


shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
weights = {
    "tokens": normal(store.tokenizer.vocabulary_size, WIDTH),
    "positions": normal(LENGTH, WIDTH),
    "layers": [[normal(*shape) for shape in shapes] for _ in range(LAYERS)],
}
optimizer = optax.adamw(3e-3)
weights, state = jax.device_put((weights, optimizer.init(weights)), sharding.update(spec=jax.P()))
for step, batch in enumerate(loader, 1):
    weights, state, loss = train_step(weights, state, batch)
    if step % 50 == 0 or step in (1, args.steps):
        print(f"step {step} loss {loss:.3f}")
