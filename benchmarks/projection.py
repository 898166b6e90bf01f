"""Projects the default model's training step onto many GPUs, from counted operations and bytes. Nothing is measured.

python benchmarks/projection.py

The log has 10 million users with 50 events each, and a million items. The layout is `items`.
"""

from typing import NamedTuple

# The model that `auto` gives such a log.
EVENTS_A_USER, EMBEDDED_ITEMS, NEGATIVES, WIDTH, LATENT, KEPT = 50, 65_536, 2048, 400, 128, 0.45
NARROW_WEIGHTS = WIDTH * 2 * LATENT
# An H100: TF32 products and memory, each at about three quarters of its published peak, and a kernel in a CUDA graph.
FLOPS, BYTES_A_SECOND, KERNELS, SECONDS_A_KERNEL = 370e12, 2.5e12, 240, 2e-6
COLLECTIVES = 5.25  # four of activations, the narrow gradient, and the discriminator's at every fourth step


class Network(NamedTuple):
    bytes_a_second: float  # for each GPU
    seconds_a_collective: float


NETWORKS = {1: Network(float("inf"), 0), 8: Network(300e9, 20e-6), 64: Network(45e9, 60e-6)}


def step_seconds(batch: int, gpus: int) -> tuple[float, float, float]:
    """Return the work that is divided, the work that every GPU repeats, and the exchanges that no work hides."""
    entries, network = batch * EVENTS_A_USER, NETWORKS[gpus]
    operations = 6 * batch * (NEGATIVES * LATENT + NARROW_WEIGHTS)
    divided = (
        7 * batch * NEGATIVES  # logits: written, turned into their gradient, and read by two products and a sum
        + 7 * entries * LATENT  # own items: one read, and two atomic sums of three accesses each
        + 4 * KEPT * entries * WIDTH  # the bag: one read and one atomic sum
        + 40 * batch * WIDTH  # the narrow layers' elementwise passes
        + 8 * EMBEDDED_ITEMS * (WIDTH + LATENT)  # Adam, and zeroing the gradient
    )
    repeated = (
        100 * entries  # the sampler's 25 passes, each reading and writing int64
        + entries * LATENT  # the users' side of the own items, padding included
        + 6 * batch * (WIDTH + LATENT)  # the whole batch's activations
    )
    speed = network.bytes_a_second * gpus / max(gpus - 1, 1)
    # bf16 activations go each way, and the head's gradient travels while its tables are updated.
    sent = 2 * batch * (2 * WIDTH + LATENT) + 8 * NARROW_WEIGHTS
    return (
        (operations / FLOPS + 4 * divided / BYTES_A_SECOND) / gpus,
        4 * repeated / BYTES_A_SECOND + KERNELS * SECONDS_A_KERNEL,
        sent / speed + COLLECTIVES * network.seconds_a_collective,
    )


def main() -> None:
    print("| Batch | GPUs | Divided, ms | Repeated, ms | Exchanges, ms | Million users/s | Efficiency |")
    print("|--:" * 7 + "|")
    for batch in (1024, 65_536):
        for gpus in NETWORKS:
            parts = step_seconds(batch, gpus)
            efficiency = sum(step_seconds(batch, 1)) / sum(parts) / gpus
            times = " | ".join(f"{1e3 * part:.2f}" for part in parts)
            print(f"| {batch:,} | {gpus} | {times} | {batch / sum(parts) / 1e6:.1f} | {efficiency:.0%} |")


if __name__ == "__main__":
    main()
