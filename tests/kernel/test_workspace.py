import random
from itertools import combinations

from torch_kband.kernel.plan import Buffer, Kernel, Launch
from torch_kband.kernel.workspace import Workspace


def kernel_of(*uses):
    names = sorted({name for used in uses for name in used})
    launches = tuple(Launch("f", ("1",), tuple(used)) for used in uses)
    return Kernel("", launches, tuple(Buffer(name, ("1",), "uint8") for name in names))


def test_a_dead_buffer_gives_way():
    assert Workspace(kernel_of("a", "ab", "bc"), [2048, 1, 1024]).offsets([2048, 1, 1024]) == [0, 2048, 0, 2560]


def test_live_buffers_never_overlap_at_any_sizes():
    rng = random.Random(0)
    for _ in range(200):
        uses = [rng.sample("abcdefg", rng.randint(1, 3)) for _ in range(6)]
        kernel = kernel_of(*uses)
        usual, sizes = ([rng.choice([0, 1, 512, 5000]) for _ in kernel.buffers] for _ in range(2))
        *starts, total = Workspace(kernel, usual).offsets(sizes)
        named = [[n for n, used in enumerate(uses) if buffer.name in used] for buffer in kernel.buffers]
        assert all(start % 512 == 0 and start + size <= total for start, size in zip(starts, sizes))
        for a, b in combinations(range(len(sizes)), 2):
            if named[a][0] <= named[b][-1] and named[b][0] <= named[a][-1]:
                assert starts[a] + sizes[a] <= starts[b] or starts[b] + sizes[b] <= starts[a]
