"""Runs the wide, token-wise part of a graph, such as an MLP, on a few rows at a time.

A tensor is *wide* if a matmul has given it more columns than the model has, or if it is made row by row from such a
one. An *exit* is a node that makes something narrow of it. Each exit is computed once for every tile of rows, with the
wide tensors that it needs, so those never exist whole:

    x[N, D] ─mm─► [N, F] ─silu─► [N, F] ─┬─mm─► [N, D]   the tiles are joined
                                         └─mm─► [F, D]   a weight's gradient: the tiles are summed, in fp32
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ..._backend.passes.graphs import aten, is_random, is_transpose, is_unpacking, packet_of, prims, traced_size
from ..._torch import compat

TILES = 4
_ROWS, _COLUMNS = 0, 1  # where a matrix has its tokens
_MATMULS = aten.mm.default, aten.addmm.default
_CAST, _DENSE = prims.convert_element_type.default, torch.contiguous_format
_RESHAPES = aten.view.default, aten._unsafe_view.default, aten.reshape.default
_DIMENSION_AT = {aten.split: 2, aten.split_with_sizes: 2, aten.slice: 1, aten.cat: 1}  # among the arguments

Wide = dict[Any, int]  # nodes, each with the dimension of its tokens


def run_in_tiles(module: GraphModule, can_move: Callable[[Node], bool]) -> bool:
    """Tiles a forward or backward graph, and tells whether it found anything. What `can_move` may run later."""
    graph, group = module.graph, _Group()
    wide, has_tiled = _find_wide(graph), False
    for node in list(graph.nodes):
        if isinstance(node.target, compat.OpOverload) and compat.schema_of(node.target).is_mutable:
            break  # no read may be put off beyond it
        if _is_exit(node, wide):
            needed = _wide_ancestors(node, wide)
            if needed.isdisjoint(group.needed) or any(map(group.feeds, {node, *needed})):
                group = group.finish(wide)
            group.exits.append(node)
            group.needed |= needed
            group.late[node], has_tiled = None, True
        elif group.feeds(node) and can_move(node):
            group.late[node] = None
        elif group.feeds(node):
            group = group.finish(wide)
    group.finish(wide)
    for node in reversed(wide):
        if not node.users:
            graph.erase_node(node)
    module.recompile()
    return has_tiled


def _find_wide(graph: Graph) -> Wide:
    matmuls = [node for node in graph.nodes if node.target in _MATMULS and _has_many_rows(node)]
    _, narrow = max((_shape(node.args[-1])[::-1] for node in matmuls), default=(0, 0))  # the widest one's input
    wide = Wide()
    for node in graph.nodes:
        first = node.all_input_nodes[0] if node.all_input_nodes else node
        sources = {wide[source] for source in node.all_input_nodes if source in wide}
        if _COLUMNS in sources or not (sources or node in matmuls):
            continue
        if is_transpose(node):
            wide[node] = _COLUMNS
        elif node in matmuls:
            if _is_by_rows(node, wide) and _shape(node)[1] > narrow:
                wide[node] = _ROWS
        elif is_unpacking(node) or _keeps_rows(node, first):
            wide[node] = _ROWS
    return wide


def _has_many_rows(matmul: Node) -> bool:
    """Whether its result is larger than its weights, or may become so. A tile of under two rows would be special."""
    rows, (inner, columns) = _shape(matmul)[0], _shape(matmul.args[-1])
    is_fixed = isinstance(inner, int) and isinstance(columns, int)
    return is_fixed and traced_size(rows) >= 2 * TILES and (not isinstance(rows, int) or rows > inner)


def _keeps_rows(node: Node, first: Node) -> bool:
    """Whether each row of the result is made from that row of the inputs. It has at most three dimensions."""
    if (place := _DIMENSION_AT.get(packet_of(node))) is not None:
        ranks = {len(_shape(each)) for each in node.all_input_nodes}
        return len(ranks) == 1 and node.args[place : place + 1] in ((-1,), (ranks.pop() - 1,))
    if not 2 <= len(shape := _shape(node)) <= 3:
        return False
    if node.target in _RESHAPES:
        return str(shape[-1]) == str(_shape(first)[-1])  # as text, since comparing sizes would add a guard
    tags = getattr(node.target, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags or packet_of(node) in (prims.convert_element_type, aten._to_copy)
    is_aligned = all(len(each) < 2 or str(each[:-1]) == str(shape[:-1]) for each in map(_shape, node.all_input_nodes))
    return is_pointwise and is_aligned and not is_random(node)


def _is_by_rows(node: Node, wide: Wide) -> bool:
    """Whether it is a matmul whose tokens are the rows of its left side alone."""
    if node.target not in _MATMULS:
        return False
    *bias, left, right = node.args
    return wide.get(left) != _COLUMNS and right not in wide and all(len(_shape(each)) < 2 for each in bias)


def _sums_rows(node: Node, wide: Wide) -> bool:
    if node.target is aten.sum.dim_IntList:
        return wide.get(node.args[0]) == _ROWS and len(_shape(node.args[0])) == 2 and node.args[1] == [0]
    sides = tuple(map(wide.get, node.args)) if node.target is aten.mm.default else ()
    return sides in ((_COLUMNS, _ROWS), (_COLUMNS, None), (None, _ROWS))


def _is_exit(node: Node, wide: Wide) -> bool:
    return node not in wide and (_sums_rows(node, wide) or (_is_by_rows(node, wide) and node.args[-2] in wide))


def _wide_ancestors(node: Node, wide: Wide) -> set[Node]:
    found = [node]
    for each in found:
        found += (source for source in each.all_input_nodes if source in wide and source not in found)
    return set(found[1:])


def _shape(node: Any) -> tuple[Any, ...]:
    return tuple(getattr(node.meta.get("val"), "shape", ()))


class _Group:
    """Exits that share wide tensors. They all run at the place of the last one."""

    def __init__(self) -> None:
        self.exits: list[Node] = []
        self.needed: set[Node] = set()
        self.late: dict[Node, None] = {}  # the exits, and what has read them so far, in order

    def feeds(self, node: Node) -> bool:
        return any(source in self.late for source in node.all_input_nodes)

    def finish(self, wide: Wide) -> "_Group":
        """Replaces the exits, and gives an empty group."""
        if not self.exits:
            return self
        last, graph, late = self.exits[-1], self.exits[-1].graph, list(self.late)
        with graph.inserting_before(last):
            pieces: dict[Node, list[Node]] = {node: [] for node in self.exits}
            for number in range(TILES):
                tile = _Tile(number, wide, after=[each[-1] for each in pieces.values() if each])
                for node, each in pieces.items():
                    each[:] = [_add(each, tile.of(node))] if _sums_rows(node, wide) else [*each, tile.of(node)]
            results = [_join(node, each) for node, each in pieces.items()]
        for node in late[: late.index(last)]:
            last.prepend(node)
        for node, result in zip(self.exits, results, strict=True):
            node.replace_all_uses_with(result)
            graph.erase_node(node)
            result.name = node.name  # a saved tensor has one name in both graphs
        return _Group()


class _Tile:
    """Makes each node's piece for one range of rows, as a matrix."""

    def __init__(self, number: int, wide: Wide, after: list[Node]) -> None:
        self._number, self._wide, self._after = number, wide, after
        self.of = functools.cache(self._make)
        self._input: Callable[[Any, int], Node] = functools.cache(self._take)

    def _make(self, node: Node) -> Node:
        if node.target in _RESHAPES:
            return self.of(node.all_input_nodes[0])
        if node.target not in _MATMULS:
            args = list(map_arg(node.args, lambda each: self._input(each, _ROWS)))
            if place := _DIMENSION_AT.get(packet_of(node)):
                args[place] = -1
        elif _sums_rows(node, self._wide):
            args = [self._input(node.args[0], _COLUMNS), self._input(node.args[1], _ROWS)]
        else:
            args = [*node.args[:-2], self._input(node.args[-2], _ROWS), node.args[-1]]
        return _call(node, node.target, *args, **map_arg(node.kwargs, lambda each: self._input(each, _ROWS)))

    def _take(self, node: Any, tokens: int) -> Node:
        if node in self._wide:
            return self.of(node)
        if len(_shape(node)) < 2:
            return node
        if tokens == _COLUMNS:
            rows = node.args[0] if is_transpose(node) else _call(node, aten.permute.default, node, [1, 0])
            return _call(node, aten.permute.default, self._input(rows, _ROWS), [1, 0])
        return _call(node, torch.ops.deepcompile.copy_tile.default, node, self._number, self._after)


