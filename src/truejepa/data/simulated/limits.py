"""How much a simulator may store, and how much it renders at once."""

MAX_EPISODE_BYTES = 2**30
MAX_SOURCE_BYTES = 2**37
# Small enough to stay in the processor's cache.
PIXELS_PER_RENDER = 2**16


def check_size(episodes: int, steps: int, frame_bytes: int) -> None:
    if (steps + 1) * frame_bytes > MAX_EPISODE_BYTES:
        raise ValueError("one episode would exceed 1 GiB; lower steps or image_size")
    if episodes * (steps + 1) * frame_bytes > MAX_SOURCE_BYTES:
        raise ValueError("the data would exceed 128 GiB; lower n_episodes, steps or image_size")


def list_render_chunks(frames: int, image_size: int) -> list[slice]:
    chunk = max(1, PIXELS_PER_RENDER // image_size**2)
    return [slice(first, first + chunk) for first in range(0, frames, chunk)]
