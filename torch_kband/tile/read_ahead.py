"""Loading a loop's scalars one turn early. Triton pipelines only loads of tiles, so each turn would wait for them."""

from torch_kband.tile.builder import Builder
from torch_kband.tile.program import Carry, Loop, Value


def read_scalars_ahead(tiles: Builder) -> None:
    """For the outer loop that was just built, which must store nothing that it loads. Its step is positive."""
    loop = tiles.root.statements.pop()
    assert isinstance(loop, Loop)
    body, by_counter = loop.body, {loop.counter}

    def is_early(value: Value) -> bool:
        return value in by_counter or value.block is not body

    loads = []
    for value in body.statements:
        if isinstance(value, Value) and value.args and not value.axes and all(map(is_early, value.args)):
            if value.op == "load":
                loads.append(value)
            else:
                by_counter.add(value)

    def at(counter: Value, value: Value) -> Value:
        if value is loop.counter:
            return counter
        if value.block is not body:
            return value
        return tiles.make(value.op, tuple(at(counter, arg) for arg in value.args), (), value.dtype, value.detail)

    def loaded_at(counter: Value, load: Value) -> Value:
        pointer, *mask = (at(counter, arg) for arg in load.args)
        return tiles.load(pointer, load.dtype, tiles.all_of(tiles("ge", tiles("sub", loop.stop, 1), counter), *mask))

    known = len(body.statements)
    for load in loads:
        first, following = loaded_at(loop.start, load), loaded_at(tiles("add", loop.counter, loop.step), load)
        loop.carries.append(Carry(first, load, following, Value("carried", (), (), load.dtype, None, tiles.root)))
        load.op, load.args = "carried", ()
    early = [x for x in body.statements[:known] if x in by_counter]
    rest = [x for x in body.statements[:known] if x not in by_counter and x not in loads]
    body.statements = [*early, *body.statements[known:], *rest]
    tiles.root.statements.append(loop)