@torch.library.custom_op("deepcompile::copy_tile", mutates_args=())
def _copy_tile(tensor: Tensor, number: int, after: list[Tensor]) -> Tensor:
    """Copies a tile's rows. Inductor can't see that `after` is unused, so it can't merge the tiles into one kernel."""
    matrix = tensor.flatten(0, -2)
    return matrix[slice(*_bounds(len(matrix), number))].clone(memory_format=_DENSE)


@_copy_tile.register_fake
def _(tensor: Tensor, number: int, after: list[Tensor]) -> Tensor:
    first, end = _bounds(math.prod(tensor.shape[:-1]), number)
    return tensor.new_empty(end - first, tensor.shape[-1])


def _bounds(rows: int, number: int) -> tuple[int, int]:
    return rows * number // TILES, rows * (number + 1) // TILES


def _add(so_far: list[Node], piece: Node) -> Node:
    if piece.meta["val"].itemsize < 4:
        piece = _call(piece, _CAST, piece, torch.float32)
    return _call(piece, aten.add.Tensor, *so_far, piece) if so_far else piece


def _join(node: Node, pieces: list[Node]) -> Node:
    if len(pieces) > 1:
        return _call(node, aten.cat.default, pieces)
    dtype = node.meta["val"].dtype
    return pieces[0] if pieces[0].meta["val"].dtype == dtype else _call(node, _CAST, *pieces, dtype)


def _call(like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a node with its fake value. It comes from the same line of the model as `like`."""
    node = like.graph.call_function(target, args, kwargs)
    values, options = map_arg((args, kwargs), lambda each: each.meta["val"])
    fake = like.meta["val"]
    with (fake[0] if isinstance(fake, list | tuple) else fake).fake_mode:
        node.meta["val"] = target(*values, **options)
    node.meta |= {"is_tile": True, "stack_trace": like.meta.get("stack_trace")}
    return node
